# shellcheck shell=bash
# The hosts' software TPMs. host/tpm.py serves them.

# Each run has a manufacturer of its own, so that the machine's swtpm CA is neither read nor written.
make_manufacturer() {
    local ca=$CLUSTER/manufacturer
    local request=(openssl req -x509 -days 3650 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes
        -addext 'keyUsage=critical,keyCertSign')
    mkdir "$ca"
    {
        "${request[@]}" -subj '/CN=Test TPM root' -keyout "$ca/root.key" -out "$EK_ROOT_CERT"
        "${request[@]}" -subj '/CN=Test TPM issuer' -keyout "$ca/issuer.key" -out "$EK_ISSUER_CERT" \
            -CA "$EK_ROOT_CERT" -CAkey "$ca/root.key"
    } 2>"$CLUSTER/logs/manufacturer.log"
    cat >"$ca/localca.conf" <<EOT
statedir = $ca
signingkey = $ca/issuer.key
issuercert = $EK_ISSUER_CERT
certserial = $ca/serial
EOT
    printf -- '--platform-%s\n' 'manufacturer authkey' 'model host' 'version 1' >"$ca/localca.options"
    cat >"$ca/setup.conf" <<EOT
create_certs_tool = $(command -v swtpm_localca)
create_certs_tool_config = $ca/localca.conf
create_certs_tool_options = $ca/localca.options
EOT
}

# start_tpm HOST: manufactures a TPM, and serves it at the link $CLUSTER/hosts/HOST/tpm/device.
start_tpm() {
    local state=$CLUSTER/hosts/$1/tpm log=$CLUSTER/logs/$1.tpm
    mkdir "$state"
    swtpm_setup --tpm2 --config "$CLUSTER/manufacturer/setup.conf" --tpmstate "$state" \
        --pcr-banks sha256 --create-ek-cert --lock-nvram &>"$log" ||
        { echo "swtpm_setup could not make $1's TPM: $(tail -n 5 "$log")" >&2; return 1; }
    spawn "tpm-$1" "$1.tpm" /usr/bin/python3 "$CHECKOUT/tests/cluster/host/tpm.py" "$state" serve
    eventually test -L "$state/device"
}

tpm_control() { /usr/bin/python3 -S "$CHECKOUT/tests/cluster/host/tpm.py" "$CLUSTER/hosts/$1/tpm" "${@:2}"; }

# tpm_extend HOST PCR
tpm_extend() { tpm_control "$1" extend "$2"; }

# tpm_reset HOST
tpm_reset() { tpm_control "$1" reset; }

# tpm_delay HOST MILLISECONDS
tpm_delay() { tpm_control "$1" delay "$2"; }
