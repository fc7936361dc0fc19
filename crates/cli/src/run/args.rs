//! The options of `authkey run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;
use clap::ValueEnum;

use crate::parse;

#[derive(clap::Args)]
#[command(after_help = "Exits with COMMAND's status; 123 if it succeeded without using the \
                        provider, or moved data around it; 125 if the job could not be set up; 126 \
                        or 127 if COMMAND could not be started.\n\nOn a cluster's node the node's \
                        agent serves the job, unless AUTHKEY_HOME, --method key, --audit, --tpm or \
                        --grant-lifetime asks for an agent of its own.")]
pub struct Args {
    /// How the job's processes prove themselves to each other
    #[arg(long, value_enum, default_value_t = Method::Tpm)]
    pub method: Method,

    /// The provider that carries the data [default: verbs if it has a device, else tcp]
    #[arg(long, value_name = "NAME")]
    pub core: Option<String>,

    /// Send everything through the provider, between ranks of one host too; so does AUTHKEY_SHM=0
    #[arg(long)]
    pub no_shm: bool,

    /// The file that this host's audit trail is appended to [default: a new one in AUTHKEY_HOME/audit]
    #[arg(long, value_name = "FILE")]
    pub audit: Option<PathBuf>,

    /// Name the job. Your runs of one name are one job, on any host of a cluster or with one AUTHKEY_HOME
    #[arg(long, value_name = "NAME")]
    pub job: Option<JobId>,

    /// On a cluster, the other nodes that the job may use, such as n[1-4]; mpirun reaches them by ssh
    #[arg(long, value_name = "LIST", value_parser = parse::node_list)]
    #[arg(conflicts_with_all = ["method", "audit", "tpm", "grant_lifetime"])]
    pub hosts: Option<String>,

    /// Use this shared key wherever the job sets none, so that it can reach the key's other jobs
    #[arg(long, value_name = "KEY")]
    pub key: Option<SharedKey>,

    /// How long each grant lasts, from 1s to 24h; grants are renewed while the job runs [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pub grant_lifetime: Option<Duration>,

    /// auto, software, or the path of a device [default: /dev/tpmrm0 if it opens, else software]
    #[arg(long, value_name = "WHICH", value_parser = parse_tpm)]
    pub tpm: Option<String>,

    /// Don't fail if no process uses the provider
    #[arg(long)]
    pub allow_unused: bool,

    /// Don't fail if data goes around the provider; that is still reported and audited
    #[arg(long)]
    pub allow_unprotected: bool,

    /// Join a job whose first host has this authority. See the module `ssh`
    #[arg(long, hide = true, requires = "job", value_name = "AUTHORITY")]
    pub joining: Option<String>,

    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Method {
    /// An enrolled TPM and a grant for this job
    Tpm,
    /// A fresh secret, which is removed when the job ends
    Key,
}

fn parse_tpm(which: &str) -> Result<String, &'static str> {
    if matches!(which, "auto" | "software") || which.starts_with('/') {
        return Ok(which.into());
    }
    Err("say auto, software, or an absolute path such as /dev/tpmrm0")
}
