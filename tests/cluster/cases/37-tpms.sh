# shellcheck shell=bash
# A TPM enrols although it has a password and its certificate is a file, unless its maker has revoked that.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

list=/etc/authkey/manufacturers/revoked.crl
new_host n4
trap 'remove_host n4; on head sh -c "rm -f $list; systemctl restart authkey-authority"; await_online "${NODES[@]}"' EXIT
install_node n4
tpm() { on n4 env TPM2TOOLS_TCTI=device:/dev/tpmrm0 "tpm2_$1" "${@:2}"; }
enrol() { on n4 authkey enroll --token-file "$PWD/tokens"; }
# revoke SERIAL: the authority gets a list that has only this number.
revoke() {
    printf 'R\t491231235959Z\t200101000000Z\t%s\tunknown\t/CN=unknown\n' "$1" >index
    printf '[ca]\ndefault_ca = ours\n[ours]\ndatabase = index\ndefault_md = sha256\n' >ca.conf
    openssl ca -config ca.conf -gencrl -crldays 1 -cert "$EK_ISSUER_CERT" -keyfile "$CLUSTER/manufacturer/issuer.key" |
        on head sh -c "cat >$list; systemctl restart authkey-authority"
    eventually on head authkey node tokens >/dev/null
}

tpm nvread -C o 0x1c00002 | openssl x509 -inform der >ek.crt
tpm getcap handles-nv-index >indexes
while read -r _ index; do tpm nvundefine -C p "$index" </dev/null; done <indexes
tpm changeauth -c owner 'our own'

echo 'a plain run says why it does without that TPM'
on n4 authkey run --allow-unused -- true 2>&1 | tee output
grep 'uses a software TPM .* because the TPM has an owner password' output
prints '' sed -n /esys/p output
fails_with '--tpm software' on n4 authkey run --tpm /dev/tpmrm0 -- true

echo 'a node'
on head authkey node token n4 >tokens
fails_with '/var/lib/authkey/owner.password' enrol
on n4 install -m 600 /dev/stdin /var/lib/authkey/owner.password <<<'our own'
on n4 chown -R authkey: /var/lib/authkey
fails_with 'has no EK certificate' enrol
on n4 install -m 644 "$PWD/ek.crt" /etc/authkey/
revoke "$(openssl x509 -in ek.crt -noout -serial | cut -d = -f 2)"
fails_with 'the manufacturer has revoked' enrol
revoke 7777
enrol
on n4 systemctl enable --now authkey-agent
await_online n4

echo "a spreadsheet's list, and our own, name the same node"
ek=$(node_list head | jq -r '.[] | select(.name == "n4").ek')
changes() { on head authkey node admit --file - --json | jq .changed; }
{ on head authkey node list || true; } | grep '^NAME\|^n4 *online' >own
prints false changes <own
printf 'Rack 4;;\r\nIP;Host name;EK\r\n%s/24;n4.hpc.example;%s\r\n' 192.0.2.44 "$ek" | iconv -t UTF-16 >sheet
prints true changes <sheet
prints 192.0.2.44 sh -c "on head authkey node list --json | jq -r '.[] | select(.name == \"n4\").addresses[]'"
on head sh -c 'authkey node revoke n4 && authkey node forget n4'
