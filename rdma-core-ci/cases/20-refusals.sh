# shellcheck shell=bash
# Every intruder and forgery of the tcp suite, on verbs.
# time-limit: 600

# The unenrolled TPM is made on the host, where that takes a second.
AUTHKEY_HOME=$SCRATCH/other target/release/authkey run --tpm software --allow-unused -- true
OTHER_TPM=$(echo "$SCRATCH"/other/nodes/*/swtpm)
export OTHER_TPM

stacks 'rdm on V1_17' 'msg on V2_6'
over_roce e2e_on_both intruders:: 'forgery:: denial::'
