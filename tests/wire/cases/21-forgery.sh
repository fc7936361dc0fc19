# shellcheck shell=bash
# No replayed packet, and no packet in the clear under a member's address, reaches an application.
# time-limit: 300
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec yes
start_peers forged

# n2's own kernel makes the packets, so that they are right in every field.
bypass() { at "$1" ip xfrm policy "$2" src "$N2" dst "$N1/31" dir "$3" "${@:4}"; }
# A service that ran would put its table back.
open_firewall() { signal_service "$1" "ipsec-$1" STOP && at "$1" nft flush table ip authkey_ipsec; }
close_firewall() { signal_service "$1" "ipsec-$1" CONT; }
trap 'bypass n1 delete in 2>/dev/null || true; bypass n2 delete out 2>/dev/null || true; both close_firewall' EXIT
messages() { ask "$1" status | grep -o 'messages=[^ ]*'; }

for core in "${CORES[@]}"; do
    echo "a replay on $core"
    record message reaches "${core}2" "${core}1"
    # A key that has been replaced meanwhile is unknown.
    refused() { echo $(($(counter n1 XfrmInStateSeqError) + $(counter n1 XfrmInNoStates))); }
    drops=$(refused) before=$(duplicates "$core")
    replay message
    eventually exceeds "$drops" refused
    prints "$before" duplicates "$core"
    prints timeout ask "${core}1" recv 200
done

echo "another peer's association, moved to n2's address, is of no use"
state() { at "$1" ip xfrm state "$2" src "$N2" dst "$N1" proto esp spi 0x100 "${@:3}"; }
key=(aead 'rfc4106(gcm(aes))' "0x$(printf '%040d' 1)" 128)
request_id() { awk -F. '{ printf "%.0f", (($1 * 256 + $2) * 256 + $3) * 256 + $4 }' <<<"${ADDRESS[$1]}"; }
state n2 add reqid 1 "${key[@]}"
bypass n2 add out priority 1 tmpl proto esp reqid 1
state n1 add reqid "$(request_id n2)" "${key[@]}"
reaches tcp2 tcp1
state n1 delete
state n1 add reqid "$(request_id n3)" "${key[@]}"
drops=$(counter n1 XfrmInTmplMismatch)
ask tcp2 send "${PEER[tcp1]}" 1000 moved
prints timeout ask tcp1 recv 200
exceeds "$drops" counter n1 XfrmInTmplMismatch
bypass n2 delete out
both state delete
# TCP now sends it again, with the right keys.
ask tcp1 recv 30000 | grep ^message

echo 'packets in the clear are accepted only if n1 is told to'
both open_firewall
bypass n1 add in priority 1
bypass n2 add out priority 1
for core in "${CORES[@]}"; do
    record control reaches "${core}2" "${core}1"
    frames control | grep -q "^$N2 $N1 $(clear_kind "$core") "
done
bypass n1 delete in
for core in "${CORES[@]}"; do
    drops=$(counter n1 XfrmInTmplMismatch) before=$(messages "${core}1")
    record forgery ask "${core}2" send "${PEER[${core}1]}" 1000 FORGERY
    shows forgery FORGERY
    exceeds "$drops" counter n1 XfrmInTmplMismatch
    prints "$before" messages "${core}1"
done
end_job forged
