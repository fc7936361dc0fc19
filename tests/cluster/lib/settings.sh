# shellcheck shell=bash
# Settings that last for one case.

# reconfigure HOST TEXT: adds TEXT to the page's configuration there, and restarts its services.
reconfigure() {
    local file=/etc/authkey/authkey.toml
    on "$1" cp -n "$file" "$file.page"
    { on "$1" cat "$file.page" && echo "$2"; } | on "$1" sh -c "cat >$file.new && mv $file.new $file"
    on "$1" systemctl try-restart authkey-{authority,agent,slurm}
    await_online "${NODES[@]}"
}
