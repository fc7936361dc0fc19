# shellcheck shell=bash disable=SC2016
# A job rides out the death of each service, and nothing leaves in the clear meanwhile.
# time-limit: 300
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec yes
start_peers outage

all_reach() { for core in "${CORES[@]}"; do reaches "${core}2" "${core}1"; done; }
charon() { at n2 pgrep -x charon-systemd; }
is_replaced() { [[ $(charon) != @("$1"|'') ]] && is_healthy n2; }

echo 'status and metrics agree'
at n2 authkey status --json | jq -e '.agent | .ipsec and .ipsec_associations == 1 and .ipsec_peers == 1'
at n2 authkey status --metrics agent | grep -x 'authkey_ipsec_associations 1'

echo 'strongSwan and the agent are killed while the authority is away'
rides_out() {
    local old
    old=$(charon)
    signal_service n1 head STOP
    at n2 kill -KILL "$old"
    stop_service n2 KILL
    all_reach
    start_service n2 agent
    at n2 ip xfrm state flush
    eventually --within 60 exceeds 3 associations n2
    all_reach
    signal_service n1 head CONT
    eventually --within 60 is_replaced "$old"
}
record restarts rides_out
prints esp kinds restarts

echo 'a running strongSwan takes a new credential'
stop_service n2 TERM
start_service n2 agent
eventually is_healthy n2
at n2 ip xfrm state flush
eventually --within 60 exceeds 3 associations n2
all_reach

echo "dead daemons' keys do not hide the loss of an association"
logged() { grep -c "$1" "$SCRATCH/ipsec-n2.log"; }
# awaits_new PATTERN CMD...: after CMD, n2's strongSwan logs PATTERN, well before those keys expire.
awaits_new() {
    local before
    before=$(logged "$1")
    "${@:2}"
    eventually --within 20 exceeds "$before" logged "$1"
}
kill_charon() { at "$1" pkill -KILL -x charon-systemd; }
awaits_new 'IKE_SA.*established' both kill_charon
awaits_new 'outbound CHILD_SA out' all_reach
awaits_new 'IKE_SA.*established' swanctl --terminate --ike "${N2//./-}_${N1//./-}"
all_reach

echo 'with strongSwan dead for good, and its associations expired'
kill_ipsec n2
at n2 ip xfrm state flush
eventually fails_with 'IPsec service does not answer' at n2 authkey status
# try_all NAME: the peers that are connected send, and new ones knock.
try_all() {
    for core in "${CORES[@]}"; do
        ask "${core}2" send "${PEER[${core}1]}" 500 SECRET
        start_peer "$1-$core" n2 in_job outage "$core" n2
        ask "$1-$core" send "${PEER[${core}1]}" 1000 SECRET
    done
}

echo 'the policies suffice, and so does the firewall'
at n2 sh -c 'nft list table ip authkey_ipsec >/run/saved.nft && nft delete table ip authkey_ipsec'
record policies try_all policies
prints '' kinds policies
at n2 sh -c 'nft -f /run/saved.nft && ip xfrm policy flush'
record firewall try_all firewall
prints '' kinds firewall

echo 'the control: with neither, the same data leaves'
at n2 nft delete table ip authkey_ipsec
record unguarded try_all unguarded
kinds unguarded | grep 'roce tcp'
start_ipsec n2
eventually --within 60 is_healthy n2
end_job outage
