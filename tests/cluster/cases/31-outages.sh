# shellcheck shell=bash
# Jobs carry on without the agent or the authority, and no node is drained.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer waits n2 step alice "$job" n2
reaches one two
restore() {
    on n2 systemctl start authkey-agent
    configure head '/^interval = /d'
    on head sh -c 'systemctl kill -s CONT authkey-authority; systemctl start authkey-authority'
    await_online "${NODES[@]}"
}
trap restore EXIT
# A job that starts during an outage gets its grant when Slurm's jobs are next reported.
configure head '/^\[slurm\]/a interval = "1s"'
on head systemctl restart authkey-slurm

echo 'no agent'
on n2 sh -c 'systemctl kill -s KILL authkey-agent; systemctl stop authkey-agent'
reaches one two
reaches two one
is_denied waits one
as bob head srun -w n2 true
on n2 systemctl start authkey-agent
eventually reaches waits one

# carries_on: the job makes new connections, even through an agent that has only its cache on disk.
carries_on() {
    local last
    last=$(records n1 true | jq -s '.[-1].seq')
    on n1 systemctl kill -s KILL authkey-agent
    exchange alice "$job"
    audited n1 ".seq > $last and .event == \"allow\" and .job == \"$job\" and .peer_node == \"n2\""
    reaches two one
}

echo 'no authority'
on head systemctl stop authkey-authority
carries_on
late=$(start_job bob -w n1,n2)
fails_with "can't reach the authority" step bob "$late" n1 "$PROGRAMS/peer"
on head systemctl start authkey-authority
await_grant "$late" n1 n2
exchange bob "$late"
was_protected "$late" n1 n2

echo 'an authority that hangs'
on head systemctl kill -s STOP authkey-authority
carries_on
as bob head srun -w n1,n2 true
prints '' on head sinfo -h -t drain,down -o %N
