# shellcheck shell=bash source-path=SCRIPTDIR
# What every case starts with. README.md describes it.

source "$CHECKOUT/scripts/lib/assertions.sh"
source "$CHECKOUT/rdma-core-ci/lib/authkey.sh"
source "$CHECKOUT/rdma-core-ci/lib/rust-tests.sh"

readonly NOT_OVER_ROCE=90

# roce_packets NODE: how many packets its RoCE device has received.
roce_packets() { on "$1" cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts; }

# over_roce [--packets N] [--node NODE] CMD...
# The default is what 256 KiB takes, and well above the handful of packets that set up a connection.
over_roce() {
    local minimum=64 nodes=(node1 node2) node count
    local -A before
    while :; do
        case $1 in
        --packets) minimum=$2 ;;
        --node) nodes=("$2") ;;
        *) break ;;
        esac
        shift 2
    done

    for node in "${nodes[@]}"; do
        before[$node]=$(roce_packets "$node") || return
    done
    # A caller that tests our status turns errexit off in here, and `||` would do the same to CMD.
    "$@"
    local status=$?
    ((status == 0)) || return "$status"
    for node in "${nodes[@]}"; do
        count=$(roce_packets "$node") || return
        count=$((count - ${before[$node]}))
        echo "over_roce: $node received $count RoCE packets, and needs $minimum" >&2
        ((count >= minimum)) || return "$NOT_OVER_ROCE"
    done
}

# await_listener NODE PORT PID: waits for a TCP listener in the guest, unless PID ends first.
await_listener() {
    local pattern
    printf -v pattern ':%04X 0+:0000 0A' "$2"
    until on "$1" grep -Eq "$pattern" /proc/net/tcp /proc/net/tcp6; do
        kill -0 "$3" 2>/dev/null || { echo "the server on $1 ended before it listened" >&2; return 1; }
        sleep 0.2
    done
}

# pingpong SERVER CLIENT CMD...: CMD is a whole fi_pingpong command line, less the addresses.
pingpong() {
    local address=${1^^} port=$((20000 + RANDOM % 10000)) server
    on "$1" "${@:3}" -B "$port" &
    server=$!
    await_listener "$1" "$port" "$server" || return
    on "$2" "${@:3}" -P "$port" "${!address}" || return
    wait "$server"
}
