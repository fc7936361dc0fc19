# shellcheck shell=bash
# An MPI job's messages are nowhere in a capture, and stay intact through several rekeyings. Its
# associations come and go with it.
# time-limit: 400
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec yes

prints 0 associations n1
spis() { at n1 ip -oneline xfrm state list nokeys | awk -v from="$N2" '/aead/ && $2 == from { print $8 }'; }
has_rekeyed() { spis >>"$SCRATCH/spis" && (($(sort -u "$SCRATCH/spis" | wc -l) >= 4)); }
faults() { for node in n1 n2; do at "$node" grep -E 'InStateSeq|InStateProto|InTmplMismatch' /proc/net/xfrm_stat; done; }
long_job() {
    local job before
    touch "$SCRATCH/go-on"
    marker_job "$1" "$2" "$SCRATCH/go-on" &
    job=$!
    eventually --within 90 audited n2 ".event == \"allow\" and .job == \"u0.$1\" and .encrypted"
    before=$(faults)
    : >"$SCRATCH/spis"
    eventually --within 60 has_rekeyed
    prints "$before" faults
    rm "$SCRATCH/go-on"
    wait "$job"
}
for core in "${CORES[@]}"; do
    record "hidden-$core" long_job "hidden-$core" "$core"
    hides "hidden-$core" MARKER
    prints esp kinds "hidden-$core"
    # Each of several keys has carried a whole message.
    frames "hidden-$core" | awk -v from="$N2" '$1 == from && $3 == "esp" && ++n[$4] == 12 { keys++ } END { exit keys < 3 }'
    prints '' records n1 ".event == \"allow\" and .job == \"u0.hidden-$core\" and (.encrypted | not)"
    for node in n1 n2; do eventually prints 0 associations "$node"; done
done
