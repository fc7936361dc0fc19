# For RHEL 9 and its kin. `make rpm` builds it from a checkout, which is in $checkout. It uses none of a
# distribution's macros, so that any rpmbuild gives the same paths.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w3.zstdio
%global __provides_exclude_from \\.so$
%global hooks /usr/lib/authkey/slurm
%global services authkey-slurm authkey-agent authkey-monitor authkey-authority authkey-enforcer authkey-ipsec

Name: authkey
Version: %{authkey_version}
Release: 1%{?dist}
Summary: libfabric provider that authorizes every connection
License: BSD-2-Clause OR GPL-2.0-only
Requires: libfabric >= 1.17, tpm2-tss, swtpm, swtpm-tools
Requires(post): coreutils, systemd, tpm2-tss
Requires(preun): coreutils, systemd
Suggests: nftables, iproute-tc, strongswan

%description
MPI has no authentication. With authkey, unmodified Open MPI and MPICH get
peers proved by TPM-bound handshakes and short-lived job grants, and an audit
trail. This package has the provider, the node agent, the site's authority,
the enforcer for DPUs and the hooks for Slurm.

%install
cd %{buildroot}
PREFIX=/usr DESTDIR=%{buildroot} "$checkout/packaging/install"
# RHEL's libfabric loads plugins from lib64. `authkey run` follows the link.
mkdir -p usr/lib64/libfabric usr/libexec etc/authkey/manufacturers etc/enroot/mounts.d
mv usr/lib/libfabric/libauthkey_fi.so usr/lib64/libfabric
ln -s ../../lib64/libfabric/libauthkey_fi.so usr/lib/libfabric
ln -s ../../../usr/share/authkey/enroot.fstab etc/enroot/mounts.d/50-authkey.fstab
mv .%{hooks} usr/libexec/authkey
gzip -9n usr/share/man/*/*
install -D -m 644 -t usr/share/licenses/authkey "$checkout/LICENSE"

# This enables and starts nothing: only the administrator knows a host's role.
%post
systemd-sysusers authkey.conf
# Slurm drains a node whose prolog or plugin is missing, even for a moment. So it is given links that
# rpm does not own, and which outlast the package.
install -d -m 755 %{hooks}
ln -f /usr/libexec/authkey/* %{hooks}
rm -f %{hooks}/removed
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl try-restart %{services} || :
fi

# The keys, state, audit trails and configuration stay, and so do the users that own them.
%preun
[ "$1" = 0 ] || exit 0
if [ -d /run/authkey-jobs ] || [ -e /etc/authkey/authkey.toml ]; then
    touch %{hooks}/removed
    echo "authkey: the hooks in %{hooks} now do nothing. Remove that folder once Slurm's configuration no longer names them."
else
    rm -rf /usr/lib/authkey
fi
if [ -d /run/systemd/system ]; then
    # The enforcer's rules stay: only `authkey enforcer remove` leaves a port unguarded.
    systemctl disable --now %{services} authkey-enforcer-expire.timer || :
    # With no service to make associations, its policies would cut the nodes off from each other.
    authkey ipsec remove 2>/dev/null || :
    [ ! -d /run/authkey-jobs ] || timeout 20 authkey slurm health --resume || :
fi

%files
%license /usr/share/licenses/authkey
%doc /usr/share/doc/authkey
%dir /etc/authkey
%dir /etc/authkey/manufacturers
%config(noreplace) /etc/enroot/mounts.d/50-authkey.fstab
/usr/bin/*
/usr/include/rdma/*
/usr/lib/libfabric
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/lib64/libfabric/*
/usr/libexec/authkey
/usr/share/authkey
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/man/*/*
/usr/share/zsh/site-functions/*
