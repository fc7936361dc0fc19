# shellcheck shell=bash
# Methods are negotiated, and an altered offer is denied, on verbs.

over_roce --packets 16 e2e_on_both methods::tampering methods::every_stack
