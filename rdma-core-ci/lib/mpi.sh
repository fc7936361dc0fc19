# shellcheck shell=bash disable=SC2034,SC2154
# Helpers for the cases that watch MPI jobs while they run.

# mpi_launcher LIBRARY: sets `mpirun` to the words that start a job with a slot on each guest, less
# the number of ranks. They name guest-rsh themselves, so node2 runs only what $GUEST_RSH_PREFIX says.
mpi_launcher() {
    local open_mpi=(-host 'node1,node2' --bind-to none --mca mpi_yield_when_idle 1)
    case $1 in
    openmpi4) mpirun=(mpirun.openmpi --mca plm_rsh_agent guest-rsh "${open_mpi[@]}") ;;
    openmpi5) mpirun=("$AUTHKEY_DEPS/openmpi5/bin/mpirun" --prtemca plm_ssh_agent guest-rsh "${open_mpi[@]}") ;;
    mpich) mpirun=("$AUTHKEY_DEPS/mpich/bin/mpiexec" -hosts 'node1,node2' -genvnone
        -launcher-exec "$CHECKOUT/rdma-core-ci/bin/guest-rsh" -genv MPIR_CVAR_ENABLE_HEAVY_YIELD 1) ;;
    esac
}

# manage ARG...: the authkey program on the jobs' state folder. A lock there holds within one guest
# only, so it runs on node1, like the agents that write most.
manage() { on node1 env "AUTHKEY_HOME=$SCRATCH/home" "$CHECKOUT/target/release/authkey" "$@"; }

# await PID CMD...: waits until CMD succeeds, unless the background job PID ends first.
await() {
    until "${@:2}"; do
        kill -0 "$1" 2>/dev/null || fail "the job ended while waiting for: ${*:2}"
        sleep 0.2
    done
}

has_size() { (($(stat -c %s "$1") >= $2)); }

# await_round PID FILE: waits for a whole new round of the job that counts them in FILE.
await_round() { await "$1" has_size "$2" $(($(stat -c %s "$2") + 2)); }

# expect_abort PID LOG: the background job PID ends by itself as a failure, within 60 s. Under
# prun, which exits with 0 whatever its ranks do, LOG must say so: a rank's wrapper can write
# "the rank failed" there. A failure shows every file whose name starts with LOG.
expect_abort() {
    local deadline=$((SECONDS + 60)) status=0
    while kill -0 "$1" 2>/dev/null; do
        ((SECONDS < deadline)) || fail "the job hangs: $(cat "$2"*)"
        sleep 0.2
    done
    wait "$1" || status=$?
    ((status)) || grep -Eq '^(the rank failed|prte has exited due to)' "$2" ||
        fail "the job didn't abort: $(cat "$2"*)"
}

# expect_records NAME FILTER: the job NAME has an audit record that the jq FILTER selects.
expect_records() { (($(job_records "$1" "$2"))) || fail "the job $1 has no record with: $2"; }
