# shellcheck shell=bash
# Sends raw frames from one test host, and watches for them at another's interface. A test bed
# supplies `at HOST CMD...`, ${ADDRESS[HOST]}, $FRAMES, the folder $PROBES, and $PROBE_INTERVAL_MS in milliseconds.

readonly EVERY_KIND='roce4 roce6 tcp4 tcp6'

# listen HOST...: from now on, $PROBES/HOST gets a line for each probe that reaches that host.
listen() {
    local host
    for host; do
        : >"$PROBES/$host"
        # shellcheck disable=SC2016 # the host's shell expands these
        at "$host" sh -c 'exec "$0" listen eth0 >>"$1"' "$FRAMES" "$PROBES/$host" &
    done
    for host; do eventually test -s "$PROBES/$host"; done
}

# probe_command LABEL ROUNDS FROM TO [--ip-of HOST] [--mac-of HOST] [--to HOST] [--port N]
# Sets `probe`. FROM sends to the interface of TO, under their own addresses unless others are named.
probe_command() {
    local label=$1 rounds=$2
    local -A option=([--ip-of]=$3 [--mac-of]=$3 [--to]=$4 [--port]=5000)
    local to=$4
    shift 4
    while (($#)); do
        [[ -v option[$1] ]] || fail "a probe has no option $1"
        option[$1]=$2
        shift 2
    done
    probe=("$FRAMES" send eth0 "$label" "$rounds" "$PROBE_INTERVAL_MS" "${option[--port]}"
        "$(mac "${option[--mac-of]}")" "${ADDRESS[${option[--ip-of]}]}" "$(ipv6 "${option[--ip-of]}")"
        "$(mac "$to")" "${ADDRESS[${option[--to]}]}" "$(ipv6 "${option[--to]}")")
}

# kinds LABEL HOST: the kinds of that probe that have reached HOST.
kinds() { awk -v label="$1" '$1 == label { print $2 }' "$PROBES/$2" | sort -u | xargs; }

# arrivals FROM TO [OPTION...]: probes once, and prints the kinds that arrived.
arrivals() {
    local label=${label:-$SRANDOM} probe
    probe_command "$label" 5 "$@"
    at "$1" "${probe[@]}" || return
    kinds "$label" "$2"
}

is_open() { prints "$EVERY_KIND" arrivals "$@"; }

is_closed() {
    local label=$SRANDOM
    prints '' arrivals "$@" && closed_probes[$label]=$2
}
declare -A closed_probes

# none_came_late: the probes that is_closed took for dropped have still not arrived.
none_came_late() {
    local label
    for label in "${!closed_probes[@]}"; do prints '' kinds "$label" "${closed_probes[$label]}"; done
}

declare -A streamer stream_target

# stream NAME FROM TO [OPTION...]: probes for the rest of the case, or 6,000 rounds.
stream() {
    local probe
    probe_command "$1" 6000 "${@:2}"
    at "$2" "${probe[@]}" &
    streamer[$1]=$! stream_target[$1]=$3
}

# flows NAME: that stream has got through.
flows() { eventually prints "$EVERY_KIND" kinds "$1" "${stream_target[$1]}"; }

is_sent() { kill -0 "${streamer[$1]}" || fail "the stream $1 is no longer being sent"; }
count() { grep -c "^$1 " "$PROBES/${stream_target[$1]}" || true; }
exceeds() { (($("${@:2}") > $1)); }

# resumes NAME: more of that stream arrives.
resumes() { eventually exceeds $(($(count "$1") + 8)) count "$1"; }

# lost_nothing NAME: the stream still arrives, and has done so without a gap since it began to.
lost_nothing() {
    resumes "$1"
    awk -v label="$1" '$1 == label && NF == 3 {
            if ($2 in last && $3 != last[$2] + 1) { print label " lost " $2 " after round " last[$2]; exit 1 }
            last[$2] = $3
        }' "$PROBES/${stream_target[$1]}"
}

# never_arrived NAME
never_arrived() { is_sent "$1" && prints 0 count "$1"; }

modified_ms() { stat -c %.3Y "$1" | tr -d .; }

# stops_between NAME EARLIEST LATEST MARK: the stream's last probe arrives that many milliseconds after the
# file MARK was touched. No other probe may be reaching that host.
stops_between() {
    local log=$PROBES/${stream_target[$1]} before after=
    until [[ $after && $after == "$before" ]]; do
        before=$after
        sleep 0.7
        after=$(($(modified_ms "$log") - $(modified_ms "$4")))
        ((after <= $3)) || fail "the stream $1 still arrived after $after ms"
    done
    is_sent "$1"
    echo "the stream $1 stopped after $after ms"
    ((after >= $2)) || fail "that is sooner than $2 ms"
}

# closes_promptly NAME MARK: the stream stops within 2 s. Its last probe may have left a little before the mark.
closes_promptly() { stops_between "$1" -500 2000 "$2"; }

# outlives NAME LEASE MARK [GRACE]: the stream goes on for GRACE and between half a lease and a whole one,
# within a second.
outlives() {
    local grace=$((${4:-0} * 1000))
    stops_between "$1" $((grace + $2 * 500 - 1000)) $((grace + $2 * 1000 + 1000)) "$3"
}
