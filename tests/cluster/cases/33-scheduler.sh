# shellcheck shell=bash
# time-limit: 180
# No fault of Slurm's or of the service that asks it ends a job, and `status` names each.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

# fake_squeue SCRIPT: SCRIPT takes the place of squeue for authkey.
fake_squeue() {
    printf '#!/bin/sh\n%s\n' "$1" | on head sh -c 'cd /opt && cat >new && chmod 755 new && mv new squeue'
}
readonly honest='/usr/bin/squeue "$@"'
restore() {
    on head systemctl start slurmctld authkey-slurm
    reconfigure head ''
}
trap restore EXIT
fake_squeue "$honest"
reconfigure head $'squeue = "/opt/squeue"\n[authority]\nlease = "3s"'

job=$(start_job alice -w n1,n2) round=0
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches one two

# rides_out PROBLEM: once its grant has expired, the job still has its connections and makes new ones.
rides_out() {
    eventually fails_with "$1" on head authkey status
    eventually is_in_grace n1
    start_peer "new$((++round))" n2 in_job_cgroup alice "$job" n2
    reaches "new$round" one
    reaches two one
}
recovers() { for host in head n1; do eventually on "$host" authkey status >/dev/null; done; }

echo 'no service'
on head systemctl stop authkey-slurm
rides_out 'list of jobs is overdue'
on head systemctl start authkey-slurm
recovers

echo 'an empty list'
fake_squeue true
rides_out "neither lists job $job"

echo 'a squeue that fails'
fake_squeue 'echo broken >&2; exit 1'
rides_out 'failed (broken)'
fake_squeue "$honest"
recovers

echo 'a squeue that hangs'
on head touch /opt/hang
fake_squeue "while [ -e /opt/hang ]; do sleep 0.2; done; $honest"
rides_out 'list of jobs is overdue'
on head rm /opt/hang
recovers

echo 'no slurmctld'
on head systemctl stop slurmctld
rides_out slurm
on head systemctl start slurmctld
recovers

echo 'a state that is not known, and a partition that is no longer protected'
fake_squeue "$honest | sed s/^RUNNING/MIGRATING/"
sleep 4
on n1 authkey status >/dev/null
fake_squeue "$honest"
configure head 's/^partitions = .*/partitions = ["plain"]/'
sleep 4
on n1 authkey status >/dev/null
reaches two one
prints '' records n1 ".event == \"cut\" and .job == \"$job\""
configure head 's/^partitions = .*/partitions = ["batch"]/'

echo "a place on a key's list does not pass to the next job with that number"
guest=$(start_job bob -w n3)
key=$(step alice "$job" n1 authkey key create --job "$guest" | tr -d '\r')
start_peer listed n3 step bob "$guest" n3 authkey run --key "$key" --
on head scancel "$guest" "$job"
for ended in "$guest" "$job"; do eventually has_left_queue "$ended"; done
# A slurmctld that has lost its state counts from FirstJobId again.
on head sh -ec "systemctl stop slurmctld
    rm -r /var/lib/slurm/slurmctld/job_state* /var/lib/slurm/slurmctld/hash.*
    echo FirstJobId=$guest >>/etc/slurm/slurm.conf
    systemctl start slurmctld"
# The node would refuse the number until the credential that it revoked has expired.
on n3 sh -c 'systemctl stop slurmd && rm -f /var/lib/slurm/slurmd/cred_state* && systemctl start slurmd'
eventually prints 'idle 3' on head sinfo -h -p batch -o '%t %D'
on head sed -i /^FirstJobId/d /etc/slurm/slurm.conf
prints "$guest" start_job bob -w n3
fails_with "not on the shared key's list" step bob "$guest" n3 authkey run --key "$key" -- "$PROGRAMS/peer"
