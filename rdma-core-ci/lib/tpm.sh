# shellcheck shell=bash
# Manufactures the guests' software TPMs, under tpm/ in the current folder.

# Each run has a manufacturer of its own, so that the host's swtpm CA is neither read nor written.
configure_manufacturer() {
    mkdir -p tpm/ca
    cat >tpm/localca.conf <<EOT
statedir = tpm/ca
signingkey = tpm/ca/signkey.pem
issuercert = tpm/ca/issuercert.pem
certserial = tpm/ca/certserial
EOT
    printf -- '--platform-%s\n' 'manufacturer authkey' 'model guest' 'version 1' >tpm/localca.options
    cat >tpm/setup.conf <<EOT
create_certs_tool = $(command -v swtpm_localca)
create_certs_tool_config = tpm/localca.conf
create_certs_tool_options = tpm/localca.options
EOT
}

# manufacture_tpm NODE: leaves the state in tpm/NODE, and the EK certificate's chain in the scratch folder.
manufacture_tpm() {
    [[ -d tpm/ca ]] || configure_manufacturer
    mkdir "tpm/$1"
    swtpm_setup --tpm2 --config tpm/setup.conf --tpmstate "tpm/$1" --pcr-banks sha256 \
        --create-ek-cert --lock-nvram &>"$1.swtpm" ||
        die "swtpm_setup could not make $1's TPM: $(tail -n 5 "$1.swtpm")"
    cp tpm/ca/swtpm-localca-rootca-cert.pem "$EK_ROOT_CERT"
    cp tpm/ca/issuercert.pem "$EK_ISSUER_CERT"
}
