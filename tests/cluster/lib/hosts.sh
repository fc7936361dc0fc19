# shellcheck shell=bash source-path=SCRIPTDIR
# Makes, boots and stops hosts. Each has a folder, $CLUSTER/hosts/NAME, with its disk and its TPM.

source "$CHECKOUT/tests/cluster/lib/common.sh"
source "$CHECKOUT/tests/cluster/lib/cgroups.sh"
source "$CHECKOUT/tests/cluster/lib/disk.sh"
source "$CHECKOUT/tests/cluster/lib/tpm.sh"

# in_switch CMD...: runs CMD in the namespaces that hold the bridge, the TPMs and the hosts.
in_switch() { nsenter --target "$(<"$CLUSTER/switch.pid")" --net --mount --pid -- "$@"; }

# spawn CGROUP LOG CMD...: starts CMD there, to outlive the caller.
spawn() {
    make_cgroup "$1"
    (enter_cgroup "$1" && in_switch setsid --fork "${@:3}") </dev/null &>>"$CLUSTER/logs/$2"
}

hosts_up() {
    local host
    for host in "${!ADDRESS[@]}"; do
        if init_pid "$host" >/dev/null; then echo "$host"; fi
    done
}

# new_host NAME [ORIGINAL]: boots a host with a new TPM, and a new disk or a copy of ORIGINAL's.
new_host() {
    local host=$1 folder=$CLUSTER/hosts/$1
    [[ -v ADDRESS[$host] ]] || { echo "a host's name must be one of: ${!ADDRESS[*]}" >&2; return 1; }
    mkdir "$folder"
    if (($# > 1)); then copy_disk "$2" "$host"; else make_disk "$host"; fi
    start_tpm "$host"
    start_host "$host"
}

# start_host NAME: boots a host that is stopped.
start_host() {
    local host=$1 cgroup=v2 proc=rw
    [[ $host != n1 || -z $CGROUP1 ]] || cgroup=v1
    [[ $host != n2 ]] || proc=hidepid=2
    spawn "$host" "$host.console" unshare --net --uts --mount --ipc --cgroup --pid --fork \
        "$CHECKOUT/tests/cluster/host/boot" "$host" "$cgroup" "$proc"
    eventually on "$host" systemctl is-active --quiet multi-user.target && return 0
    echo "$host did not boot: $(tail "$CLUSTER/logs/$host.console")" >&2
    return 1
}

# stop_host NAME: cuts the host's power, which also resets its TPM.
stop_host() {
    on "$1" journalctl --no-pager -o short-precise &>>"$CLUSTER/logs/$1.earlier.journal" || true
    remove_cgroup "$1"
    # The kernel would do this too, but later.
    in_switch ip link delete "to-$1" 2>/dev/null || true
    tpm_reset "$1"
}

# remove_host NAME: frees the name of a host that a case added.
remove_host() {
    stop_host "$1"
    remove_cgroup "tpm-$1"
    rm -rf "${CLUSTER:?}/hosts/$1"
}
