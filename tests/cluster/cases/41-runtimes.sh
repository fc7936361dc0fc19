# shellcheck shell=bash disable=SC2016
# A task in an image that has nothing of authkey's is protected, under a plugin like pyxis and under Apptainer.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

restore() {
    for node in n1 n2; do on "$node" sh -c 'umount /tmp/image; rm -r /tmp/image*'; done
    restore_slurm_settings
}
save_slurm_settings
trap restore EXIT
cd "$SHARED/home/alice" || exit

# The image is the host's root without the package. It has empty files and folders where mounts go.
plugin=/usr/lib/libfabric/libauthkey_fi.so
for node in n1 n2; do
    on "$node" bash -es "$plugin" "$SHARED" <<'EOT'
mkdir /tmp/image{,.upper,.upper/tmp,.work}
setfattr -n trusted.overlay.opaque -v y /tmp/image.upper/tmp
mount -t overlay -o lowerdir=/,upperdir=/tmp/image.upper,workdir=/tmp/image.work image /tmp/image
cd /tmp/image
rm -r etc/authkey usr/bin/authkey* usr/lib/authkey usr/lib/{.,*-gnu}/libfabric/libauthkey_fi.so
mkdir -p run/authkey ".$2" .singularity.d/env
touch ".$1" .singularity.d/env/99-base.sh
echo 'export OMPI_MCA_pml=ucx FI_PROVIDER=tcp' >.singularity.d/env/90-environment.sh
EOT
done

IFS=. read -r year month _ < <(on head sinfo --version | grep -o '[0-9.]*$')
cc -Wall -Wextra -Werror -shared -fPIC -DSLURM_YEAR="$year" -DSLURM_MONTH="$((10#$month))" \
    -o "$SHARED/container.so" "$CHECKOUT/tests/cluster/host/container.c"
mounts=$(on n1 awk '!/^#/ { printf "%s ", $1 }' /etc/enroot/mounts.d/50-authkey.fstab)
for node in n1 n2; do
    on "$node" sed -i "1i required $SHARED/container.so /dev /proc /sys /tmp /var/lib/slurm/slurmd $SHARED $mounts" \
        /etc/slurm/plugstack.conf
done
in_image=--export=ALL,IMAGE=/tmp/image

echo 'a plugin moves the task into the image'
job=$(start_job alice -w n1,n2)
step alice "$job" n1 "$in_image" test ! -e /usr/bin/authkey
exchange alice "$job" "$in_image"
was_protected "$job" n1 n2
fails_with 'set it to observe, protect or require' step alice "$job" n2 "$in_image,AUTHKEY_LEVEL=yes" true
prints tcp as alice head srun -p plain -w n2 "$in_image" printenv FI_PROVIDER

echo 'Apptainer'
conf=/etc/apptainer/apptainer.conf
apptainer=(env "PATH=$AUTHKEY_DEPS/apptainer/bin:/usr/bin:/bin" "APPTAINER_CONFIG_FILE=$conf"
    apptainer --silent exec --bind "/var/lib/slurm/slurmd,$SHARED" /tmp/image)
# The kernel stacks no further overlay on the image, and the hosts have no FUSE.
for node in "${NODES[@]}"; do
    sed 's/^enable overlay.*/enable overlay = no/' "$AUTHKEY_DEPS/apptainer$conf" | on "$node" install -D -m 644 /dev/stdin "$conf"
done
job=$(start_job alice -w n1,n2)
fails_with fi_getinfo step alice "$job" n1 "${apptainer[@]}" "$PROGRAMS/peer"
run_page "$CHECKOUT/docs/containers.md"
exchange alice "$job" "${apptainer[@]}"
was_protected "$job" n1 n2
prints tcp as alice head srun -p plain -w n2 "${apptainer[@]}" printenv FI_PROVIDER

echo "without authkey's plugin, the hooks serve as Slurm's own, but not in the image"
for host in head "${NODES[@]}"; do
    on "$host" sed -i /spank.so/d /etc/slurm/plugstack.conf
    printf '%s=/usr/lib/authkey/slurm/%s\n' Prolog prolog TaskProlog task-prolog Epilog epilog |
        on "$host" sh -c 'cat >>/etc/slurm/slurm.conf'
done
on head scancel --user alice
restart_slurm
job=$(start_job alice -w n1,n2)
exchange alice "$job"
was_protected "$job" n1 n2
fails_with 'TaskProlog failed' step alice "$job" n1 "$in_image" true
