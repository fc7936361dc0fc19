# shellcheck shell=bash disable=SC2034
# The cluster's fixed facts, and waiting.

NODES=(n1 n2 n3)
declare -A ADDRESS=([head]=192.0.2.10 [n1]=192.0.2.1 [n2]=192.0.2.2 [n3]=192.0.2.3
    [n4]=192.0.2.4 [n5]=192.0.2.5 [n6]=192.0.2.6)
declare -A USERS=([alice]=20001 [bob]=20002)

# What would let a host's root change the machine.
readonly DROPPED_CAPABILITIES=-sys_module,-sys_time,-sys_boot,-sys_rawio,-sys_pacct,-syslog,-audit_control,-audit_read,-mac_admin,-mac_override,-wake_alarm,-block_suspend

# use_cluster FOLDER
use_cluster() {
    CLUSTER=$1
    export AUTHKEY_CLUSTER=$1 SHARED=$1/shared
    export PROGRAMS=$SHARED/programs SETUP=$SHARED/setup
    export EK_ROOT_CERT=$SHARED/ek-root.pem EK_ISSUER_CERT=$SHARED/ek-issuer.pem
}

# eventually [--within SECONDS] CMD...: repeats CMD until it succeeds, for 30 s by default. Only the
# last try's errors are shown.
eventually() {
    local limit=30 deadline
    if [[ $1 == --within ]]; then
        limit=$2
        shift 2
    fi
    deadline=$((SECONDS + limit))
    while ((SECONDS < deadline)); do
        "$@" 2>/dev/null && return 0
        sleep 0.1
    done
    "$@" && return 0
    echo "still failing after $limit s: $*" >&2
    return 1
}
