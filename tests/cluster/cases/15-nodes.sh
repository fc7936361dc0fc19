# shellcheck shell=bash
# A node is admitted by approval, comes back with no disk of its own, and stays revoked after a backup is restored.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

state() { on head authkey node list --json | jq -r "[.[] | select(.name == \"$1\") | .state] | join(\" \")"; }
enrolments() { on head authkey audit --json --event enrol --peer n4 | wc -l; }

new_host n4
trap 'remove_host n4' EXIT
install_node n4
on n4 sh -c "printf '[agent]\nek = \"rsa2048\"\n' >>/etc/authkey/authkey.toml"
read -r name ek < <(on n4 authkey enroll --show)
on n4 systemctl enable --now authkey-agent
eventually prints pending state "$name"
fails_with 'waits to be admitted' on n4 authkey enroll
fails_with 'for root' as alice head authkey node approve n4
fails_with 'only root' as alice n4 authkey enroll
on head authkey node approve n4
on n4 authkey enroll --wait 20s
eventually prints online state n4
audited head ".event == \"enrol\" and .peer_node == \"n4\" and .detail == \"TPM $ek\""

echo 'after a rotation, a diskless boot from an image with the old root'
on head authkey authority rotate --now
on n4 sh -c 'systemctl stop authkey-agent && rm -r /var/lib/authkey /var/log/authkey'
stop_host n4
# The agent's own try may have come before the command's.
before=$(enrolments)
start_host n4
await_online n4 "${NODES[@]}"
prints $((before + 1)) enrolments

echo 'a lost disk, and a backup'
job=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$job" n1
on head authkey node revoke n4
on head authkey authority backup /root/backup
fails_with 'is running' on head authkey authority restore /root/backup --replace
on head sh -c 'systemctl stop authkey-authority && rm -r /var/lib/authkey-authority'
on head authkey authority restore /root/backup
on head systemctl start authkey-authority
await_online "${NODES[@]}"
prints revoked state n4
start_peer two n2 step alice "$job" n2
reaches two one
as bob head "${SRUN[@]}" -w n2,n3 "$PROGRAMS/openmpi4/alltoall"
was_protected $((job + 1)) n2 n3
on head sh -c 'rm /root/backup && authkey node forget n4'
