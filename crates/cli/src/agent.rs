//! Finds the agent that a command should ask.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use authkey_cluster::control::{self, Request, Response, Status};

use crate::admin::ConfigArg;
use crate::input::path_var;

pub const UNEXPECTED_RESPONSE: &str =
    "the agent's answer makes no sense; run `systemctl restart authkey-agent`";

pub fn socket_from_environment() -> Option<PathBuf> {
    path_var("FI_AUTHKEY_HOST_AGENT").or_else(|| path_var("FI_AUTHKEY_AGENT"))
}

/// Where a node's agent would listen.
pub fn configured_socket() -> PathBuf {
    ConfigArg::default().agent_socket()
}

/// The node's agent, if this is a cluster's node and the user hasn't chosen a state folder.
pub fn node_socket() -> Option<PathBuf> {
    Some(configured_socket()).filter(|socket| path_var("AUTHKEY_HOME").is_none() && socket.exists())
}

pub fn status(socket: &Path) -> Result<Status> {
    match control::ask(socket, &Request::Status)? {
        Response::Status(status) => Ok(*status),
        _ => bail!(UNEXPECTED_RESPONSE),
    }
}
