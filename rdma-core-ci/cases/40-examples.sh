# shellcheck shell=bash
# The programs of examples/ and their controls work on verbs, with both versions of libfabric.
# time-limit: 300

queue_e2e examples::viewer examples::server
over_roce run_queue
