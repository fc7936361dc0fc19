//! What people, Slurm and the kernel write.

// These are private to the program, which would bring SQLite into the build.
#[path = "../../../crates/cli/src/list_file/mod.rs"]
#[allow(dead_code, reason = "only its parsers are called")]
mod list_file;
#[allow(dead_code)]
#[path = "../../../crates/cli/src/parse.rs"]
mod parse;

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;

use authkey_cluster::NodeList;
use authkey_cluster::config::{AuthorityAddress, Config, SlurmConfig};
use authkey_cluster::wire::JoinToken;
use authkey_net::{Interface, MacAddress, Vlan};
use authkey_proto::shared::{MAX_LIFETIME, SharedKey};
use authkey_proto::{JobId, Key, Methods, NodeName, key_file};
use authkey_scheduler::slurm::parse_squeue;
use authkey_scheduler::{Host, job_of_process};
use authkey_trust::Fingerprint;
use authkey_trust::boot::PcrSelection;

use crate::samples::{node, shared_key};
use crate::{Target, folder_of, scratch_file, texts};

const TASK_V2: &str = "system.slice/slurmstepd.scope/job_5/step_0/user/task_0";

pub const TARGET: Target = Target(&[
    (key_file, || {
        texts(&[
            key_file::generate(&[7; 32]).as_str(),
            "\u{feff}a phrase that is long\r\n enough to be a key\n",
        ])
    }),
    (auth_key, || texts(&["chosen".into(), format!("{}\n", shared_key())])),
    (printed::<SharedKey>, || texts(&[shared_key().to_string()])),
    (name::<JobId>, || texts(&["u1000.run-1_a"])),
    (name::<NodeName>, || texts(&["n1.example-org"])),
    (printed::<Fingerprint>, || texts(&["ab".repeat(32), ["AB"; 32].join(":")])),
    (printed::<PcrSelection>, || texts(&["0,2, 4-7,17-19"])),
    (methods, || texts(&["tpm, Key,none"])),
    (hosts, || texts(&["n[01-04,20],login", "r[1-2]n[8-11]x gpu1"])),
    (address, || texts(&["head:7461", "192.0.2.1", "[2001:db8::1]:2"])),
    (expiry, || texts(&["90s", "1h 30min", "1.5d", "1s 500ms 7ns"])),
    (configuration, configurations),
    (admissions, || texts(&[format!("# ours\r\n\"n1\",{};192.0.2.1 ::2\r\n", "ab".repeat(32))])),
    (admissions, || texts(&[format!("Ours\nIP;Rack;EK;Name\n::2/64;#4;{};n1\n", "ab".repeat(32))])),
    (token, || texts(&[format!("n0 x\nn1 {}\n", JoinToken([1; 32].into()).reveal())])),
    (jobs, || texts(&["RUNNING|7|N/A|5|1|n[1-3]|batch\nCOMPLETING|9|8|5|0||plain,batch\n"])),
    (cgroup, || texts(&[format!("0::/{TASK_V2}\n"), "1:cpu:/\n0::/\n".into()])),
    (interface, || texts(&["pf0hpf", "eth0.7", "a_b-c"])),
    (printed::<MacAddress>, || texts(&["02:00:00:aB:cd:01"])),
    (printed::<Vlan>, || texts(&["1", "4094"])),
    (bindings, || texts(&["# ours\nd1,pf0hpf,n1 02:00:00:00:00:01;192.0.2.1 2001:db8::1 7\n"])),
]);

fn utf8(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

fn key_file(bytes: &[u8]) -> Option<()> {
    let id =
        |bytes: &[u8]| key_file::parse(bytes).map(|secret| secret.key_id(&Key::Chosen([0; 32])));
    let secret = id(bytes).ok()?;
    // In UTF-16 a line ends in other bytes.
    let is_utf16 = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
    if !is_utf16 && bytes.len() + 2 <= key_file::MAX_LEN {
        assert_eq!(id(&[bytes, b"\r\n"].concat()), Ok(secret));
    }
    Some(())
}

fn auth_key(bytes: &[u8]) -> Option<()> {
    let is_shared = matches!(Key::new(bytes).ok()?, Key::Shared(_));
    assert_eq!(is_shared, bytes.starts_with(SharedKey::PREFIX.as_bytes()));
    Some(())
}

/// What is read is printed as something that reads the same.
fn printed<T: FromStr + Display + Debug + PartialEq>(bytes: &[u8]) -> Option<()> {
    let value: T = utf8(bytes)?.parse().ok()?;
    assert_eq!(value.to_string().parse().ok(), Some(value));
    Some(())
}

/// A name is safe in a path, an argument, a certificate and a log.
fn name<T: FromStr + Display>(bytes: &[u8]) -> Option<()> {
    let name = utf8(bytes)?.parse::<T>().ok()?.to_string();
    assert_eq!(name.as_bytes(), bytes);
    assert!((1..=64).contains(&name.len()) && !name.starts_with(['.', '-']));
    assert!(name.chars().all(|c| c.is_ascii_graphic() && !"/:,\"'\\".contains(c)));
    Some(())
}

/// It goes into rules and commands as one word.
fn interface(bytes: &[u8]) -> Option<()> {
    name::<Interface>(bytes)?;
    assert!(bytes.len() <= 15);
    assert!(bytes.iter().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(c)));
    Some(())
}

fn methods(bytes: &[u8]) -> Option<()> {
    let methods: Methods = utf8(bytes)?.parse().ok()?;
    assert_eq!(methods.to_string().trim_matches(['[', ']']).parse().ok(), Some(methods));
    Some(())
}

fn hosts(bytes: &[u8]) -> Option<()> {
    const MAX: usize = 100;
    let hosts = NodeList::within(utf8(bytes)?, MAX).ok()?;
    let names: Vec<_> = hosts.names().iter().map(NodeName::as_str).collect();
    assert!((1..=MAX).contains(&names.len()));
    assert_eq!(names.join(",").parse::<NodeList>().unwrap(), hosts);
    Some(())
}

fn address(bytes: &[u8]) -> Option<()> {
    let address = AuthorityAddress::try_from(utf8(bytes)?.to_owned()).ok()?;
    assert_eq!(address.to_string().try_into(), Ok(address));
    Some(())
}

fn expiry(bytes: &[u8]) -> Option<()> {
    let expiry = parse::expiry(utf8(bytes)?).ok()?;
    assert!(!expiry.is_zero() && expiry <= MAX_LIFETIME);
    Some(())
}

fn configuration(bytes: &[u8]) -> Option<()> {
    let loaded = Config::load(&scratch_file("authkey.toml", bytes));
    let plain = |error: &_| assert!(!ToString::to_string(error).contains(char::is_control));
    loaded.inspect_err(plain).ok().map(|config| drop(config.audit.settings()))
}

/// The packaged example with every key set, without its comments.
fn configurations() -> Vec<Vec<u8>> {
    let example = include_str!("../../../packaging/authkey.toml");
    let lines = example.lines().filter(|line| !line.starts_with("# "));
    let settings: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    texts(&[settings.join("\n").as_str(), "minimum_method = 'tpm'", "[slurm]\ninterval = '1m 30s'"])
}

fn admissions(bytes: &[u8]) -> Option<()> {
    let all = list_file::admissions(&authkey_proto::text::decode(bytes).text).ok()?.rows;
    let lines = all.iter().map(|node| {
        let addresses: Vec<_> = node.addresses.iter().map(ToString::to_string).collect();
        format!("{} {} {}\n", node.name, node.ek.unwrap(), addresses.join(" "))
    });
    assert_eq!(list_file::admissions(&lines.collect::<String>()).unwrap().rows, all);
    Some(())
}

fn bindings(bytes: &[u8]) -> Option<()> {
    let all = list_file::bindings(&authkey_proto::text::decode(bytes).text).ok()?.rows;
    let lines = all.iter().map(|(name, port, binding)| {
        let mut line = format!("{name} {port} {}", binding.host);
        line.extend(binding.vlans.iter().map(|vlan| format!(" {vlan}")));
        line.extend(binding.addresses.iter().map(|ip| format!(" {ip}")));
        line.extend(binding.macs.iter().map(|mac| format!(" {mac}")));
        line + "\n"
    });
    assert_eq!(list_file::bindings(&lines.collect::<String>()).unwrap().rows, all);
    Some(())
}

fn token(bytes: &[u8]) -> Option<()> {
    let text = utf8(bytes)?;
    let token = list_file::token(text, &node()).ok()??;
    assert!(text.to_ascii_lowercase().contains(&token.reveal()));
    Some(())
}

/// Protecting fewer partitions only leaves jobs out.
fn jobs(bytes: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(bytes);
    let all = parse_squeue(&text, &SlurmConfig::default()).ok()?;
    let fewer = SlurmConfig { partitions: Some(vec!["batch".into()]), ..SlurmConfig::default() };
    assert!(parse_squeue(&text, &fewer).unwrap().iter().all(|part| all.contains(part)));
    Some(())
}

/// Only job 5 has cgroups, so no text can put a process in another.
fn cgroup(bytes: &[u8]) -> Option<()> {
    static MOUNT: LazyLock<PathBuf> = LazyLock::new(|| {
        for folder in Path::new(TASK_V2).ancestors() {
            let members: &[u8] = if folder == Path::new(TASK_V2) { b"9\n" } else { b"" };
            scratch_file(&format!("cgroup/{}/cgroup.procs", folder.display()), members);
        }
        folder_of(&scratch_file("cgroup/cgroup.procs", b"")).into()
    });
    let file = scratch_file("proc/9/cgroup", bytes);
    let host = Host {
        cgroups: MOUNT.clone(),
        proc: folder_of(folder_of(&file)).into(),
        notes: MOUNT.clone(),
    };
    let found = job_of_process(&host, 9)?;
    assert_eq!(found.job, authkey_cluster::wire::JobRef::Number(5));
    assert!(found.step.is_none_or(|step| step == "0"));
    Some(())
}
