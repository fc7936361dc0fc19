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

# restart_slurm: restarts its daemons, which then have all of the hosts' settings.
restart_slurm() {
    local node
    on head systemctl restart slurmctld
    for node in "${NODES[@]}"; do on "$node" systemctl restart slurmd; done
    eventually prints "idle ${#NODES[@]}" on head sinfo -h -p batch -o '%t %D'
}

# save_slurm_settings, restore_slurm_settings: for a case that edits /etc/slurm on the hosts.
save_slurm_settings() {
    local host
    for host in head "${NODES[@]}"; do on "$host" cp -a /etc/slurm /etc/slurm.saved; done
}
restore_slurm_settings() {
    local host
    for host in head "${NODES[@]}"; do on "$host" sh -c 'cp -a /etc/slurm.saved/. /etc/slurm && rm -r /etc/slurm.saved'; done
    on head sh -c 'squeue -h -o %A | xargs -r scancel'
    eventually prints '' on head squeue -h
    restart_slurm
}
