# shellcheck shell=bash
# The documented set-up leads to a protected job on two nodes.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(on n1 authkey audit --json --event open | jq -rs '.[0].job')
was_protected "$job" n1 n2
prints 3 on head sh -c "authkey status --json | jq .authority.nodes_online"
for node in "${NODES[@]}"; do
    prints authkey on "$node" sh -c "ps -o user= -p \$(systemctl show -P MainPID authkey-agent)"
    expect_status 2 as alice "$node" ls /var/log/authkey
done

# The tokens were for one use.
new_host n4
install_node n4
on n4 sh -c "echo '[agent]
name = \"n1\"' >>/etc/authkey/authkey.toml"
fails_with 'the token was used' on n4 authkey enroll --token-file "$SETUP/tokens"
remove_host n4
