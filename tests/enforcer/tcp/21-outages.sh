# shellcheck shell=bash
# Without its enforcers or the authority a job goes on, and its path ends with its grace.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

lease=4 grace=5
reconfigure head "[authority]"$'\n'"lease = \"${lease}s\""$'\n'"grace = \"${grace}s\""
trap 'on head systemctl start authkey-authority; reconfigure head ""; for_each_dpu switch_on' EXIT
mark=$PROBES/mark

job=$(start_job alice -w n1,n2)
listen n1
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2

echo 'no enforcer'
stream member n2 n1
flows member
touch "$mark"
crash dpu1 authkey-enforcer
reaches two one
outlives member "$lease" "$mark" "$grace"
is_closed n3 n1
switch_on dpu1
eventually is_open n2 n1

echo 'no authority'
prints 1 metric dpu1 authkey_authority_up
exceeds 0 metric dpu1 authkey_paths
touch "$mark"
crash head authkey-authority
reaches one two
outlives member "$lease" "$mark" "$grace"
prints 0 metric dpu1 authkey_authority_up
eventually prints 0 metric dpu1 authkey_paths
none_came_late
