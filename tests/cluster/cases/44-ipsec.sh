# shellcheck shell=bash disable=SC2016
# The packaged IPsec service guards a node from its boot on, and Slurm and the authority stay reachable.
# tests/wire has the associations, since this machine's kernel may have no ESP.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

config=/etc/authkey/authkey.toml
restart_services() { for node in n1 n2; do on "$node" systemctl restart authkey-ipsec authkey-agent; done; }
restore() {
    for host in head n1 n2; do on "$host" mv "$config.before" "$config"; done
    restart_services
    await_online n1 n2
}
trap restore EXIT
connects() { on "$1" timeout "${4:-5}" bash -c "exec 3<>/dev/tcp/$2/$3"; }
is_dropped() {
    local status=0
    connects "$@" 0.5 || status=$?
    ((status == 124))
}

prints inactive on n1 systemctl show -P ActiveState authkey-ipsec
connects n1 n2 22
for host in head n1 n2; do
    on "$host" cp "$config" "$config.before"
    printf 'start_timeout = "1s"\n[ipsec]\nnetworks = ["192.0.2.0/24"]\nexcept = ["%s"]\n' "${ADDRESS[head]}" |
        on "$host" sh -c "cat >>$config"
done

echo 'doctor warns of a file server that would be cut off'
on n1 mount -t tmpfs 192.0.2.77:/home /mnt
warning=$(as alice n1 authkey doctor || true)
on n1 umount /mnt
grep '^warning .*"/mnt" is mounted from 192.0.2.77' <<<"$warning"

echo 'without strongSwan, nodes are guarded and get no job'
restart_services
eventually fails_with 'install charon-systemd' on n1 authkey status
fails_with 'install charon-systemd' as alice n1 authkey doctor
waiting=$(as alice head sbatch --parsable -p plain -w n1 -o /dev/null --wrap true)
eventually on n1 sh -c "journalctl -u slurmd | grep 'job $waiting waits.*install charon-systemd'"
on head scancel "$waiting"
is_dropped n1 n2 22
is_dropped n3 n2 22
connects n1 n2 6818
connects n2 n2 22
connects head n2 22

echo 'a caller gains nothing by taking a clear port as its own'
from_clear_port() { on "$1" python3 -c 'import socket; socket.create_connection(("n2", 22), 0.5, ("", 7461))' 2>/dev/null; }
on n2 sh -c 'systemctl kill -s STOP authkey-ipsec; nft flush ruleset'
from_clear_port n3
on n2 systemctl kill -s CONT authkey-ipsec
eventually on n2 nft list table ip authkey_ipsec >/dev/null
expect_status 1 from_clear_port n1

for node in n1 n2; do on "$node" cp -r "$AUTHKEY_DEPS"/strongswan/usr/{lib/ipsec,sbin/charon-systemd} /tmp; done
for node in n1 n2; do on "$node" sh -c 'mv /tmp/ipsec /usr/lib; mv /tmp/charon-systemd /usr/sbin'; done
for node in n1 n2; do eventually on "$node" authkey status >/dev/null; done
prints authkey-ipsec on n1 ps -C charon-systemd -o user:20=
expect_status 2 as authkey n1 ls /run/authkey-ipsec/charon
as alice n1 authkey doctor | grep -E "^ok +ipsec +0 associations are up, from ${ADDRESS[n1]}"
prints ran as alice head srun -p plain -w n1 echo ran

echo 'a job of any level waits for a node that makes no association'
waiting=$(as alice head sbatch --parsable -p plain -w n1,n2,n3 -o /dev/null --wrap true)
eventually fails_with 'IPsec is not up with' on n1 authkey status
eventually on n1 sh -c "journalctl -u authkey-ipsec | grep 'IKE_SA.*established.*${ADDRESS[n2]}'"
on head scancel "$waiting"

echo 'a flush of the policies opens nothing, and what is lost comes back'
# n3 has no IPsec, and n2 counts a datagram that gets as far as its sockets.
datagrams() { on n2 nstat -asz UdpNoPorts | awk 'END { print $2 }'; }
is_delivered() {
    local before
    before=$(datagrams)
    on n3 bash -c 'echo >/dev/udp/n2/9; sleep 0.2'
    (($(datagrams) > before))
}
is_guarded() {
    on n2 ip xfrm policy list | grep 'priority 7463' >/dev/null && on n2 nft list ruleset | grep 'ipsec missing' >/dev/null
}
on n2 sh -c 'systemctl kill -s STOP authkey-ipsec; ip xfrm policy flush'
expect_status 1 is_delivered
on n2 nft flush table ip authkey_ipsec
is_delivered
on n2 systemctl kill -s CONT authkey-ipsec
eventually is_guarded
on n2 sh -c 'nft list ruleset >/tmp/saved.nft'

echo 'a boot with a faulty file is guarded too'
on n2 systemctl show -P Before authkey-ipsec | grep -w network-pre.target
for typo in 's/^networks/netwroks/' 's/^netwroks/networks/; s/^.ipsec./[ipsek]/'; do
    configure n2 "$typo"
    on n2 sh -c 'systemctl stop authkey-ipsec; ip xfrm policy flush; nft flush ruleset'
    connects n3 n2 22
    on n2 systemctl start authkey-ipsec || true
    is_guarded
    is_dropped n3 n2 22
done

echo 'without the setting, nodes talk in the clear again'
on n2 sh -c "cp $config.before $config; systemctl start authkey-ipsec"
prints '' on n2 ip xfrm policy list nosock
connects n3 n2 22
on n2 nft -f /tmp/saved.nft
is_dropped n3 n2 22
on n2 systemctl start authkey-ipsec
connects n3 n2 22
