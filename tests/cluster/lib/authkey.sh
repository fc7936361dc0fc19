# shellcheck shell=bash
# For cases that need authkey set up. The first to include this runs docs/cluster.md.

if [[ ! -e $SETUP/authority.pem ]]; then
    install -D -t "$SETUP/manufacturers" "$EK_ROOT_CERT" "$EK_ISSUER_CERT"
    install "$PROGRAMS/openmpi4/alltoall" "$SETUP"
    run_page
fi

# says TEXT CMD...: CMD fails, and says TEXT.
says() {
    local output
    ! output=$("${@:2}" 2>&1) && [[ $output == *"$1"* ]] && return 0
    printf '%s\n' "expected a failure with '$1' from: ${*:2}" "$output" >&2
    return 1
}

# records HOST FILTER: the records there for which jq's FILTER holds, one a line.
records() { on "$1" authkey audit --json | jq -c "select($2)"; }

# audited HOST FILTER
audited() { [[ $(records "$@") ]] || { echo "$1 has no record where $2" >&2; return 1; }; }

# carried JOB NODE NODE: both nodes allowed a connection of that job with the other.
carried() {
    audited "$2" ".event == \"allow\" and .method == \"tpm\" and .job == \"$1\" and .peer_node == \"$3\""
    audited "$3" ".event == \"allow\" and .method == \"tpm\" and .job == \"$1\" and .peer_node == \"$2\""
}

# install_node HOST: the package and n1's settings, for a host that the page didn't set up.
install_node() {
    on "$1" dpkg -i "$SETUP"/authkey_*.deb >/dev/null
    on n1 tar -C /etc/authkey -c authkey.toml authority.pem | on "$1" tar -C /etc/authkey -x
}

# configure HOST SED_SCRIPT: edits that host's configuration. Its services have yet to read it.
configure() { on "$1" sed -i -e "$2" /etc/authkey/authkey.toml; }

# online HOST...: their agents hear the authority.
online() {
    local host
    for host; do
        eventually prints true on "$host" sh -c 'authkey status --json | jq .agent.online'
    done
}

source "$CHECKOUT/tests/cluster/lib/jobs.sh"
