//! The options that name the site's configuration and an identity, and connections to the authority.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use authkey_authority_client::{Connection, Connector, Error, ask};
use authkey_cluster::config::{AuthorityList, Config, PORT};
use authkey_cluster::pem;
use authkey_cluster::wire::{AdminRequest, EnforcerInfo, NodeInfo, Overview, Response};
use authkey_io::{SITE_AGENT, site};

/// This is longer than the authority waits for a node's quote.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The tables that each service reads.
pub const AGENT_TABLES: &[&str] = &["cluster", "agent", "ipsec", "audit"];
pub const AUTHORITY_TABLES: &[&str] = &["authority", "users", "audit"];
pub use authkey_enforcer::TABLES as ENFORCER_TABLES;
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args, Clone, Default)]
pub struct ConfigArg {
    /// The configuration [default: /etc/authkey/authkey.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigArg {
    /// Faulty lines are left out, and are an error only in `tables`.
    pub fn load(&self, tables: &[&str]) -> Result<Config> {
        if let Some(path) = &self.config {
            ensure!(path.exists(), "there is no {path:?}; name a file that exists");
        }
        Ok(Config::load(self.path())?.checked(tables)?)
    }

    /// Fails only if the partitions' levels can't be told.
    pub fn load_levels(&self) -> Result<Config> {
        Ok(self.load(&[])?.with_known_levels()?)
    }

    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(site::PATH.as_ref())
    }

    pub fn is_named(&self) -> bool {
        self.config.is_some()
    }

    /// Where the node's agent would listen, even if the configuration is broken.
    pub fn agent_socket(&self) -> PathBuf {
        self.load(&[]).map_or(SITE_AGENT.into(), |config| config.agent.socket)
    }
}

#[derive(clap::Args, Clone)]
pub struct Admin {
    #[command(flatten)]
    pub config: ConfigArg,
    /// An administrator's identity [default: the authority's own, for root on its host]
    #[arg(long, global = true, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Admin {
    pub fn names_identity(&self) -> bool {
        self.identity.is_some()
    }

    pub fn has_identity(&self, config: &Config) -> bool {
        self.identity.is_some() || config.authority.admin_identity().exists()
    }

    pub fn connect(&self) -> Result<Connection> {
        let config = self.config.load(&[])?;
        if let Some(identity) = &self.identity {
            return connect(&config, identity, REQUEST_TIMEOUT);
        }
        let identity = config.authority.admin_identity();
        if let Err(error) = identity.metadata() {
            let is_denied = error.kind() == ErrorKind::PermissionDenied;
            ensure!(!is_denied, "that is for root; use sudo, or --identity");
            bail!(
                "no authority has run on this host; run `systemctl enable --now authkey-authority` \
                 if it is to, or else name an administrator's --identity"
            );
        }
        let mut address =
            config.authority.listen.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, PORT)));
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let mut instances = AuthorityList::from(address);
        // This host's own instance may be the one that is down.
        if let (Some(_), Some(all)) = (&config.authority.database, &config.cluster.authority) {
            instances = instances.and(all.addresses());
        }
        connect_to(instances, &identity, REQUEST_TIMEOUT)
    }

    /// Why each of the configured instances can't serve, if there are several.
    pub fn instance_failures(&self, config: &Config) -> Vec<String> {
        let identity = self.identity.clone().unwrap_or(config.authority.admin_identity());
        let all = config.cluster.authority.as_ref().map_or(&[][..], AuthorityList::addresses);
        let tries = all
            .iter()
            .filter(|_| all.len() > 1)
            .map(|one| connect_to(one.clone().into(), &identity, PROBE_TIMEOUT));
        tries.filter_map(Result::err).map(|error| error.to_string()).collect()
    }

    /// Sends a request whose only result is whether it changed anything.
    pub fn change(&self, request: AdminRequest) -> Result<bool> {
        Ok(
            ask!(self.connect()?, request, done @ (Response::Done | Response::NoChange) => matches!(done, Response::Done))?,
        )
    }

    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        Ok(ask!(self.connect()?, AdminRequest::Nodes, Response::Nodes(all) => all)?)
    }

    pub fn overview(&self) -> Result<Overview> {
        Ok(ask!(self.connect()?, AdminRequest::Overview, Response::Overview(state) => state)?)
    }

    pub fn enforcers(&self) -> Result<Vec<EnforcerInfo>> {
        Ok(ask!(self.connect()?, AdminRequest::Enforcers, Response::Enforcers(all) => all)?)
    }
}

/// Connects to the configured authority, as the holder of `identity`.
pub fn connect(config: &Config, identity: &Path, timeout: Duration) -> Result<Connection> {
    let instances = config.clone().checked(&["cluster"])?.cluster.authority;
    connect_to(instances.ok_or(Error::NoAuthority)?, identity, timeout)
}

fn connect_to(instances: AuthorityList, identity: &Path, timeout: Duration) -> Result<Connection> {
    let identity = pem::read_identity(identity)?;
    Ok(Connector::new(instances.into(), identity.roots(), Some(&identity.credential()?))?
        .connect(timeout)?)
}
