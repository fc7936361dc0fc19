# shellcheck shell=bash
# A job's end, and each kind of revocation, close its path within 2 s and leave other jobs' alone.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

reconfigure head $'[users]\n"*" = "*"'
trap 'reconfigure head ""' EXIT
mark=$PROBES/mark
listen n1 n2
start_job bob -w n2,n3
stream bystander n3 n2
flows bystander

echo 'a job ends'
mkfifo -m 666 "$PROBES/end"
job=$(as alice head sbatch --parsable -o /dev/null -w n1,n2 --wrap "cat $PROBES/end; touch $mark")
stream ending n2 n1
flows ending
: >"$PROBES/end"
eventually test -e "$mark"
closes_promptly ending "$mark"
has_path path_close dpu1 "$job"
has_path path_close dpu2 "$job"

echo 'one of two jobs on the same hosts ends, and then the other is revoked'
first=$(start_job alice -w n1,n2) second=$(start_job alice -w n1,n2)
stream revoked n2 n1
flows revoked
as alice head scancel "$first"
eventually has_left_queue "$first"
lost_nothing revoked
touch "$mark"
as alice n1 authkey revoke --job "$second"
closes_promptly revoked "$mark"
job_is RUNNING "$second"
lost_nothing bystander

echo 'a node is revoked'
start_job alice -w n1,n3
stream node n3 n1
flows node
read -r _ ek < <(on n3 authkey enroll --show)
touch "$mark"
on head authkey node revoke n3
closes_promptly node "$mark"
on head authkey node admit n3 --ek "$ek" --reinstate
on n3 authkey enroll
