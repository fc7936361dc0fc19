# shellcheck shell=bash
# The RPM has RHEL's paths, makes its users, starts nothing, and leaves Slurm's hooks switched off when removed.

package=$(echo "$SETUP"/authkey-*.rpm) hooks=/usr/lib/authkey/slurm
rpm -qlp "$package" | grep -x /usr/lib64/libfabric/libauthkey_fi.so
prints 'root root' sh -c "rpm -qp --qf '[%{FILEUSERNAME} %{FILEGROUPNAME}\n]' $package | sort -u"
for needed in 'libfabric >= 1.17' libtss2-esys.so tpm2-tss; do rpm -qRp "$package" | grep "^$needed"; done
prints '' sh -c "rpm -qp --provides $package | sed -n /libauthkey/p"

new_host n6
# This host's libraries are unknown to rpm.
rpm_on_host() { on n6 rpm --nodeps --dbpath /var/lib/rpm "$@"; }
rpm_on_host --install "$package"
rpm_on_host --verify authkey
for unit in authkey-{agent,authority,enforcer,monitor,slurm}.service; do
    prints $'inactive\ndisabled' on n6 systemctl show -P ActiveState -P UnitFileState "$unit"
done
prints 'authkey tss' on n6 id -Gn authkey
as alice n6 env --chdir / authkey run --no-shm -- mpirun.openmpi -n 2 --oversubscribe "$PROGRAMS/openmpi4/alltoall"

echo 'an upgrade restarts what runs'
on n6 systemctl start authkey-monitor
before=$(on n6 systemctl show -P MainPID authkey-monitor)
rpm_on_host --upgrade --replacepkgs "$package"
on n6 systemctl is-active authkey-monitor
[[ $(on n6 systemctl show -P MainPID authkey-monitor) != "$before" ]]

task_prolog() { on n6 env SLURM_JOB_ID=1 "$hooks/task-prolog"; }
task_prolog | grep -x 'export FI_PROVIDER=authkey'
rpm_on_host --erase authkey
expect_status 1 on n6 test -e /usr/bin/authkey
expect_status 3 on n6 systemctl is-active authkey-monitor
on n6 test -e "$hooks/spank.so"
prints '' task_prolog
remove_host n6
