# shellcheck shell=bash
# Starts and stops the guests. Their files are in the current folder.

readonly kernel=$AUTHKEY_DEPS/kernel
readonly BOOT_TIMEOUT=180
# With an uncompressed kernel, -initrd lands on the ACPI tables that announce the TPM (QEMU 7.2).
# The kernel never reserves one loaded this way, so it must not free it either: retain_initrd.
readonly initramfs_address=0x10000000
# QEMU 7.2 leaves out the memory barriers of a machine that can have only one processor. virtio can then
# miss a notification, and a read of the scratch folder hang. So each guest has a socket to spare.
readonly cpus=${GUEST_CPUS:-1}
readonly modules=(
    virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay crc32_generic rdma_rxe rdma_ucm tpm_tis
    veth bridge sch_ingress cls_flower cls_u32 act_gact act_gate act_mirred crc32c_generic nf_tables
    nft_meta_bridge inet_diag tcp_diag xfrm_user esp4 gcm seqiv drbg ctr ghash-generic hmac sha512_generic
)
daemons=()

# daemon LOG CMD...: the kernel ends CMD if this shell is killed before it can.
daemon() {
    setpriv --pdeathsig KILL "${@:2}" </dev/null &>>"$1" &
    daemons+=($!)
}

# await SECONDS WHAT TEST...
await() {
    local deadline=$((SECONDS + $1)) pid
    until "${@:3}"; do
        for pid in "${daemons[@]}"; do
            kill -0 "$pid" 2>/dev/null ||
                die "QEMU or swtpm ended before $2:"$'\n'"$(grep -s -m 8 . node?.{qemu,console})"
        done
        ((SECONDS < deadline)) || die "waited $1 s for $2. See the consoles; is the host overloaded?"
        sleep 0.05
    done
}

make_initramfs() {
    local module name
    mkdir -p initramfs/{bin,modules}
    cp /bin/busybox initramfs/bin/
    cp "$CHECKOUT/rdma-core-ci/guest/init" initramfs/
    modprobe -C /dev/null -d "$kernel" -S "$(ls "$kernel/lib/modules")" -a --show-depends "${modules[@]}" |
        sed -n 's/^insmod \(.*\.ko\).*/\1/p' | awk '!seen[$0]++' |
        while read -r module; do
            cp "$module" initramfs/modules/
            echo "${module##*/}"
        done >initramfs/modules/order
    for name in CHECKOUT AUTHKEY_DEPS SCRATCH GUEST_REQUESTS EK_ROOT_CERT EK_ISSUER_CERT NODE1 NODE2; do
        echo "export $name=${!name@Q}"
    done >initramfs/settings
    (cd initramfs && find . | cpio --quiet -o -H newc -R 0:0) >initramfs.cpio
}

# start_guest NUMBER LISTENS: node1 listens on the cable's socket, and node2 connects to it.
start_guest() {
    local node=node$1 port spare spares=()
    for port in 2 3 4; do
        spare=tpm/$node-$port
        mkdir -p "$spare"
        daemon "$node.swtpm" swtpm socket --tpm2 --tpmstate "dir=$spare" --flags not-need-init,startup-clear \
            --server "type=unixio,path=$spare.sock"
        await 30 "$node's spare TPM socket appeared" test -S "$spare.sock"
        spares+=(-chardev "socket,id=spare$port,path=$spare.sock" -device "virtserialport,chardev=spare$port,nr=$port")
    done
    manufacture_tpm "$node"
    daemon "$node.swtpm" swtpm socket --tpm2 --tpmstate "dir=tpm/$node" \
        --ctrl "type=unixio,path=tpm/$node.sock"
    await 30 "$node's TPM socket appeared" test -S "tpm/$node.sock"
    # QEMU translates a program's code again for each address that it is loaded at. With norandmaps the
    # addresses repeat, and programs start in about half the time.
    daemon "$node.qemu" qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot \
        -machine pc -accel tcg -cpu Nehalem,+rdrand -smp "$cpus,maxcpus=$((cpus + 1))" -m "${GUEST_MEMORY:-2G}" \
        -kernel "$kernel/vmlinux" -serial "file:$node.console" \
        -device "loader,file=initramfs.cpio,addr=$initramfs_address,force-raw=on" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests init_on_alloc=0 \
            tsc=reliable no_timer_check initrdmem=$initramfs_address,$(stat -c %s initramfs.cpio) \
            tsc_early_khz=$tsc_khz retain_initrd nr_cpus=$cpus node=$node" \
        -fsdev local,id=root,path=/,readonly=on,security_model=none,multidevs=remap \
        -device virtio-9p-pci,fsdev=root,mount_tag=root \
        -fsdev local,id=scratch,path=scratch,security_model=none \
        -device virtio-9p-pci,fsdev=scratch,mount_tag=scratch \
        -netdev "stream,id=cable,server=$2,addr.type=unix,addr.path=cable.sock" \
        -device "virtio-net-pci,netdev=cable,romfile=,mac=52:54:00:00:00:0$1" \
        -chardev "pipe,id=control,path=control/$node" \
        -device virtio-serial-pci -device virtserialport,chardev=control,nr=1 "${spares[@]}" \
        -chardev "socket,id=swtpm,path=tpm/$node.sock" \
        -tpmdev emulator,id=tpm,chardev=swtpm -device tpm-tis,tpmdev=tpm
}

start_guests() {
    local node tsc_khz
    make_initramfs
    # The guests are told the time-stamp counter's rate. On a busy host their own measurement of it
    # can be wrong several times over, and then so are their clocks.
    cc -Wall -Wextra -Werror -o tsc "$CHECKOUT/rdma-core-ci/lib/tsc.c"
    tsc_khz=$(./tsc)
    # What one guest writes to its port, the other reads: that is how `on` works between them.
    mkfifo control/node{1,2}.in
    ln -s node2.in control/node1.out
    ln -s node1.in control/node2.out
    start_guest 1 on
    await 30 "node1's network socket appeared" test -S cable.sock
    start_guest 2 off
    for node in node1 node2; do
        await "$BOOT_TIMEOUT" "$node had booted" test -e "$GUEST_REQUESTS/$node.ready"
    done
}

reset_guests() {
    local node
    for node in node1 node2; do
        timeout --foreground -s KILL 30 on "$node" "$CHECKOUT/rdma-core-ci/guest/reset" ||
            die "$node no longer answers, or a process in it won't end. See $node.console."
    done
}

stop_guests() {
    ((${#daemons[@]})) || return 0
    { kill -KILL "${daemons[@]}"; wait "${daemons[@]}"; } 2>/dev/null
}
