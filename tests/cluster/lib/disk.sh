# shellcheck shell=bash
# A host's disk is the upper layer of an overlay on the machine's root.

# hide DISK FOLDER...: makes the machine's FOLDERs look empty.
hide() {
    local folder
    for folder in "${@:2}"; do
        mkdir -p "$1$folder"
        setfattr -n trusted.overlay.opaque -v y "$1$folder"
    done
}

# enable_units DISK TARGET UNIT...
enable_units() {
    local wants=$1/etc/systemd/system/$2.target.wants unit
    mkdir -p "$wants"
    for unit in "${@:3}"; do ln -s "/lib/systemd/system/$unit" "$wants"; done
}

add_users() {
    local disk=$1 user
    for user in passwd group shadow gshadow; do
        grep -Ev '^(alice|bob|munge|slurm|authkey.*):' "/etc/$user" >"$disk/etc/$user"
    done
    # None of the machine's passwords is copied.
    sed -i 's/^\([^:]*\):[^:]*/\1:*/' "$disk"/etc/{,g}shadow
    chmod 600 "$disk"/etc/{,g}shadow
    {
        printf 'u %s\n' 'munge -' 'slurm 64030' 'sshd -'
        for user in "${!USERS[@]}"; do echo "u $user ${USERS[$user]} - $SHARED/home/$user /bin/bash"; done
    } | SYSTEMD_LOG_LEVEL=warning systemd-sysusers --root "$disk" -
    sed -i 's/:!\*:/:*:/' "$disk/etc/shadow"
}

# own DISK USER FOLDER...
own() {
    local folder owner
    owner=$(grep "^$2:" "$1/etc/passwd" | cut -d: -f3,4)
    for folder in "${@:3}"; do chown -R "$owner" "$1$folder"; done
}

# Makes the disk that every host starts with. This does the work of the daemons' maintainer scripts.
make_first_disk() {
    local disk=$CLUSTER/first-disk files=$CHECKOUT/tests/cluster/host host program
    cp -a "$AUTHKEY_DEPS/daemons" "$disk"
    # The hosts get none of the machine's enabled or generated units, and none of its authkey or Slurm.
    hide "$disk" /etc/systemd/system /usr/lib/systemd/system/*.wants /usr/lib/systemd/system-generators \
        /etc/{authkey,munge,slurm,ssh} /var/lib/{authkey,authkey-authority,munge,slurm} /var/{log,tmp} \
        /root /home "$CHECKOUT"
    chmod 1777 "$disk/var/tmp"
    chmod 700 "$disk"/var/lib/authkey{,-authority}
    [[ ! -d $disk/tmp ]] || chmod 1777 "$disk/tmp"
    # dpkg may restart services, and spends no time on indexing man pages.
    mknod "$disk/usr/sbin/policy-rc.d" c 0 0
    hide "$disk" /var/lib/man-db
    ln -s /lib/systemd/system/multi-user.target "$disk/etc/systemd/system/default.target"
    enable_units "$disk" sysinit systemd-journald.service
    enable_units "$disk" sockets dbus.socket systemd-journald{,-dev-log}.socket
    enable_units "$disk" multi-user dbus.service munge.service
    ln -s /dev/null "$disk/etc/systemd/system/systemd-journald-audit.socket"
    printf '[Journal]\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n' >"$disk/etc/systemd/journald.conf"
    : >"$disk/etc/machine-id"
    : >"$disk/etc/resolv.conf"
    {
        echo 127.0.0.1 localhost
        for host in "${!ADDRESS[@]}"; do echo "${ADDRESS[$host]} $host"; done
    } >"$disk/etc/hosts"
    add_users "$disk"

    mkdir -p "$disk"/var/{log/munge,lib/slurm/{slurmctld,slurmd}}
    (umask 077 && head -c 128 /dev/urandom >"$disk/etc/munge/munge.key")
    own "$disk" munge /etc/munge /var/{lib,log}/munge
    own "$disk" slurm /var/lib/slurm
    install -m 644 "$files"/{slurm,cgroup}.conf "$disk/etc/slurm"
    for program in slurmctld slurmd slurmstepd; do ln -s "$program-wlm" "$disk/usr/sbin/$program"; done
    cc -Wall -Wextra -Werror -shared -fPIC -o "$disk/usr/lib/only-v2.so" "$files/only-v2.c"
    echo LD_PRELOAD=/usr/lib/only-v2.so >"$disk/etc/default/slurmd"

    install -m 644 "$files/sshd_config" "$disk/etc/ssh"
    ssh-keygen -q -t ed25519 -N '' -C cluster -f "$disk/etc/ssh/ssh_host_ed25519_key"
    echo "* $(<"$disk/etc/ssh/ssh_host_ed25519_key.pub")" >"$disk/etc/ssh/ssh_known_hosts"
    printf 'BatchMode yes\nKexAlgorithms curve25519-sha256\n' >"$disk/etc/ssh/ssh_config"
}

make_disk() {
    local disk=$CLUSTER/hosts/$1/disk
    cp -a "$CLUSTER/first-disk" "$disk"
    systemd-id128 new >"$disk/etc/machine-id"
    case $1 in
    head) enable_units "$disk" multi-user slurmctld.service ;;
    n[123]) enable_units "$disk" multi-user slurmd.service ssh.service ;;
    *) enable_units "$disk" multi-user ssh.service ;;
    esac
}

# copy_disk FROM TO. Slurm doesn't know the copy, so its slurmd exits.
copy_disk() {
    local folders status=0
    cgroup_folders "$1"
    # A running host is frozen during the copy.
    [[ ! -d ${folders[0]} ]] || echo 1 >"${folders[0]}/cgroup.freeze"
    cp -a "$CLUSTER/hosts/$1/disk" "$CLUSTER/hosts/$2/disk" || status=$?
    [[ ! -d ${folders[0]} ]] || echo 0 >"${folders[0]}/cgroup.freeze"
    return "$status"
}
