# shellcheck shell=bash
# Methods are negotiated, and an altered offer is denied, on verbs.

queue_e2e methods::tampering methods::every_stack
over_roce --packets 16 run_queue
