# shellcheck shell=bash
# With dnf in apt's place, scripts/setup asks for RHEL's packages. These stand-ins only note what it asks.

mkdir -p rhel
for program in bash dirname realpath sort; do ln -sf "$(command -v "$program")" rhel; done
stand_in() { printf '#!/bin/sh\n%s\n' "$2" | install /dev/stdin "rhel/$1"; }
stand_in dnf 'echo "dnf $*"'
stand_in cargo true
stand_in rustc 'echo rustc 1.88.0'
setup() { PATH=$PWD/rhel "$CHECKOUT/scripts/setup" "$@" 2>&1; }

stand_in rpm false
setup rpm | grep -E '^dnf install .* libfabric-devel tpm2-tss-devel .* rpm-build$'
fails_with 'needs Debian or Ubuntu' setup test
stand_in rpm true
prints '' setup rpm
