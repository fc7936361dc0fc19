# shellcheck shell=bash
# The package starts nothing, works without the checkout, and leaves a host's state when purged.

new_host n6
on n6 dpkg -i "$SETUP"/authkey_*.deb
for unit in authkey-{agent,authority,enforcer,monitor,slurm}.service; do
    prints $'inactive\ndisabled' on n6 systemctl show -P ActiveState -P UnitFileState "$unit"
    prints '' on n6 sh -c "systemd-analyze verify --man=no $unit 2>&1"
done
prints '' on n6 sh -c 'systemd-analyze verify --man=no authkey-enforcer-expire.timer 2>&1'
prints 'authkey tss' on n6 id -Gn authkey
prints '' on n6 sh -c 'systemd-analyze verify --man=no authkey-ipsec.service 2>&1'
on n6 test -d /etc/authkey/manufacturers

as alice n6 sh -c 'FI_PROVIDER=authkey fi_info -l | grep ^authkey:'
as alice n6 authkey doctor
as alice n6 env --chdir / authkey run -- mpirun.openmpi -n 2 --oversubscribe "$PROGRAMS/openmpi4/alltoall"

on n6 install -D /dev/null /var/lib/authkey/state
on n6 dpkg --purge authkey
expect_status 1 on n6 test -e /usr/bin/authkey
on n6 test -e /var/lib/authkey/state
remove_host n6
