# shellcheck shell=bash
# For cases that need authkey set up. The first to include this runs docs/cluster.md.

if [[ ! -e $SETUP/authority.pem ]]; then
    install -D -t "$SETUP/manufacturers" "$EK_ROOT_CERT" "$EK_ISSUER_CERT"
    install "$PROGRAMS/openmpi4/alltoall" "$SETUP"
    run_page
    # Other cases break nodes on purpose, and only the case `health` wants them drained.
    for host in head "${NODES[@]}"; do on "$host" sed -i 's/^HealthCheck/#&/' /etc/slurm/slurm.conf; done
    on head scontrol reconfigure
fi

at() { on "$@"; }
source "$CHECKOUT/tests/cluster/lib/audit.sh"

# install_node HOST: installs the package and n1's settings on a host that the page didn't set up.
install_node() {
    on "$1" dpkg -i "$SETUP"/authkey_*.deb >/dev/null
    on n1 tar -C /etc/authkey -c authkey.toml authority.pem | on "$1" tar -C /etc/authkey -x
}

# configure HOST SED_SCRIPT: edits that host's configuration. Its services have yet to read it.
configure() { on "$1" sed -i -e "$2" /etc/authkey/authkey.toml; }

# await_online HOST...: waits until their agents are connected to the authority.
await_online() {
    local host
    for host; do
        eventually prints true on "$host" sh -c 'authkey status --json | jq .agent.online'
    done
}

# is_in_grace HOST: its status says that jobs have not been renewed.
is_in_grace() { fails_with 'jobs have not been renewed' on "$1" authkey status; }

# node_list HOST: the list as JSON, whether or not a node has a problem.
node_list() { on "$1" authkey node list --json || (($? == 1)); }

# node_state NAME
node_state() { node_list head | jq -r "[.[] | select(.name == \"$1\") | .state] | join(\" \")"; }

source "$CHECKOUT/tests/cluster/lib/jobs.sh"
