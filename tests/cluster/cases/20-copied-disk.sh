# shellcheck shell=bash
# A copy of a node's whole disk, taken in the middle of a job, is nobody on another TPM.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

reconfigure n1 $'[agent]\nname = "n1"'
trap 'on head systemctl start authkey-authority; remove_host n4; reconfigure n1 ""' EXIT
job=$(hold alice -w n1,n2)
start_peer member n2 step alice "$job" n2

# With the authority away, the copy has the node's certificate and grant, and nobody to contradict it.
on head systemctl stop authkey-authority
on n1 test -s /var/lib/authkey/memory
new_host n4 n1
eventually audited n4 '.event == "deny" and .reason == "wrong_tpm"'
says 'TPM is not the one' visit alice "$job" n4 "$PROGRAMS/peer"

# The same disk beside its own TPM.
on n1 systemctl restart authkey-agent
start_peer original n1 visit alice "$job" n1
reaches original member

on head systemctl start authkey-authority
says 'n1 has another TPM' on n4 authkey enroll
audited head ".reason == \"wrong_tpm\" and .peer_node == \"n1\" and (.peer | startswith(\"${ADDRESS[n4]}:\"))"
says 'TPM is not the one' visit alice "$job" n4 "$PROGRAMS/peer"
online n1
reaches member original
