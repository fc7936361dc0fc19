# shellcheck shell=bash
# Each host has its own systemd and disk, and sees neither the checkout nor the others' files.

for host in head "${NODES[@]}"; do
    prints "$host" on "$host" hostname
    prints running on "$host" systemctl is-system-running
    expect_status 1 on "$host" test -e "$CHECKOUT/Makefile"
    expect_status 1 on "$host" test -w /proc/sys/kernel/panic
done
as alice n1 test -d /proc/1
expect_status 1 as alice n2 test -d /proc/1

mark=/etc/${CLUSTER##*/}
on n3 touch "$mark"
expect_status 1 on n1 test -e "$mark"
expect_status 1 test -e "$mark"

new_host n4 n3
on n4 test -e "$mark"
prints n4 as alice n1 ssh n4 hostname
remove_host n4

on n3 touch /run/mark
stop_host n3
start_host n3
on n3 rm "$mark"
expect_status 1 on n3 test -e /run/mark
prints n3 as alice head srun -w n3 hostname
