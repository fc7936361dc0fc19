# shellcheck shell=bash
# Slurm jobs.

source "$CHECKOUT/tests/cluster/lib/peers.sh"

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
