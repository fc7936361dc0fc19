# shellcheck shell=bash
# A member that takes another member's address can neither connect nor listen there.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(hold alice -w n1,n2,n3)
start_peer member n1 step alice "$job" n1
start_peer owner n3 step alice "$job" n3
start_peer honest n2 step alice "$job" n2
reaches owner member
reaches honest member

# Only n1 is misled, so that Slurm keeps n3.
mac() { on "$1" cat /sys/class/net/eth0/address; }
on head ip neighbour replace "${ADDRESS[n3]}" lladdr "$(mac n3)" dev eth0
on n1 ip neighbour replace "${ADDRESS[n3]}" lladdr "$(mac n2)" dev eth0
on n2 ip address add "${ADDRESS[n3]}/24" dev eth0
undo() {
    on n2 ip address delete "${ADDRESS[n3]}/24" dev eth0
    for host in head n1; do on "$host" ip neighbour delete "${ADDRESS[n3]}" dev eth0; done
}
trap undo EXIT

start_peer thief n3 step alice "$job" n2
refusal=".job == \"$job\" and .reason == \"wrong_address\""
is_denied thief member
audited n2 "$refusal and (.local | startswith(\"${ADDRESS[n3]}:\"))"
is_denied member thief
audited n1 "$refusal and .peer == \"${PEER[thief]}\""
reaches member honest
