# shellcheck shell=bash
# Every intruder and forgery of the tcp suite is refused on verbs too.
# time-limit: 600

# The unenrolled TPM is made on the host, where that takes a second.
AUTHKEY_HOME=$SCRATCH/other target/release/authkey run --tpm software --allow-unused -- true
OTHER_TPM=$(echo "$SCRATCH"/other/nodes/*/swtpm)
export OTHER_TPM

queue_e2e --on 'msg on V2_6' 'denial::.*sleeps'
# denial::other_peers checks nothing on an MSG stack.
queue_e2e --on 'rdm on V1_17' intruders:: denial::other_peers
queue_e2e --on 'msg on V2_6' forgery:: denial::
over_roce run_queue --alongside
