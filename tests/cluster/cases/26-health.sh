# shellcheck shell=bash
# time-limit: 180
# A node that can't serve jobs is drained with the reason, and resumed when it is mended.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

hosts=(head "${NODES[@]}")
dropin=/run/systemd/system/authkey-agent.service.d clock=/usr/lib/shifted-clock
# set_check SED_SCRIPT
set_check() {
    for host in "${hosts[@]}"; do on "$host" sed -i "$1" /etc/slurm/slurm.conf; done
    on head scontrol reconfigure
}
restore() {
    set_check 's/^HealthCheck/#&/'
    on n3 rm -rf "$dropin" "$clock"
    on n3 sh -c 'chmod 660 /dev/tpmrm0; systemctl daemon-reload; systemctl restart authkey-agent'
    on head sh -c "authkey boot remove old; authkey node admit n1 --reinstate --address ${ADDRESS[n1]}"
    on head sh -c 'systemctl start authkey-authority; scontrol update NodeName=n[1-3] State=UNDRAIN' || true
    await_online "${NODES[@]}"
}
trap restore EXIT
on head authkey doctor | grep 'no HealthCheckProgram'
# At an interval of 1, slurmctld would have no turn left to ping a node that was resumed.
set_check 's/^#HealthCheck/HealthCheck/; s/^HealthCheckInterval=.*/HealthCheckInterval=2/'
on head authkey doctor | grep 'hooks .*all five'

reason() { on head sinfo -h -p batch -N -n "$1" -o %E; }
# is_drained NODE TEXT, is_listed NODE TEXT
is_drained() { [[ $(reason "$1") == authkey:*$2* ]] && on head sinfo -h -t drain -o %n | grep -qx "$1"; }
is_listed() { node_list head | jq -e --arg text "$2" "any(.[]; .name == \"$1\" and (.problem // \"\" | contains(\$text)))" >/dev/null; }
all_resumed() { prints '' on head sinfo -h -t drain -o %N && on head authkey node list >/dev/null; }

eventually all_resumed
node_list head | jq -e 'map(select(.version and .last_contact and (.clock_skew_ms | fabs) < 2000)) | length == 3'
on head authkey status --json | jq -e '.authority.nodes | map(select(.version)) | length == 3'

echo 'a wrong address, no agent, and a wrong clock'
on head authkey node admit n1 --address 192.0.2.77
on n2 systemctl stop authkey-agent
on n3 install -D -m 644 -t "$clock" "$PROGRAMS/shifted-clock.so"
shift_clock() {
    /usr/bin/python3 -c "import struct, sys; sys.stdout.buffer.write(struct.pack('qq', $1, 0))" |
        on n3 sh -c "cat 1<>$clock/shifts"
}
shift_clock -90
on n3 install -D -m 644 /dev/stdin "$dropin/clock.conf" <<EOT
[Service]
Environment=LD_PRELOAD=$clock/shifted-clock.so SHIFTED_CLOCK=$clock/shifts
EOT
on n3 sh -c 'systemctl daemon-reload; systemctl restart authkey-agent'
for expected in 'n1 address 192.0.2.77' 'n2 agent' 'n3 clock is over 30 s behind'; do
    eventually is_drained "${expected%% *}" "${expected#* }"
    eventually is_listed "${expected%% *}" "${expected#* }"
done
fails_with 'node n3: the node' on head authkey status
expect_status 1 on head authkey node list

echo "someone else's drain is never lifted, nor overwritten"
on head scontrol update NodeName=n2 State=DRAIN Reason='bad fan'
on n2 /usr/lib/authkey/slurm/health
on n2 systemctl start authkey-agent
on head authkey node admit n1 --address "${ADDRESS[n1]}"
shift_clock 0
eventually prints n2 on head sinfo -h -t drain -o %N
await_online n2
on n2 /usr/lib/authkey/slurm/health
prints 'bad fan' reason n2
on head scontrol update NodeName=n2 State=RESUME
eventually all_resumed

echo 'a boot state that is not allowed, found with no job'
tpm_extend n1 6
on head authkey boot record old --node n1 --pcrs 6
eventually is_drained n2 'PCR 6'
eventually is_listed n3 'PCR 6'
prints none reason n1
on head authkey boot remove old
for node in n2 n3; do tpm_extend "$node" 6; done
eventually all_resumed

echo 'a revoked node, a full disk, and a TPM that has gone'
on head authkey node revoke n1
on n2 sh -ec 'systemctl stop authkey-agent; mount -t tmpfs -o size=64k,mode=700,uid=authkey,gid=authkey tmpfs /var/log/authkey
    head -c 1M /dev/zero >/var/log/authkey/filler 2>/dev/null || true; systemctl start authkey-agent'
on n3 sh -c 'chmod 600 /dev/tpmrm0; systemctl restart authkey-agent'
eventually is_drained n1 revoked
eventually is_drained n2 'cannot write the audit trail'
eventually is_drained n3 tpmrm0
on head authkey node admit n1 --reinstate
on n1 authkey enroll
on n2 sh -ec 'systemctl stop authkey-agent; umount /var/log/authkey; systemctl start authkey-agent'
on n3 chmod 660 /dev/tpmrm0
eventually all_resumed

echo 'a mistake in a level'
configure n3 '/^\[slurm\]/a level = require'
eventually is_drained n3 'key '"'level'"
configure n3 /^level/d
eventually all_resumed

echo "neither the authority's outage nor a node that is only observed is drained"
on head systemctl stop authkey-authority
eventually fails_with 'no authority answers' on n1 authkey status
on n1 /usr/lib/authkey/slurm/health
on head systemctl start authkey-authority
configure n2 '/^\[slurm\]/a level = "observe"'
on n2 sh -c 'systemctl stop authkey-agent; /usr/lib/authkey/slurm/health; systemctl start authkey-agent'
prints '' on head sinfo -h -t drain -o %N
await_online n2
configure n2 /^level/d

echo 'removing the package drains no node, and resumes one that we have drained'
on n2 systemctl stop authkey-agent
eventually is_drained n2 agent
on n2 dpkg --purge authkey
prints ran as alice head srun -w n2 sh -c 'printenv FI_PROVIDER || echo ran'
eventually prints idle on head sinfo -h -p batch -n n2 -o %t
on n2 sh -ec "dpkg -i $SETUP/authkey_*.deb >/dev/null; systemctl enable --now authkey-agent"
prints authkey as alice head srun -w n2 printenv FI_PROVIDER

echo 'doctor sees a hook that is not wired'
on head sed -i 's/^required/#&/' /etc/slurm/plugstack.conf
fails_with "Slurm's Epilog does not run authkey's" on head authkey doctor
on head sed -i 's/^#required/required/' /etc/slurm/plugstack.conf
