# shellcheck shell=bash
# Two users' jobs share nodes and can't reach each other. After scancel a job's credentials no longer work.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

alice=$(start_job alice -w n1,n2 --ntasks-per-node 2) bob=$(start_job bob -w n1,n2 --ntasks-per-node 2)
as alice head "${SRUN[@]}" --jobid "$alice" -n 4 "$PROGRAMS/openmpi4/alltoall" &
as bob head "${SRUN[@]}" --jobid "$bob" -n 4 "$PROGRAMS/openmpi4/alltoall"
wait $!
was_protected "$alice" n1 n2
was_protected "$bob" n1 n2

start_peer alice1 n1 step alice "$alice" n1
start_peer alice2 n2 step alice "$alice" n2
start_peer bob1 n1 step bob "$bob" n1
start_peer bob2 n2 step bob "$bob" n2
reaches alice1 alice2
reaches bob2 bob1
is_denied bob1 alice1
is_denied bob1 alice2
is_denied alice2 bob1
audited n2 ".reason == \"other_job\" and .job == \"$alice\" and .peer_job == \"$bob\" and .peer_uid == ${USERS[bob]}"
audited n1 ".event == \"allow\" and .job == \"$alice\" and .step == \"1\" and .pid > 1"

# Two processes outlive their job.
job=$(start_job alice -w n1,n2)
for node in n1 n2; do
    start_peer "stray-$node" "$node" in_job_cgroup alice "$job" "$node"
done
reaches stray-n1 stray-n2
as alice head scancel "$job"
eventually has_left_queue "$job"
# Whichever end is told first cuts the connection, and the other may only see it close. A node whose
# own epilog is slow first hears that its peer's node has left the job.
is_over='.reason == "job_ended" or .reason == "not_in_grant" or .event == "close"'
for node in n1 n2; do
    eventually --within 2 audited "$node" ".job == \"$job\" and ($is_over)"
done
[[ $(for node in n1 n2; do records "$node" ".job == \"$job\" and .event == \"cut\""; done) ]] || fail 'no cut'
is_cut_off stray-n1 stray-n2
eventually audited head ".event == \"job_end\" and .job == \"$job\""
# No new process can join the job, even if root puts it in the job's cgroup.
fails_with "has ended" in_job_cgroup alice "$job" n2 "$PROGRAMS/peer" --addr "${ADDRESS[n2]}"
reaches alice1 alice2
