# shellcheck shell=bash
# libfabric peers that a case can talk to. tests/c/README.md has their commands.

declare -A peer_in peer_out PEER

# start_peer NAME HOST LAUNCHER...: runs a peer at HOST's address, and sets ${PEER[NAME]} to where it
# listens. PEER_OPTIONS has more options for it.
start_peer() {
    local name=$1 pipes in out ready
    pipes=$(mktemp -d -p "$CLUSTER")
    mkfifo "$pipes"/{in,out}
    # shellcheck disable=SC2086 # the options are words
    "${@:3}" "$PROGRAMS/peer" --addr "${ADDRESS[$2]}" ${PEER_OPTIONS:-} <"$pipes/in" >"$pipes/out" &
    exec {in}>"$pipes/in" {out}<"$pipes/out"
    peer_in[$name]=$in peer_out[$name]=$out
    read -r -t 30 -u "$out" ready || fail "peer $name did not start"
    [[ $ready =~ ^ready\ addr=([^ ]+) ]] || fail "peer $name said: $ready"
    # shellcheck disable=SC2034 # cases use it
    PEER[$name]=${BASH_REMATCH[1]}
    # A peer that polls less often leaves the processor to the others.
    ask "$name" pace 5 >/dev/null
}

# ask NAME COMMAND...: prints that peer's answer.
ask() {
    local answer
    echo "${*:2}" >&"${peer_in[$1]}"
    read -r -t 30 -u "${peer_out[$1]}" answer || fail "peer $1 did not answer: ${*:2}"
    echo "${answer%$'\r'}"
}

# reaches FROM TO: a message gets through.
reaches() {
    local text=$SRANDOM
    prints ok ask "$1" send "${PEER[$2]}" 10000 "$text" &&
        prints "message data=$(printf %s "$text" | od -An -tx1 | tr -d ' \n')" ask "$2" recv 10000
}

# is_denied FROM TO: a send fails with EACCES, and nothing arrives.
is_denied() {
    local answer
    answer=$(ask "$1" send "${PEER[$2]}" 10000 intruder)
    [[ $answer == failed*errno=13* ]] || { echo "$1 was not denied at $2: $answer" >&2; return 1; }
    prints timeout ask "$2" recv 100
}

# is_cut_off FROM TO: the same, within the 2 s that a cut may take. Until then messages may still arrive.
is_cut_off() { eventually --within 2 is_denied_or_read "$@"; }
is_denied_or_read() { is_denied "$@" || { ask "$2" recv 1000 >/dev/null && false; }; }
