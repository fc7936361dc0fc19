//! Starts an enforcer from its configuration's file, and leaves no port open if that is faulty.

use std::fs;
use std::path::{Path, PathBuf};

use authkey_cluster::config::Config;
use authkey_cluster::wire::Bindings;
use authkey_filter::{Filter, Layout, Nftables};
use authkey_io::file;
use tracing::warn;

use crate::{Enforcer, Error, settings};

/// The tables that an enforcer reads.
pub const TABLES: &[&str] = &["cluster", "agent", "enforcer", "ipsec", "audit"];

/// With a faulty file and rules in the kernel, it fails and leaves them. With no rules, as after a
/// boot, it runs by the last good file. If there has been none, it closes the ports and fails.
pub fn start_from(path: &Path) -> Result<Enforcer, Error> {
    let fault = match load(path) {
        Ok(config) => {
            let copy = last_good_path(&config);
            let enforcer = Enforcer::start(config)?;
            let text = fs::read(path).map_err(file::FileError::at(path));
            if let Err(why) = text.and_then(|text| file::replace(&copy, &text)) {
                warn!("no copy of the configuration is kept for a boot with a faulty one: {why}");
            }
            return Ok(enforcer);
        }
        Err(fault) => fault,
    };
    let readable = Config::load(path).unwrap_or_default();
    let last_good = load(&last_good_path(&readable)).ok();
    let settings = &last_good.as_ref().unwrap_or(&readable).enforcer;
    let mut backend = settings::backend(settings).unwrap_or_else(|_| Box::new(Nftables::default()));
    if (last_good.is_none() && settings.ports.is_empty()) || backend.has_rules()? {
        return Err(fault);
    }
    let Some(config) = last_good else {
        let ports = settings.ports.iter().filter(|port| settings.uplink.as_ref() != Some(port));
        Filter::start(backend, Layout::closed(ports.cloned().collect()))?;
        return Err(fault);
    };
    let enforcer = Enforcer::start_with(config, backend)?;
    enforcer.report_config_fault(format!("it runs with its last good configuration: {fault}"));
    Ok(enforcer)
}

fn load(path: &Path) -> Result<Config, Error> {
    let config = Config::load(path)?.checked(TABLES)?;
    settings::backend(&config.enforcer)?;
    settings::layout(&config, &Bindings::new())?;
    Ok(config)
}

fn last_good_path(config: &Config) -> PathBuf {
    config.agent.state.join("last-good.toml")
}
