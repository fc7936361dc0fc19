# shellcheck shell=bash
# A copy of a node's whole disk, taken in the middle of a job, is refused on a host with another TPM.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

reconfigure n1 $'[agent]\nname = "n1"'
trap 'on head systemctl start authkey-authority; remove_host n4; reconfigure n1 ""' EXIT
job=$(start_job alice -w n1,n2)
start_peer member n2 step alice "$job" n2

# The authority is stopped, so only the TPM can show that the copied certificate and grant aren't n4's.
on head systemctl stop authkey-authority
on n1 test -s /var/lib/authkey/memory
new_host n4 n1
eventually audited n4 '.event == "deny" and .reason == "wrong_tpm"'
fails_with 'TPM is not the one' in_job_cgroup alice "$job" n4 "$PROGRAMS/peer"

# As a control, the same disk works with its own TPM.
on n1 systemctl restart authkey-agent
start_peer original n1 in_job_cgroup alice "$job" n1
reaches original member

on head systemctl start authkey-authority
fails_with 'n1 has another TPM' on n4 authkey enroll
audited head ".reason == \"wrong_tpm\" and .peer_node == \"n1\" and (.peer | startswith(\"${ADDRESS[n4]}:\"))"
fails_with 'TPM is not the one' in_job_cgroup alice "$job" n4 "$PROGRAMS/peer"
await_online n1
reaches member original
