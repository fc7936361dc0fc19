//! The services' part of the site's configuration. `docs/configuration.md` describes each key.

mod address;
mod enforcer;
mod ipsec;
mod levels;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use authkey_io::site::{self, ConfigError};
use authkey_io::{SITE_AGENT, host};
use authkey_proto::{JobPrefix, NodeName};
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use self::address::{AuthorityAddress, AuthorityList, PORT};
pub use self::enforcer::{BackendKind, EnforcerConfig, OffloadMode};
pub use self::ipsec::{IpsecConfig, Networks};
pub use self::levels::{Level, Levels, PartitionConfig};
use self::values::DAY;
pub use self::values::{ConfigDuration, InRange, NodeSet, duration};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Only the provider reads this key.
    #[serde(rename = "minimum_method")]
    _minimum_method: IgnoredAny,
    pub cluster: ClusterConfig,
    pub agent: AgentConfig,
    pub authority: AuthorityConfig,
    /// The nodes on which each user may make grants of their own.
    pub users: BTreeMap<String, NodeSet>,
    pub slurm: SlurmConfig,
    pub enforcer: EnforcerConfig,
    pub ipsec: IpsecConfig,
    pub audit: AuditConfig,
    #[serde(skip)]
    pub faults: Vec<site::OmittedLine>,
}

impl Config {
    /// Reads the file at `path`. If there is none, the defaults apply.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let (mut config, faults) = site::load_whole::<Self>(path)?;
        config.slurm.needs_ipsec =
            config.ipsec.is_on() || faults.iter().any(|line| line.table == "ipsec");
        Ok(Self { faults, ..config })
    }

    /// The TCP ports that IPsec leaves open between nodes with no association.
    pub fn clear_ports(&self) -> BTreeSet<u16> {
        let instances = self.cluster.authority.iter().flat_map(AuthorityList::addresses);
        instances
            .map(AuthorityAddress::port)
            .chain(self.ipsec.clear_ports.iter().map(|port| port.0 as u16))
            .collect()
    }

    /// Fails if one of `tables` has a fault.
    pub fn checked(self, tables: &[&str]) -> Result<Self, ConfigError> {
        self.without_fault(|line| tables.contains(&line.table))
    }

    /// Fails if a faulty line may have been meant to set a level, even one under the wrong heading.
    pub fn with_known_levels(self) -> Result<Self, ConfigError> {
        self.without_fault(|site::OmittedLine { table, text, .. }| {
            let is_other_key = |key| text.trim_start().starts_with(key);
            let other_keys = ["interval", "start_timeout", "identity", "squeue"];
            ["level", "opt_", "partition"].iter().any(|word| text.contains(word))
                || (*table == "slurm" && !other_keys.into_iter().any(is_other_key))
        })
    }

    fn without_fault(
        self,
        matters: impl Fn(&site::OmittedLine) -> bool,
    ) -> Result<Self, ConfigError> {
        match self.faults.iter().find(|line| matters(line)) {
            Some(line) => Err(line.fault.clone()),
            None => Ok(self),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterConfig {
    pub authority: Option<AuthorityList>,
    /// The authority's root certificate.
    pub root: PathBuf,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self { authority: None, root: "/etc/authkey/authority.pem".into() }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    pub name: Option<NodeName>,
    pub tpm: PathBuf,
    /// Which of the TPM's endorsement keys to enrol with.
    pub ek: Option<EkChoice>,
    /// If this file exists, it takes the place of the TPM's own certificate.
    pub ek_certificate: PathBuf,
    pub socket: PathBuf,
    pub state: PathBuf,
    pub audit: PathBuf,
    /// Where cgroups are mounted.
    pub cgroups: PathBuf,
    pub metrics: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EkChoice {
    P256,
    P384,
    Rsa2048,
}

impl Default for AgentConfig {
    fn default() -> Self {
        Self {
            name: None,
            tpm: "/dev/tpmrm0".into(),
            ek: None,
            ek_certificate: "/etc/authkey/ek.crt".into(),
            socket: SITE_AGENT.into(),
            state: "/var/lib/authkey".into(),
            audit: "/var/log/authkey".into(),
            cgroups: "/sys/fs/cgroup".into(),
            metrics: None,
        }
    }
}

impl AgentConfig {
    /// The node's name: as set, or else the host's up to its first dot, as in Slurm.
    pub fn node_name(&self) -> Result<NodeName, authkey_proto::BadNodeName> {
        let short = || host::node_name().split('.').next().unwrap_or_default().parse();
        self.name.clone().map_or_else(short, Ok)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthorityConfig {
    pub listen: Option<SocketAddr>,
    /// The TPM in which new signing keys are made.
    pub tpm: Option<PathBuf>,
    /// How long a grant lasts.
    pub lease: ConfigDuration,
    /// How much longer a grant serves within its own job.
    pub grace: ConfigDuration<0, { 30 * DAY }>,
    /// How long the cluster's audit records are kept, and how much space they may take.
    pub audit_retention: ConfigDuration<1, { 3650 * DAY }>,
    pub audit_size_mib: InRange<1, { 1 << 24 }>,
    /// The PostgreSQL database that the instances share, if SQLite is not used.
    pub database: Option<String>,
    /// The networks in which nodes' addresses are enrolled. None means all.
    pub networks: Vec<IpNet>,
    /// The folder of the TPM manufacturers' certificates.
    pub manufacturers: PathBuf,
    /// Where this host's users ask for their own audit records.
    pub socket: PathBuf,
    pub state: PathBuf,
    pub audit: PathBuf,
    pub metrics: Option<SocketAddr>,
}

impl Default for AuthorityConfig {
    fn default() -> Self {
        Self {
            listen: None,
            tpm: None,
            lease: ConfigDuration(Duration::from_secs(30 * 60)),
            grace: ConfigDuration(Duration::from_secs(DAY)),
            audit_retention: ConfigDuration(Duration::from_secs(90 * DAY)),
            audit_size_mib: InRange(16 << 10),
            database: None,
            networks: Vec::new(),
            manufacturers: "/etc/authkey/manufacturers".into(),
            socket: "/run/authkey-authority/audit.sock".into(),
            state: "/var/lib/authkey-authority".into(),
            audit: "/var/log/authkey-authority".into(),
            metrics: None,
        }
    }
}

impl AuthorityConfig {
    /// The identity that the authority keeps for its administrator.
    pub fn admin_identity(&self) -> PathBuf {
        self.state.join("admin.pem")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    pub level: Level,
    /// Whether a step may choose a higher level, and whether a lower one.
    pub opt_in: bool,
    pub opt_out: bool,
    /// The partitions for which those hold, if not all. The others are off.
    pub partitions: Option<Vec<String>>,
    /// The partitions that have settings of their own.
    pub partition: BTreeMap<String, PartitionConfig>,
    /// How often Slurm is asked which jobs run.
    pub interval: ConfigDuration,
    /// How long a job waits for its grants before it is requeued.
    pub start_timeout: ConfigDuration,
    pub identity: PathBuf,
    /// That of the identity, which nodes need in order to name a job.
    pub prefix: Option<JobPrefix>,
    /// `scontrol` is looked for in the same folder.
    pub squeue: PathBuf,
    /// Whether nodes reach each other only by IPsec, which a job gets with its grants. Then every job
    /// needs those, whatever its level.
    #[serde(skip)]
    pub needs_ipsec: bool,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        Self {
            level: Level::Protect,
            opt_in: false,
            opt_out: false,
            partitions: None,
            partition: BTreeMap::new(),
            interval: ConfigDuration(Duration::from_secs(30)),
            start_timeout: ConfigDuration(Duration::from_secs(20)),
            identity: "/etc/authkey/scheduler.pem".into(),
            prefix: None,
            squeue: "squeue".into(),
            needs_ipsec: false,
        }
    }
}

impl SlurmConfig {
    /// A name in the wrong letter case is an error, but must not switch protection off meanwhile.
    pub fn levels(&self, partition: &str) -> Levels {
        let is_named = |name: &String| name.eq_ignore_ascii_case(partition);
        let similar = || self.partition.iter().find(|(name, _)| is_named(name)).map(|(_, own)| own);
        let own = self.partition.get(partition).or_else(similar);
        let is_listed = self.partitions.as_ref().is_none_or(|listed| listed.iter().any(is_named));
        let level = if is_listed || own.is_some() { self.level } else { Level::Off };
        let own = own.copied().unwrap_or_default();
        Levels {
            level: own.level.unwrap_or(level),
            opt_in: own.opt_in.unwrap_or(self.opt_in),
            opt_out: own.opt_out.unwrap_or(self.opt_out),
        }
    }

    /// The levels of a job that is in all of `partitions`. One whose partition is unknown has the site's.
    pub fn strictest<'a>(&self, partitions: impl IntoIterator<Item = &'a str>) -> Levels {
        let site = Levels { level: self.level, opt_in: self.opt_in, opt_out: self.opt_out };
        let all = partitions.into_iter().map(|partition| self.levels(partition));
        all.max_by_key(|levels| (levels.level, !levels.opt_out)).unwrap_or(site)
    }

    /// Whether a job at `level` gets grants.
    pub fn wants_grants(&self, level: Level) -> bool {
        self.needs_ipsec || level > Level::Off
    }

    /// Whether it must not start without them.
    pub fn needs_grants(&self, level: Level) -> bool {
        self.needs_ipsec || level >= Level::Protect
    }

    /// No partition's level is higher than this.
    pub fn highest_level(&self) -> Level {
        self.partition.values().filter_map(|own| own.level).fold(self.level, Level::max)
    }

    /// The error if a partition is named that is not one of `known`.
    pub fn unknown_partition(&self, known: &[String]) -> Option<String> {
        let mut named = self.partitions.iter().flatten().chain(self.partition.keys());
        let unknown = named.find(|name| !known.contains(name))?;
        Some(format!(
            "Slurm has no partition {unknown:?}, which {} names under [slurm]; write one of {}",
            site::PATH,
            known.join(", ")
        ))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditConfig {
    file_size_mib: InRange<1, 4096>,
    files: InRange<2, 1000>,
    syslog: bool,
}

impl Default for AuditConfig {
    fn default() -> Self {
        Self { file_size_mib: InRange(64), files: InRange(16), syslog: false }
    }
}

impl AuditConfig {
    pub fn settings(&self) -> authkey_audit::TrailSettings {
        authkey_audit::TrailSettings {
            file_size: u64::from(self.file_size_mib.0) << 20,
            files: self.files.0,
            syslog: self.syslog.then(|| "/dev/log".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn load(text: &str) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let named =
            |error: ConfigError| error.to_string().replace(file.path().to_str().unwrap(), "F");
        let config = Config::load(file.path()).map_err(named)?;
        config.faults.first().cloned().map_or(Ok(config), |line| Err(named(line.fault)))
    }

    #[test]
    fn an_authority_is_named_in_any_usual_way() {
        for (text, expected) in [
            ("head", "head:7461"),
            (" head.example.org:1 ", "head.example.org:1"),
            ("192.0.2.1", "192.0.2.1:7461"),
            ("2001:db8::1", "[2001:db8::1]:7461"),
            ("[2001:db8::1]:2", "[2001:db8::1]:2"),
        ] {
            let config = load(&format!("\u{feff}[cluster]\r\nauthority = '{text}'\r\n")).unwrap();
            assert_eq!(config.cluster.authority.unwrap().addresses()[0].to_string(), expected);
        }
        let list = load("[cluster]\nauthority = ['a', 'b:2']").unwrap().cluster.authority.unwrap();
        assert!(list.addresses().iter().map(ToString::to_string).eq(["a:7461", "b:2"]));
    }

    #[test]
    fn an_error_names_file_line_and_key() {
        for (text, expected) in [
            ("[cluster]\nauthority = 'https://head'", r#"line 2, key "authority": it must be a"#),
            ("[cluster]\nauthority = ['a', 'b c']", r#"key "authority": it must be a host"#),
            ("[cluster]\nauthority = 'a, b'", "write several hosts as a list"),
            ("[cluster]\nauthority = []", "it must list 1 to 16 hosts"),
            ("[authority]\ngrace = '31d'", r#"it must be a time from "0s" to "720h""#),
            ("[agent]\n\ntmp = '/dev/tpm0'", r#"line 3, key "tmp": unknown field `tmp`"#),
            ("[authority]\nlease = '0s'", r#"line 2, key "lease": it must be a time"#),
            ("[authority]\nlease = '18446744073709551615s 1000ms'", "it must be a time"),
            ("[authority]\nlease = 30", r#"line 2, key "lease": invalid type"#),
            ("[authority]\nnetworks = [\n  '10.0.0.0/8',\n  'x',\n]", r#"key "networks": invalid"#),
            ("[users]\nalice = 'n[2-1]'", r#"line 2, key "alice": a list of nodes"#),
            ("[ipsec]\nnetworks = ['fd00::/64']", r#"key "networks": "fd00::/64" is not an IPv4"#),
            ("[ipsec]\nnetworks = ['0.0.0.0/0']", "takes in the loopback network"),
            ("[ipsec]\nclear_ports = [0]", "it must be from 1 to 65535"),
            ("[audit]\nfiles = 0", r#"line 2, key "files": it must be from 2"#),
        ] {
            let error = load(text).unwrap_err();
            assert!(error.contains(r#""F""#) && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn the_example_is_valid_with_every_key_set() {
        let example = include_str!("../../../packaging/authkey.toml");
        let set: Vec<_> = example
            .lines()
            .map(|line| match line.strip_prefix('#') {
                Some(setting) if !setting.starts_with(' ') => setting,
                _ => line,
            })
            .collect();
        let config = load(&set.join("\n")).unwrap();
        let levels = ["batch", "other", "secure"].map(|name| config.slurm.levels(name).level);
        assert_eq!(levels, [Level::Protect, Level::Off, Level::Require]);
        assert_eq!(load(example).unwrap().slurm.levels("other").level, Level::Protect);
    }

    #[test]
    fn a_fault_concerns_only_its_own_table() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for mistake in ["lease = 30m", "lease = '0s'", "leese = '1h'", "networks = [\n'x'"] {
            let text = format!("[authority]\n{mistake}\n[slurm]\npartitions = ['a']\n");
            fs::write(&file, text).unwrap();
            let config = Config::load(file.path()).unwrap().checked(&["slurm"]).unwrap();
            assert_eq!(config.slurm.levels("b").level, Level::Off, "{mistake}");
            assert!(config.checked(&["authority"]).is_err(), "{mistake}");
        }
    }

    #[test]
    fn no_mistake_gives_a_lower_level() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let knows_levels = |text: &str| {
            fs::write(&file, text).unwrap();
            Config::load(file.path()).and_then(Config::with_known_levels).is_ok()
        };
        assert!(knows_levels("[slurm]\ninterval = 5\n[authority]\nlease = 30m"));
        for text in [
            "[slurm.partition.a]\nlevel = require",
            "[slurm.partition.a]\nlevle = 'require'",
            "[slurm.partitions.a]\nlevel = 'require'",
            "[slurm]\nslurm.partition.a]\nlevel = 'off'",
            "[agent]\nslurm]\nlevel = 'require'",
            "[slurm]\npartitions = [\n'a',\nb]",
            "[slurm]\ninterval = '30s' level = 'require'",
            "[audit]\nslurm.level = 'require'",
            "[slurm]\n[slurm]\nlevel = 'require'",
        ] {
            assert!(!knows_levels(text), "{text}");
        }
    }

    #[test]
    fn a_partition_in_the_wrong_case_is_an_error_and_stays_protected() {
        let slurm = load("[slurm]\npartitions = ['Batch']").unwrap().slurm;
        assert_eq!(slurm.levels("batch").level, Level::Protect);
        assert!(slurm.unknown_partition(&["batch".into()]).unwrap().contains(r#""Batch""#));
        assert_eq!(slurm.unknown_partition(&["Batch".into()]), None);
    }
}
