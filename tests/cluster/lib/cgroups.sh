# shellcheck shell=bash
# The cluster's cgroups: one subtree below the runner's own cgroup, in each hierarchy that a host uses.
# $CLUSTER/cgroups lists the subtrees, that of v2 first. A NAME is a path within them.

CGROUP2=$(findmnt -fn -t cgroup2 -o TARGET) || true
CGROUP1=$(findmnt -fn -t cgroup -O name=systemd >/dev/null && findmnt -fn -t cgroup -O freezer -o TARGET) || true

record_cgroups() {
    local hierarchy
    {
        echo "$CGROUP2$(sed -n 's/^0:://p' /proc/self/cgroup)/${CLUSTER##*/}"
        for hierarchy in ${CGROUP1:+freezer name=systemd}; do
            findmnt -fn -t cgroup -O "$hierarchy" -o TARGET | tr -d '\n'
            echo "$(sed -n "s/^[0-9]*:$hierarchy://p" /proc/self/cgroup)/${CLUSTER##*/}"
        done
    } >"$CLUSTER/cgroups"
}

# cgroup_folders NAME: sets `folders`.
cgroup_folders() {
    mapfile -t folders <"$CLUSTER/cgroups"
    folders=("${folders[@]/%//$1}")
    folders=("${folders[@]%/.}")
}

make_cgroup() {
    local folders
    cgroup_folders "$1"
    mkdir -p "${folders[@]}"
}

enter_cgroup() {
    local folders folder
    cgroup_folders "$1"
    for folder in "${folders[@]}"; do echo 0 >"$folder/cgroup.procs"; done
}

kill_cgroup() {
    local folders
    cgroup_folders "$1"
    [[ -d ${folders[0]} ]] || return 0
    echo 1 >"${folders[0]}/cgroup.kill"
    # A process that v1 has frozen can't die.
    [[ ! -d ${folders[1]:-} ]] ||
        find "${folders[1]}" -name freezer.state -exec sh -c 'echo THAWED | tee "$@"' sh {} + &>/dev/null || true
}

cgroup_is_removed() {
    local folders folder
    kill_cgroup "$1"
    cgroup_folders "$1"
    for folder in "${folders[@]}"; do
        [[ ! -d $folder ]] || find "$folder" -depth -type d -delete || return 1
    done
}

remove_cgroup() { eventually cgroup_is_removed "$1"; }

# init_pid HOST: the host's first process, as this machine numbers it.
init_pid() {
    local folders pid
    cgroup_folders "$1/init.scope"
    [[ -d ${folders[0]} ]] || return 1
    # The first process's children start out in the same cgroup.
    for pid in $(<"${folders[0]}/cgroup.procs"); do
        grep -qs '^NSpid:.*[[:space:]]1$' "/proc/$pid/status" && echo "$pid" && return 0
    done
    return 1
}
