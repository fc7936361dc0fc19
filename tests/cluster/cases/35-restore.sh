# shellcheck shell=bash
# A restore ends no job and undoes no revocation, and a lost disk does not make a new authority.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

state=/var/lib/authkey-authority trail=/var/log/authkey-authority
trap 'on head systemctl start authkey-authority; on head rm -rf /root/backup /root/lost' EXIT
on head authkey node admit stolen --ek "$(sha256sum <<<stolen | cut -c-64)"
on head authkey authority backup /root/backup
fails_with 'is running' on head authkey authority restore /root/backup --replace

job=$(start_job alice -w n1,n2) revoked=$(start_job bob -w n1,n2) round=0
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer b1 n1 step bob "$revoked" n1
start_peer b2 n2 step bob "$revoked" n2
reaches two one
reaches b2 b1
on head authkey node revoke stolen

echo 'on the head node, revoke and key act on the cluster or fail'
fails_with 'has no agent to ask' as bob head authkey revoke --job "$revoked"
fails_with 'has no agent to ask' as bob head authkey key create
fails_with 'has no agent to ask' on head authkey key create
as bob head env AUTHKEY_HOME="$SHARED/home/bob/private" authkey key create
on head authkey revoke --job "$revoked"
is_cut_off b2 b1

revoked_by_job() { on head authkey authority jobs --json | jq -c 'sort_by(.job | tonumber) | map({(.job): .revoked}) | add'; }

is_as_before() {
    prints revoked node_state stolen
    await_online "${NODES[@]}"
    # The watcher may have yet to see that an earlier case's job has ended.
    eventually --within 60 prints "{\"$job\":false,\"$revoked\":true}" revoked_by_job
    start_peer "new$((++round))" n2 step alice "$job" n2
    reaches "new$round" one
    reaches two one
    is_denied b2 b1
    audited head '.event == "restore"'
}

echo 'a restore over the database'
on head systemctl stop authkey-authority
on head authkey authority restore /root/backup --replace
on head systemctl start authkey-authority
is_as_before

echo 'disks that are not mounted'
on head sh -ec "systemctl stop authkey-authority; mkdir /root/lost; mv $state /root/lost/state; mv $trail /root/lost/trail"
expect_status 1 on head systemctl start authkey-authority
on head journalctl -u authkey-authority | grep 'shows that there has been an authority'
expect_status 1 on head authkey status
on head test ! -e "$state/authority.db"

echo 'a restore with nothing but what the agents know'
on head authkey authority restore /root/backup
on head systemctl start authkey-authority
is_as_before
audited head '.event == "restore" and (.detail | test("revocation of node stolen, from node n"))'
for node in n1 n2; do prints '' records "$node" ".event == \"cut\" and .job == \"$job\""; done

echo 'lifting a revocation'
fails_with 'was revoked' step bob "$revoked" n1 authkey revoke --job "$revoked" --lift
on head authkey revoke --job "$revoked" --lift
audited head ".event == \"reinstate\" and .peer_job == \"$revoked\""
eventually exchange bob "$revoked"
on head authkey node forget stolen
