# shellcheck shell=bash source-path=SCRIPTDIR
# The test bed for tcp: the hosts of tests/cluster, each node behind a DPU of its own. The first case to
# include this wires them up.

# shellcheck disable=SC2034 # probes.sh uses them
FRAMES=$PROGRAMS/frames PROBES=$(mktemp -d -p "$SHARED") PROBE_INTERVAL_MS=10
chmod 1777 "$PROBES"

source "$CHECKOUT/tests/enforcer/lib/probes.sh"
source "$CHECKOUT/tests/enforcer/lib/enforcers.sh"

# insert_dpu DPU NODE: moves the node's cable from the switch to the DPU, whose eth0 is for management.
insert_dpu() {
    local switch dpu
    switch=$(<"$CLUSTER/switch.pid") dpu=$(init_pid "$1")
    nsenter --target "$switch" --net ip -batch - <<EOT
link add uplink-$1 up master switch type veth peer name p0 netns $dpu
link set to-$2 netns $dpu
EOT
    on "$1" ip -batch - <<EOT
link add br0 type bridge
link set br0 addrgenmode none up
link set p0 addrgenmode none master br0 up
link set to-$2 name pf0hpf addrgenmode none master br0 up
EOT
}

# A node may use only the addresses in its certificate, so it enrols again with its new one.
boot_dpu() {
    new_host "$1"
    insert_dpu "$@"
    on "$2" ip address add "$(ipv6 "$2")/64" dev eth0 nodad
    on head authkey node admit "$2" --address "${ADDRESS[$2]}" --address "$(ipv6 "$2")"
    on "$2" authkey enroll
}

# dpu3 enrols by a token. The port is bound first: until then the enforcer would cut its node off from Slurm.
install_enforcer() {
    install_node "$1"
    { echo '[agent]' && enforcer_settings; } | on "$1" sh -c 'cat >>/etc/authkey/authkey.toml'
    if [[ $1 == dpu3 ]]; then
        on head authkey node token "$1" | on "$1" sh -c 'umask 077 && cat >/run/token'
        on "$1" authkey enroll --enforcer --token-file /run/token
    else
        admit "$1" --enforcer
    fi
    bind_port "$@"
    on "$1" systemctl enable --now authkey-enforcer
    await_enforcer "$1"
}

# switch_off DPU: the DPU becomes a plain bridge.
switch_off() { on "$1" sh -c 'systemctl stop authkey-enforcer && authkey enforcer remove'; }
switch_on() { on "$1" systemctl start authkey-enforcer && await_enforcer "$1"; }

# crash HOST SERVICE: kills it, and keeps systemd from starting it again.
crash() {
    on "$1" sh -ec "systemctl kill -s STOP $2; systemctl stop --no-block $2; systemctl kill -s KILL $2"
    eventually prints 0 on "$1" systemctl show -P MainPID "$2"
}

source "$CHECKOUT/tests/cluster/lib/authkey.sh"
if [[ ! -e $SETUP/enforcers ]]; then
    for_each_dpu boot_dpu
    for_each_dpu install_enforcer
    touch "$SETUP/enforcers"
fi
