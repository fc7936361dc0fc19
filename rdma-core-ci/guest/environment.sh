# shellcheck shell=bash
# The environment of every command in a guest.

export PATH=$CHECKOUT/rdma-core-ci/bin:/usr/sbin:/usr/bin:/sbin:/bin
# With the host's /root as their home, both guests would start with the same state in it.
export HOME=/run/home
export GUEST_CONTROL=/run/control

# Under emulation, a few instances of tests/c/peer that poll at their usual rate keep a guest busy.
export PEER_POLL_INTERVAL_MS=10

# By default rxm sizes its completion queue beyond rxe's limit.
export FI_UNIVERSE_SIZE=16

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_plm_rsh_agent=guest-rsh PRTE_MCA_plm_ssh_agent=guest-rsh
export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=$CHECKOUT/rdma-core-ci/bin/guest-rsh
# A remote daemon that detached would outlive its GUEST_RSH_PREFIX.
export OMPI_MCA_orte_leave_session_attached=1 PRTE_MCA_prte_leave_session_attached=1

# hwloc's plugins, for devices that the guests lack, are slow to load under emulation.
export HWLOC_PLUGINS_PATH=/nonexistent
