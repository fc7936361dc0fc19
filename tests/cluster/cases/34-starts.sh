# shellcheck shell=bash
# A job that can't get its grant is requeued or kept waiting. It does not run and fail.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

restore() {
    on head systemctl start authkey-authority
    on n2 systemctl start authkey-agent
    for host in head n2; do configure "$host" /^start_timeout/d; done
    await_online "${NODES[@]}"
}
trap restore EXIT
for host in head n2; do configure "$host" '/^\[slurm\]/a start_timeout = "1s"'; done
cd "$SHARED/home/alice" || exit
mpi="${SRUN[*]} $PROGRAMS/openmpi4/alltoall"

was_requeued() { (($(on head squeue -h -t all -j "$1" -O RestartCnt) > 0)); }

# waits_for CMD...: three kinds of job wait until CMD has been run, and then succeed.
waits_for() {
    local requeued kept interactive job
    rm -f started.*
    requeued=$(as alice head sbatch --parsable -o /dev/null -w n2,n3 --wrap "touch started.1; $mpi")
    kept=$(as alice head sbatch --parsable -o /dev/null -w n2,n3 --no-requeue --wrap "touch started.2; $mpi")
    as alice head "${SRUN[@]}" -w n2,n3 "$PROGRAMS/openmpi4/alltoall" &
    interactive=$!
    eventually was_requeued "$requeued"
    sleep 2
    prints '' find . -name 'started.*'
    kill -0 "$interactive"
    as alice head srun -p plain -w n2 true

    "$@"
    wait "$interactive"
    for job in "$requeued" "$kept"; do
        eventually --within 60 job_is COMPLETED "$job"
        was_protected "$job" n2 n3
    done
    prints '' on head sinfo -h -t drain,down -o %N
}

echo 'no authority'
on head systemctl stop authkey-authority
waits_for on head systemctl start authkey-authority

echo 'no agent on one node'
on n2 systemctl stop authkey-agent
waits_for on n2 systemctl start authkey-agent

echo 'a waiting job can be cancelled'
on n2 systemctl stop authkey-agent
job=$(start_job alice -w n2 --no-requeue)
as alice head scancel "$job"
eventually has_left_queue "$job"
