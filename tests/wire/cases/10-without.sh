# shellcheck shell=bash
# Without IPsec, a capture shows a job's messages, and a replayed packet reaches the transport.
# time-limit: 300
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec no

for core in "${CORES[@]}"; do
    record "clear-$core" marker_job "clear-$core" "$core"
    shows "clear-$core" "MARKER-clear-$core 1 0"
    kinds "clear-$core" | grep -w "$(clear_kind "$core")"
    audited n2 ".event == \"allow\" and .job == \"u0.clear-$core\" and .encrypted == false"
done

start_peers exposed
for core in "${CORES[@]}"; do
    record message reaches "${core}2" "${core}1"
    before=$(duplicates "$core")
    replay message
    eventually exceeds "$before" duplicates "$core"
done
end_job exposed
