//! The site's configuration, and an administrator's way to the authority.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use authkey_authority_client::{Connection, Connector};
use authkey_cluster::config::{AuthorityAddress, Config, PORT};
use authkey_cluster::pem;
use authkey_io::{SITE_AGENT, site};

/// Longer than the authority waits for a node's quote.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args, Clone, Default)]
pub struct Site {
    /// The configuration [default: /etc/authkey/authkey.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Site {
    /// Where the node's agent would listen, even if the configuration is broken.
    pub fn agent_socket(&self) -> PathBuf {
        self.load().map_or(SITE_AGENT.into(), |config| config.agent.socket)
    }

    pub fn load(&self) -> Result<Config> {
        if let Some(path) = &self.config {
            ensure!(path.exists(), "there is no {path:?}; name a file that exists");
        }
        Ok(Config::load(self.config.as_deref().unwrap_or(site::PATH.as_ref()))?)
    }
}

#[derive(clap::Args, Default)]
pub struct Admin {
    #[command(flatten)]
    pub site: Site,
    /// An administrator's identity [default: the authority's own, for root on its host]
    #[arg(long, global = true, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Admin {
    /// Whether there is an identity to show.
    pub fn is_one(&self, config: &Config) -> bool {
        self.identity.is_some() || config.authority.admin_identity().exists()
    }

    pub fn link(&self) -> Result<Connection> {
        let config = self.site.load()?;
        if let Some(identity) = &self.identity {
            return link(&config, identity, PATIENCE);
        }
        let own = config.authority.admin_identity();
        match own.metadata().map_err(|error| error.kind()) {
            Err(io::ErrorKind::PermissionDenied) => {
                bail!("that is for root; use sudo, or --identity")
            }
            Err(_) => bail!(
                "no authority has run on this host; run `systemctl enable --now authkey-authority` \
                 if it is to, or else name an administrator's --identity"
            ),
            Ok(_) => {}
        }
        let mut here =
            config.authority.listen.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, PORT)));
        if here.ip().is_unspecified() {
            here.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        dial(here.into(), &own, PATIENCE)
    }
}

/// A link to the configured authority, as the holder of `identity`.
pub fn link(config: &Config, identity: &Path, patience: Duration) -> Result<Connection> {
    let address = config.cluster.authority.clone();
    dial(address.ok_or(anyhow!(authkey_authority_client::Error::NoAuthority))?, identity, patience)
}

fn dial(address: AuthorityAddress, identity: &Path, patience: Duration) -> Result<Connection> {
    let badge = pem::read_identity(identity)?;
    Ok(Connector::new(address, badge.roots(), Some(&badge.credential()?))?.connect(patience)?)
}
