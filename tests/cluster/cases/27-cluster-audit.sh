# shellcheck shell=bash
# The head answers for the whole cluster: who talked to whom, how much, and who was refused.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

trap 'on head systemctl start authkey-authority; on n2 systemctl start authkey-agent; await_online "${NODES[@]}"' EXIT
graph() { on head authkey audit graph --job "$1" --json | jq -c '.vertices as $v | .edges[] | .from = $v[.from] | .to = $v[.to]'; }
# has_edge JOB FILTER: the job's graph is complete, and has such an edge.
has_edge() { graph "$1" | jq -se "any(.[]; $2)" >/dev/null; }
end_job() { on head scancel "$1" && eventually has_left_queue "$1"; }

expect_status 3 on head authkey audit --job 999999
fails_with 'INCOMPLETE: the start of no job 999999' on head authkey audit graph --job 999999

job=$(start_job alice -w n1,n2) guest=$(start_job bob -w n3)
key=$(step alice "$job" n1 authkey key create --job "$guest" | tr -d '\r')
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer open n1 step alice "$job" n1 authkey run --key "$key" --
start_peer invited n3 step bob "$guest" n3 authkey run --key "$key" --
start_peer stranger n3 step bob "$guest" n3

echo 'while the authority is away'
reaches invited open
on head systemctl stop authkey-authority
fails_with 'pass --local' on head authkey audit
is_denied stranger one
payload=$(printf '%01000d' 0)
for _ in {1..20}; do
    prints ok ask two send "${PEER[one]}" 10000 "$payload"
    ask one recv 10000 >/dev/null
done
on head systemctl start authkey-authority
await_online "${NODES[@]}"
step alice "$job" n1 authkey key revoke "$key"
is_cut_off invited open
on head authkey audit graph --job "$job" 2>&1 | grep "job $job is running"
end_job "$job"
end_job "$guest"

eventually has_edge "$job" '.outcome == "allow" and .from.node == "n2" and .to.node == "n1" and .count == 1 and
    .sent >= 20000 and .sent < 25000 and .received < 1000 and .first < .last'
eventually has_edge "$guest" ".outcome == \"allow\" and .from.job == \"$guest\" and .to.job == \"$job\" and .sent > 0"
has_edge "$job" '.outcome == "deny" and .reason == "other_job" and .from.node == "n3" and .to.node == "n1"'
has_edge "$job" '.outcome == "cut" and .reason == "key_revoked"'
on head authkey audit graph --job "$job" | grep -E '^n2 -> n1: 1 allowed, 2[0-9]{4} bytes sent and'
on head authkey audit --job "$job" --event allow | grep "peer_job=$guest"

echo 'times as people type them'
on head env TZ=Asia/Tokyo authkey audit --job "$job" --since "$(TZ=Asia/Tokyo date -d '-1 hour' '+%F %R')" &>since
grep -- '--since is .* JST, which is ' since
grep traffic since
prints '' on head authkey audit --job "$job" --until "$(date -u -d '-1 hour' '+%F %R') UTC"

echo 'users see their own jobs'
as alice head authkey audit --job "$job" --event traffic | grep 'sent=2'
prints '' sh -c "on --user bob head authkey audit --json 2>/dev/null |
    jq 'select(.uid != ${USERS[bob]} and .peer_uid != ${USERS[bob]})'"
fails_with "no job $job of yours" as bob head authkey audit --job "$job"
as alice head srun -w n3 authkey audit graph --job "$job" | grep '^n2 -> n1'
fails_with 'has no job on n3' as bob n3 authkey audit

echo "a diskless node's reboot loses nothing that it has sent, and what it has not is admitted"
before=$(graph "$job") running=$(start_job alice -w n1,n2)
exchange alice "$running"
on n2 sh -c 'systemctl kill -s KILL authkey-agent; systemctl stop authkey-agent; rm -r /var/log/authkey/*'
eventually fails_with 'yet to come from n2' on head authkey audit --job "$running"
on n2 systemctl start authkey-agent
await_online n2
end_job "$running"
eventually fails_with "INCOMPLETE: n2, job $running" on head authkey audit graph --job "$running"
prints "$before" graph "$job"
