//! The `FI_AUTHKEY_*` settings, registered with libfabric so that `fi_info -e` shows them.

use std::ffi::{CStr, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use crate::abi::sys;
use crate::provider;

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

pub fn define() {
    for Setting { name, help } in
        [CORE, METHODS, KEY_FILE, DEFAULT_KEY, AGENT, HOST_AGENT, AUDIT, JOB, NOTICE]
    {
        // SAFETY: the strings are terminated, and the format takes one of them.
        unsafe {
            sys::fi_param_define(
                provider::descriptor(),
                name.as_ptr(),
                sys::FI_PARAM_STRING,
                c"%s".as_ptr(),
                help.as_ptr(),
            )
        };
    }
}

impl Setting {
    /// Its value. An empty one counts as none.
    pub fn get(&self) -> Option<OsString> {
        text(provider::descriptor(), self.name)
    }
}

/// libfabric's own `FI_OFFLOAD_COLL_PROVIDER`, in the releases that have it.
pub fn offload_provider() -> Option<OsString> {
    text(ptr::null_mut(), c"offload_coll_provider")
}

/// A string setting of `owner`, which is null for libfabric itself.
fn text(owner: *mut sys::fi_provider, name: &CStr) -> Option<OsString> {
    let mut value: *const c_char = ptr::null();
    // SAFETY: a string setting stores a pointer to a terminated string, which is copied at once.
    let value = unsafe {
        let status = sys::fi_param_get(owner, name.as_ptr(), (&raw mut value).cast());
        (status == 0 && !value.is_null()).then(|| CStr::from_ptr(value))
    }?;
    (!value.is_empty()).then(|| OsStr::from_bytes(value.to_bytes()).to_owned())
}
