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

# first_job NODE: the job for which that guest's TPM first signed.
first_job() {
    jq -rs --arg node "$1" 'map(select(.event == "tpm_sign" and .node == $node)) | min_by(.time).job' \
        "$SCRATCH"/home/audit/*.jsonl
}

# expect_proved NAME: each guest allowed the other under tpm, denied nobody, and signed once.
expect_proved() {
    local ours theirs allowed signatures
    for ours in node1 node2; do
        [[ $ours == node1 ]] && theirs=node2 || theirs=node1
        (($(job_records "$1" ".event == \"allow\" and .method == \"tpm\" and
            .node == \"$ours\" and .peer_node == \"$theirs\""))) || fail "$ours never allowed $theirs"
        # A node's first job also enrols it, which takes a second signature.
        [[ $(first_job "$ours") == "$1" ]] && allowed=2 || allowed=1
        signatures=$(job_records "$1" ".event == \"tpm_sign\" and .node == \"$ours\"")
        ((signatures >= 1 && signatures <= allowed)) || fail "$ours's TPM signed $signatures times"
    done
    (($(job_records "$1" '.event == "deny"') == 0)) || fail "the job $1 denied a connection"
}

# mpi_across NAME MPIRUN...: runs the launcher on node1 and its remote daemon on node2, as one job.
mpi_across() {
    job_command "$1"
    over_roce --packets 16 on node1 "${job[@]}" "${@:2}"
    expect_proved "$1"
}

# sample ONE OTHER...: prints ONE, and if FULL is set the others too.
sample() { if [[ ${FULL:-} ]]; then echo "$@"; else echo "$1"; fi; }
