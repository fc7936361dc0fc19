# shellcheck shell=bash
# An agent that can't see other users' processes still knows their jobs.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

on n2 systemctl stop authkey-agent
on --user authkey n2 authkey agent &
agent=$!
trap 'kill "$agent"; eventually on n2 systemctl start authkey-agent; await_online n2' EXIT
await_online n2

job=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches two one
pid=$(records n2 ".event == \"allow\" and .job == \"$job\" and .step == \"1\"" | jq -s '.[0].pid')
on n2 test -e "/proc/$pid/cgroup"
expect_status 1 as authkey n2 test -e "/proc/$pid/cgroup"
fails_with 'in no job' as alice n2 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$job" "$PROGRAMS/peer"
