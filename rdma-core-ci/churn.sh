# shellcheck shell=bash
# The churn test on soft-RoCE, with a release of libfabric on each guest. See docs/conformance.md.
# time-limit: 7200

# churn NODE STACK
churn() {
    local address=${1^^}
    # After a crash, Debian's libpsm_infinipath would leave a backtrace file and exit with 1.
    # Each client fills rxm's pools, which takes seconds under emulation unless the buffers are small.
    on "$1" env AUTHKEY_TEST_CORE=verbs "AUTHKEY_TEST_ADDR=${!address}" AUTHKEY_TEST_TPM=/dev/tpmrm0 \
        "AUTHKEY_TEST_STACKS=$2" "CHURN_DEPARTURES=${CHURN_DEPARTURES:-500}" "TEST_SEED=${TEST_SEED:-1}" \
        IPATH_NO_BACKTRACE=1 FI_OFI_RXM_BUFFER_SIZE=1024 \
        "$STRESS" --nocapture --exact churn::a_server_outlives_its_clients |
        tee "$SCRATCH/$1.log"
    grep -q 'test result: ok. 1 passed' "$SCRATCH/$1.log"
}

churn node1 'rdm on V1_17' &
first=$!
churn node2 'rdm on V2_6' &
second=$!
status=0
wait "$first" || status=1
wait "$second" || status=1
exit "$status"
