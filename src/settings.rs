//! The `FI_AUTHKEY_*` settings.

use std::ffi::{CStr, OsString};

use libfabric::library;

/// The provider's name.
pub const PROVIDER_NAME: &CStr = c"authkey";

pub struct Setting {
    name: &'static CStr,
    help: &'static CStr,
}

pub const CORE: Setting = Setting {
    name: c"core",
    help:
        c"Provider that carries the data: verbs, tcp, or another with FI_EP_MSG and IP addresses \
            (default: verbs if it has a device, else tcp)",
};
pub const METHODS: Setting = Setting {
    name: c"methods",
    help: c"Ways in which a peer may prove itself: one or more of tpm, key and none, separated by \
            commas (default: tpm, or key when FI_AUTHKEY_KEY_FILE is set)",
};
pub const KEY_FILE: Setting = Setting {
    name: c"key_file",
    help: c"File with the secret of the key method; `authkey keygen FILE` makes one",
};
pub const DEFAULT_KEY: Setting = Setting {
    name: c"default_key",
    help:
        c"Shared key for endpoints and regions that set no auth_key; `authkey run --key` sets it \
            (default: the job's own key)",
};
pub const AGENT: Setting = Setting {
    name: c"agent",
    help: c"Socket of the agent, for the tpm method; `authkey run` sets it \
            (default: /run/authkey/agent.sock)",
};
pub const HOST_AGENT: Setting = Setting {
    name: c"host_agent",
    help: c"Takes the place of FI_AUTHKEY_AGENT; `authkey run` sets it on a job's other hosts, to \
            which launchers copy the first host's variables",
};
pub const AUDIT: Setting = Setting {
    name: c"audit",
    help: c"Audit file when there is no agent (default: audit/NODE.jsonl in AUTHKEY_HOME, or else \
            in the XDG state folder's authkey)",
};
pub const JOB: Setting = Setting {
    name: c"job",
    help: c"The job's name; `authkey run` and the Slurm hooks set it, and it authorizes nothing",
};
pub const NOTICE: Setting = Setting {
    name: c"notice",
    help: c"A line for the first rank to print; Slurm's hook sets it, since it has no stderr",
};

/// Registers the settings with libfabric, so that `fi_info -e` shows them.
pub fn define() {
    for setting in [CORE, METHODS, KEY_FILE, DEFAULT_KEY, AGENT, HOST_AGENT, AUDIT, JOB, NOTICE] {
        library::define_setting(setting.name, setting.help);
    }
}

impl Setting {
    /// Its value. An empty one counts as none.
    pub fn get(&self) -> Option<OsString> {
        library::setting(self.name)
    }
}
