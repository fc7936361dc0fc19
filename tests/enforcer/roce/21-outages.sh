# shellcheck shell=bash
# A job outlives a killed enforcer, and its path still ends with its grant.
source "$CHECKOUT/tests/enforcer/lib/guests.sh"

readonly lease=10
stop_service head TERM
at head sed -i "s/^#lease/lease = \"${lease}s\"\ngrace = \"0s\"/" "$CONFIG"
start_service head authority serve
for_each_dpu await_enforcer
eventually is_online n1

mark=$PROBES/mark
listen n2
start_job orphan
# The stream comes from dpu1's host, since a rehearsed shortcut to a host still ends in the port's own rules.
stream member n1 n2
flows member

echo 'the kernel ends the path'
touch "$mark"
stop_service dpu2 KILL
outlives member "$lease" "$mark"
switch_on dpu2
resumes member

echo 'a shortcut ends only when the timer runs enforcer expire'
stop_service dpu1 KILL
at dpu1 authkey enforcer expire
resumes member
sleep "$lease"
resumes member
touch "$mark"
at dpu1 authkey enforcer expire
stops_between member -500 10000 "$mark"
at n1 authkey revoke --job orphan
