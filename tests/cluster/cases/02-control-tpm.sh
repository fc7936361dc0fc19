# shellcheck shell=bash
# Each host has a TPM of its own, which cases can extend, reset and slow down.

readonly rsa_ek_certificate_index=0x01c00002
tpm() { on "$1" "tpm2_$2" -T device:/dev/tpmrm0 "${@:3}"; }

for host in head "${NODES[@]}"; do
    prints 'root:tss 660 character special file' on "$host" stat -c '%U:%G %a %F' /dev/tpmrm0
    tpm "$host" nvread -C o "$rsa_ek_certificate_index" | openssl x509 -inform der -out "$host.ek.pem"
    openssl verify -CAfile "$EK_ROOT_CERT" -untrusted "$EK_ISSUER_CERT" "$host.ek.pem"
    tpm "$host" readpublic -Q -c 0x81010001 -f pem -o "$host.ek"
    prints "$(<"$host.ek")" openssl x509 -in "$host.ek.pem" -noout -pubkey
done
(($(sha256sum ./*.ek | cut -d' ' -f1 | sort -u | wc -l) == 4)) || fail "two hosts have the same EK"

at_boot=$(tpm n3 pcrread sha256:7)
tpm_extend n3 7
expect_status 1 prints "$at_boot" tpm n3 pcrread sha256:7
tpm_reset n3
prints "$at_boot" tpm n3 pcrread sha256:7

# Each leaves an object loaded, and the TPM has room for three.
for _ in 1 2 3 4 5; do tpm n3 createprimary -Q -G ecc; done

# A client dies in the middle of a command, which takes longer than it may.
tpm_delay n3 60000
expect_status 137 on n3 timeout --foreground -s KILL 0.5 tpm2_pcrread -T device:/dev/tpmrm0 sha256:7
tpm_delay n3 200
prints "$at_boot" tpm n3 pcrread sha256:7
