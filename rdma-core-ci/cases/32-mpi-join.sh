# shellcheck shell=bash disable=SC2154
# Two separately started jobs join under a shared key, which a third job lacks. Revoking the key under
# traffic aborts both.
# time-limit: 400

source rdma-core-ci/lib/mpi.sh

echo '"$@" || ! echo the rank failed' >"$SCRATCH/report-failure"

start_server() {
    uri=$SCRATCH/$library.uri
    case $library in
    openmpi4) on node1 ompi-server --no-daemonize --report-uri "$uri" & ;;
    openmpi5) on node1 "$AUTHKEY_DEPS/openmpi5/bin/prte" --allow-run-as-root --report-uri "$uri" \
        --host node1:4 >"$uri.log" & ;;
    mpich) return ;;
    esac
    await $! test -s "$uri"
    [[ $library != openmpi5 ]] || await $! grep -q 'DVM ready' "$uri.log"
}

# side NODE NAME KEY ROLE: becomes one rank of the job LIBRARY-NAME, with that key unless it is empty.
side() {
    local rank=("$CHECKOUT/tests/mpi/keep-stderr" "$SCRATCH/$library-$2.log.rank"
        "$CHECKOUT/target/test-programs/$library/join" "$4" "$port" "$rounds")
    job_command "$library-$2"
    job=("${job[@]:0:${#job[@]}-1}" ${3:+--key "$3"} --)
    case $library in
    openmpi4) exec on "$1" "${job[@]}" mpirun.openmpi --ompi-server "file:$uri" \
        --mca mpi_yield_when_idle 1 -n 1 "${rank[@]}" ;;
    openmpi5) exec on node1 "$AUTHKEY_DEPS/openmpi5/bin/prun" --allow-run-as-root --dvm-uri "file:$uri" \
        --host "$1" --bind-to none -n 1 env OMPI_MCA_mpi_yield_when_idle=1 \
        sh "$SCRATCH/report-failure" "${job[@]}" "${rank[@]}" ;;
    mpich) exec on "$1" "${job[@]}" "$AUTHKEY_DEPS/mpich/bin/mpiexec" \
        -genv MPIR_CVAR_ENABLE_HEAVY_YIELD 1 -n 1 "${rank[@]}" ;;
    esac &>"$SCRATCH/$library-$2.log"
}

start_sim() {
    port=$SCRATCH/$library.port
    rm -f "$port" "$SCRATCH/$library-sim.log"
    side node1 sim "$key" accept &
    sim=$!
    # The next job may start once this one is in the ledger.
    await "$sim" grep -qs 'uses the TPM' "$SCRATCH/$library-sim.log"
}

for library in $(sample mpich openmpi4 openmpi5); do
    # prte garbles what it passes between hosts for a connect, on the bare stack too.
    [[ $library == openmpi5 ]] && far=node1 || far=node2
    rounds=$SCRATCH/$library-join.rounds
    : >"$rounds"
    key=$(manage key create --job "$library-sim" --job "$library-viewer")
    start_server
    start_sim

    side "$far" outsider "" connect &
    expect_abort $! "$SCRATCH/$library-outsider.log"
    # The reason depends on which end looks first.
    expect_records "$library-outsider" '.event == "deny" and (.reason | IN("other_job", "not_listed"))'
    [[ ! -s $rounds ]] || fail "an outsider joined"
    # Open MPI's launchers had paired the two before any rank connected, so the job has used up its accept.
    if [[ $library != mpich ]]; then
        kill "$sim"
        wait "$sim" || true
        start_sim
    fi

    side "$far" viewer "$key" connect &
    viewer=$!
    over_roce --node "$far" await_round "$viewer" "$rounds"
    proved='.event == "allow" and .method == "tpm" and (.key_id | startswith("shared-"))'
    expect_records "$library-sim" "$proved and .peer_job == \"$library-viewer\" and .peer_node == \"$far\""
    expect_records "$library-viewer" "$proved and .peer_job == \"$library-sim\" and .peer_node == \"node1\""

    manage key revoke "$key"
    expect_abort "$sim" "$SCRATCH/$library-sim.log"
    expect_abort "$viewer" "$SCRATCH/$library-viewer.log"
    grep -h 'the shared key was revoked' "$SCRATCH/$library"-{sim,viewer}.log.rank
done
