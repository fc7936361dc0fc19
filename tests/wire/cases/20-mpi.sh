# shellcheck shell=bash
# An MPI job's messages are nowhere in a capture, and no packet is lost through several rekeyings. Its
# associations come and go with it.
# time-limit: 400
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec yes

prints 0 associations n1
# Each key that has carried at least 16 packets, after its sender.
busy_keys() { at n1 ip -oneline xfrm state list nokeys | awk '/aead.*seq 0x[0-9a-f][0-9a-f]/ { print $2, $8 }'; }
has_rekeyed() {
    busy_keys >>"$SCRATCH/keys"
    sort -u "$SCRATCH/keys" | awk -v a="$N1" -v b="$N2" '{ n[$1]++ } END { exit n[a] < 4 || n[b] < 4 }'
}
drops() { for node in n1 n2; do at "$node" cat /proc/net/xfrm_stat; done; }
long_job() {
    local job before
    touch "$SCRATCH/go-on"
    marker_job "$1" "$2" "$SCRATCH/go-on" &
    job=$!
    eventually --within 90 audited n2 ".event == \"allow\" and .job == \"u0.$1\" and .encrypted"
    before=$(drops)
    : >"$SCRATCH/keys"
    eventually --within 60 has_rekeyed
    prints "$before" drops
    rm "$SCRATCH/go-on"
    wait "$job"
}
for core in "${CORES[@]}"; do
    record "hidden-$core" long_job "hidden-$core" "$core"
    hides "hidden-$core" MARKER
    prints esp kinds "hidden-$core"
    # Each of several keys has carried a whole message.
    frames "hidden-$core" | awk -v from="$N2" '$1 == from && $3 == "esp" && ++n[$4] == 12 { keys++ } END { exit keys < 4 }'
    prints '' records n1 ".event == \"allow\" and .job == \"u0.hidden-$core\" and (.encrypted | not)"
    for node in n1 n2; do eventually prints 0 associations "$node"; done
done
