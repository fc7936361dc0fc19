# shellcheck shell=bash
# Everything that verbs and rxm offer works under authkey, and keys are checked as on tcp.
# time-limit: 600

queue_e2e features::every_feature features:: keys::
queue_e2e --on 'rdm on V2_6' departures::
over_roce run_queue
