# shellcheck shell=bash
# A member that takes another member's address can neither connect nor listen there.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2,n3)
start_peer member n1 step alice "$job" n1
start_peer owner n3 step alice "$job" n3
start_peer honest n2 step alice "$job" n2
reaches owner member
reaches honest member

# Only n1 sends n3's traffic to n2, so that Slurm can still reach n3.
mac() { on "$1" cat /sys/class/net/eth0/address; }
on head ip neighbour replace "${ADDRESS[n3]}" lladdr "$(mac n3)" dev eth0
on n1 ip neighbour replace "${ADDRESS[n3]}" lladdr "$(mac n2)" dev eth0
on n2 ip address add "${ADDRESS[n3]}/24" dev eth0
undo() {
    on n2 ip address delete "${ADDRESS[n3]}/24" dev eth0
    for host in head n1; do on "$host" ip neighbour delete "${ADDRESS[n3]}" dev eth0; done
}
trap undo EXIT

start_peer impostor n3 step alice "$job" n2
refusal=".job == \"$job\" and .reason == \"wrong_address\""
is_denied impostor member
audited n2 "$refusal and (.local | startswith(\"${ADDRESS[n3]}:\"))"
is_denied member impostor
audited n1 "$refusal and .peer == \"${PEER[impostor]}\""
reaches member honest
