# shellcheck shell=bash
# What `make install` takes from a git clone works from any folder, once the clone is gone.

clone=$SHARED/clone prefix="$SHARED/a prefix"
git clone --quiet "$CHECKOUT" "$clone"
# The build is the one under test: compiling again would take minutes.
install -D -t "$clone/target/release" "$CHECKOUT"/target/release/{authkey,authkey-ssh,libauthkey_fi.so,libauthkey_spank.so}
make -s -C "$clone" --assume-old=build install PREFIX="$prefix"
rm -rf "$clone"

new_host n6
expect_status 1 on n6 test -e /usr/bin/authkey
expect_status 1 on n6 test -e "$CHECKOUT/Cargo.toml"
installed() { as alice n6 env --chdir / AUTHKEY_HOME=/tmp/state "$prefix/bin/authkey" "$@"; }

installed doctor --json |
    jq -e --arg plugin "$prefix/lib/libfabric/libauthkey_fi.so" \
        '.ok and any(.findings[]; .check == "plugin" and (.detail | endswith($plugin)))'
installed run --no-shm --job sim -- mpirun.openmpi -n 2 --oversubscribe "$PROGRAMS/openmpi4/alltoall"
installed audit --json --outcome allow |
    jq -se 'map(select(.job == "sim" and .method == "tpm") | .role) | unique == ["caller", "listener"]'

for page in authkey authkey-doctor fi_authkey; do
    as alice n6 man --manpath "$prefix/share/man" --where "$page"
done
remove_host n6
rm -rf "$prefix"
