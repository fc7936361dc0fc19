# shellcheck shell=bash
# Several keys in a domain, keys shared between jobs, and revocation work on verbs, where the adapter
# serves remote accesses even while the process sleeps or is stopped.
# time-limit: 600

# The longest test goes first.
queue_e2e --on 'msg on V1_17' revocation::grants_renew
# These two check nothing on an MSG stack.
queue_e2e --on 'rdm on V2_6' revocation::a_cut_under_traffic revocation::an_address
queue_e2e --on 'msg on V1_17' revocation::
queue_e2e --on 'rdm on V2_6' stopped:: shared_keys:: many_keys::
over_roce run_queue
