# shellcheck shell=bash
# Each guest has a TPM of its own, with an EK certificate from the test manufacturer.

readonly rsa_ek_certificate_index=0x01c00002

for node in node1 node2; do
    on "$node" tpm2_nvread -T device:/dev/tpmrm0 -C o "$rsa_ek_certificate_index" >"$SCRATCH/$node.der"
    openssl x509 -inform der -in "$SCRATCH/$node.der" -out "$SCRATCH/$node.pem"
    openssl verify -CAfile "$EK_ROOT_CERT" -untrusted "$EK_ISSUER_CERT" "$SCRATCH/$node.pem"
    openssl x509 -in "$SCRATCH/$node.pem" -noout -pubkey >"$SCRATCH/$node.ek"
done
expect_status 1 cmp -s "$SCRATCH"/node{1,2}.ek
