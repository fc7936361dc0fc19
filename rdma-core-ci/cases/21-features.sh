# shellcheck shell=bash
# Everything that verbs and rxm offer works under authkey, and keys are checked as on tcp.
# time-limit: 600

queue_e2e features::every_feature features:: keys::
over_roce run_queue
