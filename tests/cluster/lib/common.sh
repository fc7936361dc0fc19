# shellcheck shell=bash disable=SC2034
# The cluster's names and addresses, and helpers that check a condition or wait for it.

NODES=(n1 n2 n3)
declare -A ADDRESS=([head]=192.0.2.10 [head2]=192.0.2.9 [db]=192.0.2.8 [n1]=192.0.2.1 [n2]=192.0.2.2 [n3]=192.0.2.3
    [n4]=192.0.2.4 [n5]=192.0.2.5 [n6]=192.0.2.6
    [dpu1]=192.0.2.11 [dpu2]=192.0.2.12 [dpu3]=192.0.2.13 [storage]=192.0.2.20)
declare -A USERS=([alice]=20001 [bob]=20002)

# These capabilities would let a host's root change the machine.
readonly DROPPED_CAPABILITIES=-sys_module,-sys_time,-sys_boot,-sys_rawio,-sys_pacct,-syslog,-audit_control,-audit_read,-mac_admin,-mac_override,-wake_alarm,-block_suspend

# mac HOST, ipv6 HOST. Only tests/enforcer gives hosts the latter.
ipv6() { echo "2001:db8::${ADDRESS[$1]##*.}"; }
mac() { printf '02:00:00:00:00:%02x\n' "${ADDRESS[$1]##*.}"; }

# use_cluster FOLDER
use_cluster() {
    CLUSTER=$1
    export AUTHKEY_CLUSTER=$1 SHARED=$1/shared
    export PROGRAMS=$SHARED/programs SETUP=$SHARED/setup
    export EK_ROOT_CERT=$SHARED/ek-root.pem EK_ISSUER_CERT=$SHARED/ek-issuer.pem
}

# prints TEXT CMD...: CMD succeeds, and TEXT is its whole output.
prints() {
    local output
    output=$("${@:2}") || return 1
    [[ $output == "$1" ]] || { echo "expected '$1', got '$output' from: ${*:2}" >&2; return 1; }
}

# fails_with TEXT CMD...: CMD fails, and its output contains TEXT.
fails_with() {
    local output
    ! output=$("${@:2}" 2>&1) && [[ $output == *"$1"* ]] && return 0
    printf '%s\n' "expected a failure with '$1' from: ${*:2}" "$output" >&2
    return 1
}

# eventually [--within SECONDS] CMD...: repeats CMD until it succeeds, for 30 s by default. Only the
# last try's errors are shown.
eventually() {
    local limit=30 deadline
    if [[ $1 == --within ]]; then
        limit=$2
        shift 2
    fi
    # These are microseconds. $SECONDS could shorten the limit by up to a whole second.
    deadline=$((${EPOCHREALTIME//[!0-9]/} + limit * 1000000))
    while ((${EPOCHREALTIME//[!0-9]/} < deadline)); do
        "$@" 2>/dev/null && return 0
        sleep 0.1
    done
    "$@" && return 0
    echo "still failing after $limit s: $*" >&2
    return 1
}
