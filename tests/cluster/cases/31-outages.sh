# shellcheck shell=bash
# A job's own connections outlast any outage, until its grace ends. Those between jobs end with the grant.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

readonly lease=4
restore() {
    on n2 systemctl start authkey-agent
    on head sh -c 'systemctl kill -s CONT authkey-authority; systemctl start authkey-authority'
    reconfigure head ''
}
trap restore EXIT
reconfigure head "[authority]"$'\n'"lease = \"${lease}s\""

job=$(start_job alice -w n1,n2) other=$(start_job bob -w n2)
key=$(step alice "$job" n1 authkey key create --job "$other" | tr -d '\r')
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer waits n2 step alice "$job" n2
reaches one two

echo 'no agent'
on n2 sh -c 'systemctl kill -s KILL authkey-agent; systemctl stop authkey-agent'
is_denied waits one
sleep 1
reaches one two
reaches two one
on n2 systemctl start authkey-agent
eventually reaches waits one

start_peer host n1 step alice "$job" n1 authkey run --key "$key" --
start_peer guest n2 step bob "$other" n2 authkey run --key "$key" --
reaches guest host

# carries_on: the job makes new connections after its grants and certificates have expired, even through
# an agent that has only its cache on disk.
carries_on() {
    local last
    eventually is_in_grace n1
    sleep $((lease + 1))
    last=$(records n1 true | jq -s '.[-1].seq')
    on n1 systemctl kill -s KILL authkey-agent
    exchange alice "$job"
    audited n1 ".seq > $last and .event == \"allow\" and .job == \"$job\" and .peer_node == \"n2\""
    reaches two one
}

echo 'no authority'
on head systemctl stop authkey-authority
carries_on
is_cut_off guest host
{ records n1 true && records n2 true; } |
    jq -se 'any(.event == "cut" and .job != .peer_job and .reason == "grant_expired")'
as bob head scancel "$other"
eventually audited n2 ".event == \"job_end\" and .job == \"$other\""
on head systemctl start authkey-authority
eventually on n1 authkey status >/dev/null

echo 'an authority that hangs'
on head systemctl kill -s STOP authkey-authority
carries_on
on head systemctl kill -s CONT authkey-authority
eventually on n1 authkey status >/dev/null
prints '' records n1 ".event == \"cut\" and .job == \"$job\" and .peer_job == \"$job\""
prints '' on head sinfo -h -t drain,down -o %N

echo 'the end of the grace'
reconfigure head "[authority]"$'\n'"lease = \"${lease}s\""$'\n''grace = "3s"'
reaches two one
on head systemctl stop authkey-authority
eventually is_denied_or_read two one
