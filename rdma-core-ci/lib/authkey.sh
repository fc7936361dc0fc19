# shellcheck shell=bash
# What the authkey cases share. README.md describes it.

# job_command NAME: sets `job` to the words that run a command as the job NAME, in either guest.
# The guests share one state folder, as hosts share a home, and each enrols its own TPM.
job_command() {
    job=(env "AUTHKEY_HOME=$SCRATCH/home" "$CHECKOUT/target/release/authkey" run
        --tpm /dev/tpmrm0 --job "$1" --)
}

# job_records NAME FILTER: how many of that job's audit records the jq FILTER selects.
job_records() {
    jq -s --arg job "$1" "map(select(.job == \$job and ($2))) | length" "$SCRATCH"/home/audit/*.jsonl
}

# expect_proved NAME: each guest allowed the other under tpm, denied nobody, and signed once.
expect_proved() {
    local ours theirs
    for ours in node1 node2; do
        [[ $ours == node1 ]] && theirs=node2 || theirs=node1
        (($(job_records "$1" ".event == \"allow\" and .method == \"tpm\" and
            .node == \"$ours\" and .peer_node == \"$theirs\""))) || fail "$ours never allowed $theirs"
        # The first job of a node also enrols it.
        (($(job_records "$1" ".event == \"tpm_sign\" and .node == \"$ours\"") <= 2)) ||
            fail "$ours's TPM signed too often"
    done
    (($(job_records "$1" '.event == "deny"') == 0)) || fail "the job $1 denied a connection"
}

# mpi_across NAME MPIRUN...: runs the launcher on node1 and its remote daemon on node2, as one job.
mpi_across() {
    job_command "$1"
    over_roce --packets 16 on node1 "${job[@]}" "${@:2}"
    expect_proved "$1"
}

# stacks NODE1_STACKS NODE2_STACKS: narrows what each guest's e2e tests run on, unless FULL is set.
stacks() { [[ ${FULL:-} ]] || export NODE1_STACKS=$1 NODE2_STACKS=$2; }

# sample ONE OTHER...: prints ONE, and if FULL is set the others too.
sample() { if [[ ${FULL:-} ]]; then echo "$@"; else echo "$1"; fi; }

# e2e NODE ARG...: runs tests of tests/e2e in a guest, on verbs and the guest's TPM.
e2e() {
    local address=${1^^} stacks=${1^^}_STACKS log=$SCRATCH/e2e.$1.log
    on "$1" env AUTHKEY_TEST_CORE=verbs "AUTHKEY_TEST_ADDR=${!address}" AUTHKEY_TEST_TPM=/dev/tpmrm0 \
        "AUTHKEY_TEST_SWTPM=${OTHER_TPM:-}" "AUTHKEY_TEST_STACKS=${!stacks:-}" \
        "$E2E" --test-threads 1 --skip on_tcp "${@:2}" | tee "$log"
    grep -q '^test result: ok\. [1-9]' "$log" || fail "no test ran on $1"
}

# e2e_on_both FILTERS1 FILTERS2: runs one set of tests in each guest, at the same time.
e2e_on_both() {
    local first status=0
    # shellcheck disable=SC2086 # each is a list of words
    e2e node1 $1 &
    first=$!
    # shellcheck disable=SC2086
    e2e node2 $2 || status=$?
    wait "$first" || status=$?
    return "$status"
}
