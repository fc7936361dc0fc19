# shellcheck shell=bash disable=SC2016
# Associations follow shared keys and revocations, and a site's own policies are left alone.
# time-limit: 300
source "$CHECKOUT/tests/wire/lib.sh"
use_ipsec yes

theirs=(src 198.51.100.1 dst 198.51.100.2)
at n1 ip xfrm policy update "${theirs[@]}" dir out priority 366975 tmpl proto esp reqid 1
at n1 ip xfrm state add "${theirs[@]}" proto esp spi 0x100 reqid 1 aead 'rfc4106(gcm(aes))' "0x$(printf '%040d' 1)" 128
eventually prints 0 associations n1

# loses_associations CMD...: within 2 s of the end of CMD, which runs on head, n1 has none.
loses_associations() {
    exceeds 3 associations n1
    at n1 bash -ec 'ip netns exec head "$@"
        end=$((${EPOCHREALTIME/./} + 2000000))
        while began=${EPOCHREALTIME/./}; ip xfrm state list nokeys src 192.0.2.2 | grep -q aead; do ((began < end)); sleep 0.1; done' revoke "$@"
}

echo 'two jobs of one node each have an association only while they use a key'
for node in n1 n2; do at "$node" authkey run --job "on-$node" --allow-unused -- sleep 600 & done
key=$(at n1 authkey key create --job on-n1 --job on-n2)
for node in n1 n2; do eventually at "$node" sh -c "authkey jobs | grep -q 'on-$node.*running'"; done
start_peer one n1 in_job on-n1 tcp n1 env FI_AUTHKEY_DEFAULT_KEY="$key"
prints 0 associations n1
start_peer two n2 in_job on-n2 tcp n2 env FI_AUTHKEY_DEFAULT_KEY="$key"
record shared reaches two one
prints esp kinds shared

echo "n2's name is accepted only with the key that its TPM has certified"
identity=$(sed -n "s/.*established between ${N2}\[\([^]]*\).*/\1/p" "$SCRATCH/ipsec-n2.log" | tail -n 1)
mkdir -p "$SCRATCH"/swanctl/{x509,private}
cat >"$SCRATCH/swanctl/swanctl.conf" <<EOT
connections { test {
    remote_addrs = $N1
    local_port = 7462
    remote_port = 7462
    proposals = aes256gcm16-prfsha256-ecp256
    send_cert = always
    local { id = $identity }
} }
EOT
call_n1() { swanctl --initiate --ike test --timeout 30 >"$SCRATCH/call" || true; }
signal_service n2 ipsec-n2 STOP
swanctl --load-conns
call_n1
grep 'initiate completed successfully' "$SCRATCH/call"
swanctl --terminate --ike test >/dev/null
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj "/CN=$identity" -addext "subjectAltName=DNS:$identity" \
    -keyout "$SCRATCH/swanctl/private/key.pem" -out "$SCRATCH/swanctl/x509/certificate.pem"
swanctl --load-creds --clear | grep ^loaded
call_n1
grep 'received AUTHENTICATION_FAILED' "$SCRATCH/call"

loses_associations authkey authority revoke-keys 0

echo 'an adapter that would send RDMA in the clear refuses jobs'
kill_ipsec n2
at n2 sh -ec 'mkdir -p /run/adapters/mlx5_0/ports/1/gid_attrs/ndevs; echo eth0 >/run/adapters/mlx5_0/ports/1/gid_attrs/ndevs/0'
on node2 "$GUEST/service" start ipsec-n2 unshare --mount sh -c 'mount --bind /run/adapters /sys/class/infiniband && exec authkey ipsec'
eventually fails_with 'has no IPsec packet offload' at n2 authkey status
fails_with 'has no IPsec packet offload' at n2 authkey run --hosts n1 -- touch "$SCRATCH/ran"
expect_status 1 test -e "$SCRATCH/ran"
kill_ipsec n2
start_ipsec n2

echo 'a revoked node that goes on as if it were not'
start_peers revoked-node
signal_service n2 n2 STOP
trap 'signal_service n2 n2 CONT' EXIT
loses_associations authkey node revoke n2
for core in "${CORES[@]}"; do
    ask "${core}2" send "${PEER[${core}1]}" 500 late
    prints timeout ask "${core}1" recv 200
done
prints 0 associations n1
at n1 ip xfrm policy get "${theirs[@]}" dir out
at n1 ip xfrm state get "${theirs[@]}" proto esp spi 0x100 >/dev/null
