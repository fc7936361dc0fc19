# shellcheck shell=bash
# Slurm jobs, and libfabric peers in them that a case can talk to. tests/c/README.md has their commands.

# What follows this in a command line is an MPI job's options and program.
# shellcheck disable=SC2034 # cases use it
SRUN=(env OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix)

# start_job USER OPTION...: starts a batch job that only waits, and prints its number once it runs.
start_job() {
    local job
    job=$(as "$1" head sbatch --parsable -o /dev/null "${@:2}" --wrap 'exec sleep 600')
    eventually job_is RUNNING "$job" >&2
    echo "$job"
}

# step USER JOB NODE CMD...: runs CMD as a step of that job.
step() { as "$1" head srun --jobid "$2" --overlap --unbuffered -N 1 -n 1 -w "$3" "${@:4}"; }

# exchange USER JOB [LAUNCHER...]: runs an MPI all-to-all on two nodes, as a step of that job.
exchange() { as "$1" head "${SRUN[@]}" --jobid "$2" --overlap -N 2 -n 2 "${@:3}" "$PROGRAMS/openmpi4/alltoall"; }

# has_left_queue JOB: it has left the queue, epilogs and all.
has_left_queue() {
    local jobs
    jobs=$(on head squeue -h -o %A) && ! grep -qx "$1" <<<"$jobs"
}

# await_grant JOB NODE...: waits until each node's agent serves that job.
await_grant() {
    local node
    for node in "${@:2}"; do eventually on "$node" sh -c "authkey jobs | grep -q '^$1 '"; done
}

declare -A peer_in peer_out PEER

# start_peer NAME HOST LAUNCHER...: runs a peer at HOST's address, and sets ${PEER[NAME]} to where it
# listens. PEER_OPTIONS has more options for it.
start_peer() {
    local name=$1 pipes in out ready
    pipes=$(mktemp -d -p "$CLUSTER")
    mkfifo "$pipes"/{in,out}
    # shellcheck disable=SC2086 # the options are words
    "${@:3}" "$PROGRAMS/peer" --addr "${ADDRESS[$2]}" ${PEER_OPTIONS:-} <"$pipes/in" >"$pipes/out" &
    exec {in}>"$pipes/in" {out}<"$pipes/out"
    peer_in[$name]=$in peer_out[$name]=$out
    read -r -t 30 -u "$out" ready || fail "peer $name did not start"
    [[ $ready =~ ^ready\ addr=([^ ]+) ]] || fail "peer $name said: $ready"
    # shellcheck disable=SC2034 # cases use it
    PEER[$name]=${BASH_REMATCH[1]}
    # A peer that polls less often leaves the processor to the others.
    ask "$name" pace 5 >/dev/null
}

# ask NAME COMMAND...: prints that peer's answer.
ask() {
    local answer
    echo "${*:2}" >&"${peer_in[$1]}"
    read -r -t 30 -u "${peer_out[$1]}" answer || fail "peer $1 did not answer: ${*:2}"
    echo "${answer%$'\r'}"
}

# reaches FROM TO: a message gets through.
reaches() {
    local text=$SRANDOM
    prints ok ask "$1" send "${PEER[$2]}" 10000 "$text" &&
        prints "message data=$(printf %s "$text" | od -An -tx1 | tr -d ' \n')" ask "$2" recv 10000
}

# is_denied FROM TO: a send fails with EACCES, and nothing arrives.
is_denied() {
    local answer
    answer=$(ask "$1" send "${PEER[$2]}" 10000 intruder)
    [[ $answer == failed*errno=13* ]] || { echo "$1 was not denied at $2: $answer" >&2; return 1; }
    prints timeout ask "$2" recv 100
}

# is_cut_off FROM TO: the same, within the 2 s that a cut may take. Until then messages may still arrive.
is_cut_off() { eventually --within 2 is_denied_or_read "$@"; }
is_denied_or_read() { is_denied "$@" || { ask "$2" recv 1000 >/dev/null && false; }; }

# in_job_cgroup USER JOB HOST CMD...: root puts CMD in a cgroup like those of that job, with the job's
# environment, whether or not Slurm runs the job there. Slurm never kills CMD.
in_job_cgroup() {
    # shellcheck disable=SC2016 # the host's shell expands these
    on "$3" bash -ec '
        cgroup=/sys/fs/cgroup/system.slice/test_slurmstepd.scope/job_$2/step_99
        [[ ! -d /sys/fs/cgroup/freezer ]] || cgroup=/sys/fs/cgroup/freezer/slurm_test/uid_0/job_$2/step_99
        mkdir -p "$cgroup"
        echo $$ >"$cgroup/cgroup.procs"
        exec setpriv --reuid "$1" --regid "$1" --init-groups \
            env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$2" "${@:4}"' in_job_cgroup "$@"
}
