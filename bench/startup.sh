# shellcheck shell=bash disable=SC2154,SC2034
# The part of bench/run that measures starting up. It uses that script's functions and variables.

readonly RANKS=32 STARTUP_ROUNDS=${BENCH_STARTUP_ROUNDS:-5}

# These append samples whose size is the round's number.
time_connecting() {
    on_stack "$1" "$2" "$programs/bench-connecting" |
        awk -v stack="$1" -v type="$2" -v round="$3" '{ print $1, type, round, stack, $2 }' >>"$scratch/samples"
}

# mpi_command PROVIDER: sets `command`. The MPI is the one that links the libfabric under test. Open MPI
# uses pml/cm, its only route that takes the bare stack too.
mpi_command() {
    # shellcheck disable=SC2054 # the comma is Open MPI's
    command=(env OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
        OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_btl=self OMPI_MCA_osc=^ucx
        "OMPI_MCA_opal_common_ofi_provider_include=$1" "FI_PROVIDER=$1"
        MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1)
    if [[ -x $libdir/../bin/mpiexec.hydra ]]; then
        command+=("$libdir/../bin/mpiexec.hydra" -n "$RANKS" "$programs/mpich/mesh")
    else
        command+=(mpirun.openmpi --oversubscribe -n "$RANKS" "$programs/openmpi4/mesh")
    fi
}

# The clock starts inside `authkey run`, as on a node whose agent is up.
time_mpi() {
    local stack=$1 round=$3 provider launcher command began ended
    choose_stack "$stack"
    mpi_command "$provider"
    # shellcheck disable=SC2016 # the inner shell expands these
    read -r began ended < <(launch bash -c 'began=$EPOCHREALTIME; "$@" >&2 && echo "$began $EPOCHREALTIME"' \
        mpi "${command[@]}") || die "the MPI job on the $stack stack failed"
    awk "BEGIN { print \"mpi rdm $round $stack\", $ended - $began }" >>"$scratch/samples"
    [[ $stack == authkey ]] || return 0
    (($(grep -c '"event":"allow"' "$audit") >= RANKS * (RANKS - 1))) || die "not every pair of ranks connected"
    echo "handshakes rdm $round $stack $(grep -c '"event":"session"' "$audit")" >>"$scratch/samples"
}

part_startup() {
    local round stack stacks=(bare authkey)
    make -s -C "$root/tests" openmpi4 mpich >&2
    ! has_native || stacks+=(native)
    for ((round = 0; round < STARTUP_ROUNDS; round++)); do
        echo "bench: connecting, round $((round + 1))" >&2
        for stack in "${stacks[@]}"; do
            time_connecting "$stack" rdm "$round"
            [[ $stack == native ]] || time_connecting "$stack" msg "$round"
            time_mpi "$stack" rdm "$round"
        done
        stacks=("${stacks[@]:1}" "${stacks[0]}")
    done
    cat <<EOT

## Against the targets

Over $STARTUP_ROUNDS interleaved rounds. A cell is the median of the rounds, with their range. The plot is in $plot.

$(python3 "$root/bench/targets.py" "$plot" <"$scratch/samples")
EOT
}
