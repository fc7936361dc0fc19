# shellcheck shell=bash
# A rank in its own mount and user namespaces needs only the plugin and the agent's socket.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

plugin=$(on n1 sh -c 'realpath /usr/lib/libfabric/libauthkey_fi.so')
# The image is the host's programs without authkey, and what MPI and its launcher share with a rank.
image=(bwrap --unshare-user --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64
    --tmpfs "${plugin%/*}" --tmpfs /usr/lib/authkey --ro-bind /dev/null /usr/bin/authkey
    --ro-bind /etc/alternatives /etc/alternatives --ro-bind /etc/passwd /etc/passwd
    --dev /dev --bind /dev/shm /dev/shm --bind /proc /proc --bind /sys /sys --bind /tmp /tmp
    --bind /var/lib/slurm/slurmd /var/lib/slurm/slurmd --ro-bind "$PROGRAMS" "$PROGRAMS" --chdir /)
with_plugin=(--ro-bind "$plugin" /plugin/libauthkey_fi.so --setenv FI_PROVIDER_PATH /plugin)
with_socket=(--ro-bind /run/authkey /run/authkey)
container=("${image[@]}" "${with_plugin[@]}" "${with_socket[@]}")

job=$(start_job alice -w n1,n2)
exchange alice "$job" "${container[@]}"
was_protected "$job" n1 n2

fails_with 'no agent answers' step alice "$job" n1 "${image[@]}" "${with_plugin[@]}" "$PROGRAMS/peer"
fails_with 'fi_getinfo' step alice "$job" n1 "${image[@]}" "${with_socket[@]}" "$PROGRAMS/peer"

echo "root of its own namespaces is still its user, and outlives the agent's restart"
as_fake_root=(--uid 0 --gid 0 --unshare-pid --unshare-cgroup)
start_peer inside n2 step alice "$job" n2 "${container[@]}" "${as_fake_root[@]}"
start_peer outside n1 step alice "$job" n1
on n2 systemctl restart authkey-agent
reaches inside outside
prints "peer method=tpm job=$job uid=${USERS[alice]} node=n2" ask outside who "${PEER[inside]}"
fails_with 'user is not the one' as bob n2 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$job" \
    "${container[@]}" --uid "${USERS[alice]}" "$PROGRAMS/peer"
