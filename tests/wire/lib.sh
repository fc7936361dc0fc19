# shellcheck shell=bash source-path=SCRIPTDIR disable=SC2016
# The test bed of tests/enforcer/roce, with IPsec between n1 and n2. README.md describes it.

source "$CHECKOUT/tests/enforcer/lib/guests.sh"
# shellcheck disable=SC2034 # jobs.sh uses it
CLUSTER=$SCRATCH PROGRAMS=$CHECKOUT/target/test-programs
source "$CHECKOUT/tests/cluster/lib/peers.sh"

readonly N1=${ADDRESS[n1]} N2=${ADDRESS[n2]} CORES=(tcp verbs)

# both FUNCTION ARG...: runs FUNCTION NODE ARG... for n1 and n2 at the same time.
both() {
    "$1" n1 "${@:2}" &
    "$1" n2 "${@:2}"
    wait $!
}

start_ipsec() { on "$(guest_of "$1")" "$GUEST/service" start "ipsec-$1" authkey ipsec; }
# kill_ipsec NODE: kills the service and its strongSwan.
kill_ipsec() { at "$1" sh -c 'echo 1 >"$0/cgroup.kill"; while read -r _ <"$0/cgroup.procs"; do sleep 0.1; done' "/sys/fs/cgroup/ipsec-$1"; }
# signal_service NODE NAME SIGNAL
signal_service() { at "$1" sh -c 'kill -s "$1" "$(cat "/run/$0.pid")"' "${@:2}"; }
is_healthy() { at "$1" authkey status >/dev/null; }
# swanctl ARG...: drives n2's strongSwan, with the files in $SCRATCH/swanctl.
swanctl() {
    echo 'swanctl { load = openssl pem pkcs8 x509 }' >"$SCRATCH/swanctl.conf"
    at n2 env SWANCTL_DIR="$SCRATCH/swanctl" STRONGSWAN_CONF="$SCRATCH/swanctl.conf" "$AUTHKEY_DEPS/strongswan/usr/sbin/swanctl" "$@" \
        --uri unix:///run/authkey-ipsec/charon/vici 2>&1
}

# restart HOST TEXT ARG...: runs `authkey ARG...` there afresh, with TEXT at the end of its configuration.
restart() {
    { settings "$1" && echo "$2"; } >"$SCRATCH/$1.toml"
    stop_service "$1" TERM 2>/dev/null || true
    at "$1" cp "$SCRATCH/$1.toml" "$CONFIG"
    start_service "$1" "${@:3}"
}

switch_node() {
    restart "dpu${1#n}" "$2" enforcer
    restart "$1" "$2" agent
    if [[ $2 ]]; then
        at "$1" sh -c 'ln -sfT "$0/lib/ipsec" /usr/lib/ipsec && ln -sf "$0/sbin/charon-systemd" /usr/sbin' "$AUTHKEY_DEPS/strongswan/usr"
        start_ipsec "$1"
    fi
    eventually --within 60 is_healthy "$1"
    await_enforcer "dpu${1#n}"
}

# use_ipsec no|yes [REKEY]: a run goes from the first to the second, and never back.
use_ipsec() {
    local table=''
    [[ ! -e $SCRATCH/ipsec-$1 ]] || return 0
    [[ $1 == no ]] || table=$(printf '[ipsec]\nnetworks = ["192.0.2.0/24"]\nexcept = ["%s"]\nrekey = "%s"' "${ADDRESS[head]}" "${2:-5s}")
    [[ -e $SCRATCH/ipsec-no ]] || restart head '' authority serve
    both switch_node "$table"
    touch "$SCRATCH/ipsec-$1"
}

# record NAME CMD...: runs CMD while the link to n1 is captured in $SCRATCH/NAME.
record() {
    local recorder
    rm -f "$SCRATCH/$1.ready"
    on node1 ip netns exec head "$PROGRAMS/capture" record "$SCRATCH/$1" uplink-dpu1 >"$SCRATCH/$1.ready" &
    recorder=$!
    eventually test -s "$SCRATCH/$1.ready"
    "${@:2}"
    kill "$recorder"
    wait "$recorder"
}
# frames NAME: those between n1 and n2, one a line.
frames() { "$PROGRAMS/capture" show "$SCRATCH/$1" | awk -v a="$N1" -v b="$N2" '($1 == a && $2 == b) || ($1 == b && $2 == a)'; }
# kinds NAME: the kinds of those frames, apart from the key exchange.
kinds() { frames "$1" | awk '$3 != "ike" { print $3 }' | sort -u | xargs; }
shows() { grep -qaF "$2" "$SCRATCH/$1"; }
hides() { ! shows "$@" || fail "the capture $1 has $2 in it"; }
clear_kind() { [[ $1 == tcp ]] && echo tcp || echo roce; }
# replay NAME: sends n2's frames to n1 again.
replay() { at head "$PROGRAMS/capture" replay "$SCRATCH/$1" uplink-dpu1 "$N2"; }

# marker_job NAME CORE [FILE]: an MPI job on both nodes, whose messages are full of MARKER-NAME.
marker_job() {
    at n1 authkey run --hosts n2 --job "$1" --core "$2" -- mpirun.openmpi -np 2 -host node1,node2 --bind-to none \
        --mca mpi_yield_when_idle 1 "$PROGRAMS/openmpi4/marker" "MARKER-$1" "${@:3}"
}

# in_job JOB CORE NODE CMD...: runs CMD in that job, with this standard input.
in_job() {
    local input=$SCRATCH/input.$SRANDOM
    : >"$input"
    cat <&0 >>"$input" &
    at "$3" env FI_PROVIDER=authkey FI_PROVIDER_PATH="$CHECKOUT/target/release" FI_AUTHKEY_JOB="u0.$1" FI_AUTHKEY_CORE="$2" \
        sh -c 'tail ---disable-inotify -c +1 -f -s 0.1 "$0" | "$@"' "$input" "${@:4}"
}

# start_peers JOB: starts that job, and in it the peers tcp1, tcp2, verbs1 and verbs2, each on the node
# with its number. Each pair is connected.
start_peers() {
    local core
    start_job "$1" "touch $SCRATCH/started-$1; exec sleep 600"
    eventually --within 60 test -e "$SCRATCH/started-$1"
    await_path "$1"
    for core in "${CORES[@]}"; do
        start_peer "${core}1" n1 in_job "$1" "$core" n1
        start_peer "${core}2" n2 in_job "$1" "$core" n2
        reaches "${core}2" "${core}1"
    done
}
# end_job JOB: a job whose launcher is only killed would keep its associations for a while.
end_job() { at n1 authkey revoke --job "$1"; }
await_path() { for dpu in dpu1 dpu2; do has_path path_open "$dpu" "u0.$1"; done; }

# associations NODE: how many keys of associations its kernel has. A whole association has four.
associations() { at "$1" ip -oneline xfrm state list nokeys | awk '/^src 192.0.2.*aead/ { n++ } END { print n + 0 }'; }
# counter NODE NAME: one of the kernel's counters of IPsec's drops.
counter() { at "$1" awk -v name="$2" '$1 == name { print $2 }' /proc/net/xfrm_stat; }
# duplicates CORE: how many packets n1's transport has got a second time.
duplicates() {
    if [[ $1 == verbs ]]; then
        at n1 cat /sys/class/infiniband/rxe0/ports/1/hw_counters/duplicate_request
    else
        at n1 nstat -asz TcpExtDelayedACKLost | awk 'END { print $2 }'
    fi
}
