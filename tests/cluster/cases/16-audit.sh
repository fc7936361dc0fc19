# shellcheck shell=bash
# A node's trail reaches the journal, shows a job's graph, and can't be rewritten without detection.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

listening() { on n1 ss -Hltnp | grep -c authkey || true; }
prints 0 listening
reconfigure n1 $'[agent]\nmetrics = "127.0.0.1:9461"\n[audit]\nsyslog = true'
trap 'reconfigure n1 ""' EXIT
prints 1 listening

job=$(start_job alice -w n1,n2)
as alice head "${SRUN[@]}" --jobid "$job" -N 2 -n 2 "$PROGRAMS/openmpi4/alltoall"
was_protected "$job" n1 n2
eventually audited n1 ".event == \"close\" and .job == \"$job\" and .peer_node == \"n2\" and .step == \"0\""
on n1 bash -c 'exec 3<>/dev/tcp/127.0.0.1/9461; printf "GET /metrics HTTP/1.0\r\n\r\n" >&3; cat <&3' >metrics
grep -E '^authkey_events_total\{event="allow".* [1-9]' metrics
grep -x 'authkey_authority_up 1' metrics

on n1 journalctl -t authkey >n1.log
on n2 authkey audit --json --job "$job" >n2.log
on head authkey audit --job "$job" --outcome allow n1.log | grep n2
on head authkey audit graph --job "$job" --json n1.log n2.log |
    jq -e '.vertices as $v | any(.edges[]; [$v[.from, .to] | select(.pid) | .node] | sort == ["n1", "n2"])'

last=$(records n1 ".job == \"$job\"" | jq -s 'map(.seq) | max')
has_head() { on head authkey authority heads n1 | jq -e ".[-1].seq >= $last" >/dev/null; }
eventually has_head
on n1 authkey audit verify
# Cutting off the end leaves a valid chain, so only the authority's record of its head shows the loss.
on n1 sh -c "rm -rf /root/cut && mkdir /root/cut && head -n -3 /var/log/authkey/audit.jsonl >/root/cut/audit.jsonl"
on n1 authkey audit verify /root/cut
on head authkey authority heads n1 >heads.json
expect_status 1 on n1 authkey audit verify /root/cut --heads "$PWD/heads.json"
