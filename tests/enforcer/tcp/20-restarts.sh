# shellcheck shell=bash
# Restarts and renewals lose none of a running job's packets, and let none in from outside.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

readonly lease=8
reconfigure head "[authority]"$'\n'"lease = \"${lease}s\""$'\n'"grace = \"0s\""
trap 'reconfigure head ""; for_each_dpu switch_on' EXIT
switch_off dpu3

job=$(start_job alice -w n1,n2)
began=$SECONDS
listen n1
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches two one
stream member n2 n1
stream outsider n3 n1
flows member

on dpu1 systemctl restart authkey-enforcer
await_enforcer dpu1
crash dpu1 authkey-enforcer
reaches two one
switch_on dpu1
crash head authkey-authority
reaches two one
on head systemctl start authkey-authority
await_enforcer dpu1
await_enforcer dpu2

# The job's first grant must have expired, so that the path is open only because it was renewed.
while ((SECONDS <= began + lease + 1)); do sleep 0.2; done
reaches two one
lost_nothing member
never_arrived outsider
switch_off dpu1
flows outsider
