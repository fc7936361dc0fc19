# shellcheck shell=bash source-path=SCRIPTDIR
# The test bed for soft-RoCE: the guests of rdma-core-ci as n1 and n2, each behind a DPU of its own. The
# other hosts are network namespaces in them. The first case to include this sets all that up.

source "$CHECKOUT/tests/cluster/lib/common.sh"
source "$CHECKOUT/tests/cluster/lib/audit.sh"

# shellcheck disable=SC2034 # probes.sh uses them
FRAMES=$CHECKOUT/target/test-programs/frames PROBES=$(mktemp -d -p "$SCRATCH") PROBE_INTERVAL_MS=100
# shellcheck disable=SC2034 # for the cases
readonly GUEST=$CHECKOUT/tests/enforcer/guest CONFIG=/etc/authkey/authkey.toml

at() {
    case $1 in
    n1 | n2) on "node${1#n}" "${@:2}" ;;
    head | dpu1) on node1 ip netns exec "$@" ;;
    *) on node2 ip netns exec "$@" ;;
    esac
}

source "$CHECKOUT/tests/enforcer/lib/probes.sh"
source "$CHECKOUT/tests/enforcer/lib/enforcers.sh"

guest_of() { [[ $1 == @(n1|head|dpu1) ]] && echo node1 || echo node2; }

# start_service HOST ARG...: runs `authkey ARG...` there, until `stop_service HOST SIGNAL`.
start_service() {
    local there=(ip netns exec "$1")
    [[ $1 != n[12] ]] || there=()
    on "$(guest_of "$1")" "$GUEST/service" start "$1" "${there[@]}" authkey "${@:2}"
}
stop_service() { on "$(guest_of "$1")" "$GUEST/service" stop "$@"; }

switch_off() { stop_service "$1" TERM && at "$1" authkey enforcer remove; }
switch_on() { start_service "$1" enforcer && await_enforcer "$1"; }

# start_job NAME [SCRIPT]: starts a job on n1 and n2 that waits, or runs SCRIPT on n1. It is called u0.NAME.
start_job() {
    at n1 authkey run --hosts n2 --job "$1" --allow-unused -- sh -c "${2:-exec sleep 600}" &
}

# settings HOST: its configuration, with folders apart from those of the other hosts in its guest.
# dpu1 runs the shortcuts that a NIC would offload.
settings() {
    cat <<EOT
minimum_method = "tpm"
[cluster]
authority = "${ADDRESS[head]}"
root = "$SCRATCH/authority.pem"
[users]
root = "*"
[authority]
state = "/var/lib/authkey-authority-$1"
audit = "/var/log/authkey-authority-$1"
#lease
[agent]
name = "$1"
ek = "p256"
state = "/var/lib/authkey-$1"
audit = "/var/log/authkey-$1"
EOT
    [[ $1 == n[12] ]] || echo "tpm = \"/dev/$1-tpm\""
    [[ $1 == dpu? ]] || return 0
    enforcer_settings
    printf '%s\n' 'backend = "flower"' 'uplink = "p0"'
    [[ $1 == dpu1 ]] && echo 'offload = "rehearsed"' || echo 'offload = "off"'
}

is_online() { at "$1" authkey status --json | jq -e .agent.online >/dev/null; }

join_cluster() {
    admit "$1" --enforcer
    admit "$2"
    bind_port "$@"
    start_service "$1" enforcer
    # n3 ignores authkey.
    [[ $2 == n3 ]] || { start_service "$2" agent && eventually --within 60 is_online "$2"; }
    await_enforcer "$1"
}

set_up() {
    local host first
    for host in head n1 n2 n3 dpu1 dpu2 dpu3; do settings "$host" >"$SCRATCH/$host.toml"; done
    on node2 "$GUEST/wire" n2 n3 &
    first=$!
    on node1 "$GUEST/wire" n1 head
    start_service head authority serve
    eventually at head authkey authority root >"$SCRATCH/authority.pem"
    wait "$first"
    for_each_dpu join_cluster
}

[[ -e $SCRATCH/authority.pem ]] || set_up
