# shellcheck shell=bash source-path=SCRIPTDIR disable=SC2016
# Measures what IPsec adds to a job's start and to a transfer between two guests, and writes
# target/wire-bench.txt. They are emulated, so only the ratios mean much.
# Usage: rdma-core-ci/run bench/wire.sh
# time-limit: 900
source "$(dirname "${BASH_SOURCE[0]}")/../tests/wire/lib.sh"

readonly BYTES=8000000

has_no_association() { (($(associations n1) + $(associations n2) == 0)); }
start_ms() {
    eventually has_no_association
    at n1 bash -ec 'began=${EPOCHREALTIME/./}
        ended=$(authkey run --hosts n2 --allow-unused -- bash -c "echo \${EPOCHREALTIME/./}" 2>/dev/null)
        echo $(((ended - began) / 1000))'
}
transfer_ms() {
    at n2 busybox nc -l -p 5000 -e sh -c "head -c $BYTES >/dev/null; echo" &
    eventually at n2 sh -c 'ss -Hltn sport 5000 | grep -q .'
    at n1 bash -ec 'exec 3<>"/dev/tcp/$0/5000"
        began=${EPOCHREALTIME/./}
        head -c "$1" /dev/zero >&3
        read -r -u 3
        echo $(((${EPOCHREALTIME/./} - began) / 1000))' "$N2" "$BYTES"
    wait $!
}
samples() { for _ in {1..9}; do "$1"; done | sort -n | xargs; }
for setting in no yes; do
    use_ipsec "$setting" 1h >&2
    echo "IPsec $setting, milliseconds until a job's command runs: $(samples start_ms)"
    start_job "transfer-$setting" "touch $SCRATCH/started-$setting; exec sleep 600" >&2
    eventually test -e "$SCRATCH/started-$setting"
    echo "IPsec $setting, milliseconds to send $BYTES bytes by TCP: $(samples transfer_ms)"
    end_job "transfer-$setting" >&2
done >"$CHECKOUT/target/wire-bench.txt"
