# shellcheck shell=bash source-path=SCRIPTDIR
# Starts and stops the whole cluster.

source "$CHECKOUT/tests/cluster/lib/hosts.sh"

switch_pid=

# Starts the first process of the namespaces that hold the bridge, the TPMs and the hosts. When it ends,
# the kernel ends all of them.
start_switch() {
    make_cgroup switch
    (
        enter_cgroup switch
        exec setpriv --pdeathsig KILL setsid unshare --net --mount --pid --fork --kill-child --mount-proc \
            bash -ec 'mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
                ip link add switch up type bridge
                sleep infinity & wait'
    ) </dev/null &>"$CLUSTER/logs/switch.log" &
    switch_pid=$!
    eventually pgrep -P "$switch_pid" >"$CLUSTER/switch.pid" &&
        eventually pgrep -x -P "$(<"$CLUSTER/switch.pid")" sleep >/dev/null && return 0
    die "could not make the namespaces: $(<"$CLUSTER/logs/switch.log")"
}

make_homes() {
    local user home
    for user in "${!USERS[@]}"; do
        home=$SHARED/home/$user
        mkdir -p "$home/.ssh"
        ssh-keygen -q -t ed25519 -N '' -C "$user" -f "$home/.ssh/id_ed25519"
        cp "$home"/.ssh/{id_ed25519.pub,authorized_keys}
        chown -R "${USERS[$user]}:${USERS[$user]}" "$home"
        chmod 700 "$home"
    done
}

nodes_are_idle() { [[ $(on head sinfo -h -p batch -o '%t %D') == "idle ${#NODES[@]}" ]]; }

start_cluster() {
    local host pid pids=()
    [[ $CGROUP2 ]] || die "this machine has no cgroup2 mount, which the hosts need."
    [[ $CGROUP1 ]] || say "this machine has no cgroup v1, so n1 uses v2 like the others"
    mkdir "$CLUSTER"/{logs,hosts} "$SHARED" "$PROGRAMS" "$SETUP"
    chmod 1777 "$SHARED" "$SETUP"
    record_cgroups
    start_switch
    make_homes
    make_first_disk
    make_manufacturer

    for host in head "${NODES[@]}"; do
        new_host "$host" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do
        wait "$pid" || die "a host did not boot (see above)."
    done
    eventually nodes_are_idle || die "Slurm's nodes did not come up."
}

queue_is_empty() { prints '' on head squeue -h -a; }

# end_jobs SECONDS
end_jobs() {
    local user
    queue_is_empty 2>/dev/null && return 0
    for user in root "${!USERS[@]}"; do on head scancel --user "$user"; done
    eventually --within "$1" queue_is_empty
}

# Ends what a case left running, other than services.
reset_cluster() {
    local host
    # A step takes seconds to end once its srun has been killed, so the jobs are cancelled first.
    end_jobs 2 2>/dev/null || true
    end_case
    for host in $(hosts_up); do
        kill_cgroup "$host/commands"
        tpm_delay "$host" 0
    done
    end_jobs 60 || die "Slurm's jobs did not end."
}

save_journals() {
    local host
    for host in $(hosts_up); do
        timeout 10 on "$host" journalctl --no-pager -o short-precise &>"$CLUSTER/logs/$host.journal"
    done
}

stop_cluster() {
    [[ -f $CLUSTER/cgroups ]] || return 0
    [[ -z $switch_pid ]] || disown "$switch_pid" 2>/dev/null
    remove_cgroup .
}
