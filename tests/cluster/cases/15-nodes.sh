# shellcheck shell=bash
# A node is admitted by approval, and comes back with no disk of its own.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

enrolments() { on head authkey audit --local --json --event enrol --peer n4 | wc -l; }

new_host n4
trap 'remove_host n4' EXIT
install_node n4
on n4 sh -c "printf '[agent]\nek = \"rsa2048\"\n' >>/etc/authkey/authkey.toml"
read -r name ek < <(on n4 authkey enroll --show)
on n4 systemctl enable --now authkey-agent
eventually prints pending node_state "$name"
fails_with 'waits to be admitted' on n4 authkey enroll
fails_with 'for root' as alice head authkey node approve n4
fails_with 'only root' as alice n4 authkey enroll
on head authkey node approve n4
on n4 authkey enroll --wait 20s
eventually prints online node_state n4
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
on head sh -c 'authkey node revoke n4 && authkey node forget n4'
