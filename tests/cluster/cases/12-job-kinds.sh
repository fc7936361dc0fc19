# shellcheck shell=bash
# Array, heterogeneous, multi-step, requeued and shrunk jobs are protected, partition by partition.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

alltoall=$PROGRAMS/openmpi4/alltoall
cd "$SHARED/home/alice" || exit

# latest: the number of the newest job.
latest() { on head squeue -h -t all -o %A | sort -n | tail -n 1; }

echo 'an array, each task with two steps'
array=$(as alice head sbatch --parsable --array 1-2 -w n1,n2 -o 'array.%a' \
    --wrap "set -e; echo \$SLURM_JOB_ID; for step in 0 1; do ${SRUN[*]} $alltoall; done")
for task in 1 2; do
    eventually --within 60 job_is COMPLETED "${array}_$task"
    job=$(head -n 1 "array.$task")
    was_protected "$job" n1 n2
    for number in 0 1; do audited n2 ".event == \"allow\" and .job == \"$job\" and .step == \"$number\""; done
done
[[ $(head -n 1 array.1) != "$(head -n 1 array.2)" ]]

echo 'a heterogeneous job, of which only the first part is in a protected partition'
# Slurm 22.05's srun sometimes never exits from such a job under PMIx. So each rank reports its own end.
rank=(sh -c "$alltoall && echo ended")
as alice head "${SRUN[@]}" -p batch -w n1 "${rank[@]}" : -p plain -w n2 "${rank[@]}" >parts &
eventually prints $'alltoall ok ranks=2\nended\nended' sort parts
first=$(($(latest) - 1))
on head scancel "$first"
eventually has_left_queue "$first"
was_protected "$first" n1 n2

echo 'a partition that is not protected'
prints '' as alice head srun -p plain -w n1,n2 sh -c 'printenv FI_PROVIDER || true'
prints authkey as alice head srun -p batch -w n1 printenv FI_PROVIDER
fails_with 'no grant' as alice head srun -p plain -w n2 env FI_PROVIDER=authkey "$PROGRAMS/peer"

echo 'a shrunk job'
job=$(start_job alice -w n1,n2,n3 --requeue)
start_peer stays n1 in_job_cgroup alice "$job" n1
start_peer dropped n3 in_job_cgroup alice "$job" n3
reaches dropped stays
# A node that ignores its epilog keeps its grant, so it is the others that must refuse it.
on n3 systemctl kill -s STOP authkey-agent
trap 'on n3 systemctl kill -s CONT authkey-agent' EXIT
as alice head scontrol update JobId="$job" NodeList=n1,n2
on head systemctl restart authkey-slurm
eventually audited n1 ".event == \"cut\" and .job == \"$job\" and .reason == \"not_in_grant\""
on n3 systemctl kill -s CONT authkey-agent
is_cut_off dropped stays
exchange alice "$job"
was_protected "$job" n1 n2

echo 'a job that is requeued onto other nodes'
job=$(start_job alice -N 2 -x n3 --requeue)
as alice head scontrol requeuehold "$job"
eventually job_is PENDING "$job"
# Slurm refuses a job's new credential if it is from the second in which the old one was revoked.
sleep 1
on head scontrol update JobId="$job" ExcNodeList=n1 StartTime=now
as alice head scontrol release "$job"
eventually job_is RUNNING "$job"
exchange alice "$job"
was_protected "$job" n2 n3
fails_with "not one of the job's" in_job_cgroup alice "$job" n1 "$PROGRAMS/peer"

echo "a job that started before authkey's prolog was installed"
job=$(start_job alice -w n1,n2)
step alice "$job" n2 true
on n2 sh -c "cd /run/authkey-jobs && grep -lsx $job s* | xargs rm -f $job"
exchange alice "$job"
was_protected "$job" n1 n2
