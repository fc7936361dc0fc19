//! libfabric, the plugin and the core, tried in a child process.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use authkey_io::adapters;
use authkey_probe::{Libfabric, MIN_VERSION, Version};
use serde::{Deserialize, Serialize};

use super::context::{Context, run_environment};
use super::finding::Finding;
use super::runner::{Output, Runner};
use crate::environment::providers::split_order_mark;
use crate::input::var;
use crate::output::{join, print};
use crate::plugin::{self, FILE};

const PROVIDER: &str = "authkey";
const REINSTALL: &str = "install authkey again, or build it on this host";

/// What the child has learnt. It prints this after each step, so that the parent can tell
/// in which step it crashed.
#[derive(Default, Deserialize, Serialize)]
struct Progress {
    library: Option<Result<(String, Version), String>>,
    /// The plugin's path, or a problem and its fix.
    plugin: Option<Result<String, (String, String)>>,
    registered: Option<Result<Version, ()>>,
    core: Option<Core>,
}

#[derive(Deserialize, Serialize)]
struct Core {
    domains: BTreeSet<String>,
    has_rdm: bool,
    is_rdma: bool,
}

/// Runs in a child process. Unless it is given a `plugin`, it looks where libfabric will.
pub fn probe(library: &Path, plugin: Option<&PathBuf>) -> Result<()> {
    // A library may have left a line unfinished.
    let report = |progress: &Progress| print(&format!("\n{}\n", serde_json::to_string(progress)?));
    let mut progress = Progress::default();
    let loaded = Libfabric::load(library);
    let described =
        loaded.as_ref().map(|lib| (canonical(&lib.path).display().to_string(), lib.version));
    progress.library = Some(described.map_err(Clone::clone));
    report(&progress)?;
    let Ok(libfabric) = loaded else { return Ok(()) };

    let found = plugin.cloned().map_or_else(|| find_plugin(&libfabric.path), Ok);
    progress.plugin = Some(found.and_then(|path| {
        authkey_probe::try_plugin(&path).map_err(|why| (why, REINSTALL.into()))?;
        Ok(path.display().to_string())
    }));
    report(&progress)?;

    progress.registered = Some(libfabric.provider(PROVIDER).ok_or(()));
    report(&progress)?;

    let offers = libfabric.offers(PROVIDER);
    progress.core = Some(Core {
        has_rdm: offers.iter().any(|offer| offer.is_rdm),
        is_rdma: offers.iter().any(|offer| offer.is_rdma),
        domains: offers.into_iter().map(|offer| offer.domain).collect(),
    });
    report(&progress)
}

fn canonical(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

fn find_plugin(library: &Path) -> Result<PathBuf, (String, String)> {
    let folders: Vec<_> = match env::var_os("FI_PROVIDER_PATH") {
        Some(list) => {
            env::split_paths(OsStr::from_bytes(split_order_mark(list.as_bytes()).1)).collect()
        }
        None => vec![canonical(library).with_file_name("libfabric")],
    };
    let found = folders.iter().map(|folder| folder.join(FILE)).find(|path| path.exists());
    found.ok_or_else(|| {
        let fix = match plugin::folder() {
            Ok(folder) => format!("add {} to FI_PROVIDER_PATH", folder.display()),
            Err(_) => "install authkey, and add the plugin's folder to FI_PROVIDER_PATH".into(),
        };
        (format!("{FILE} is in none of libfabric's folders, {folders:?}"), fix)
    })
}

/// Tries `library`, or else the libfabric that the loader finds.
pub fn check(library: Option<&Path>, context: Context, runner: &Runner) -> Vec<Finding> {
    let mut findings = Vec::new();
    let (Ok(last) | Err(last)) =
        match command(library.unwrap_or("libfabric.so.1".as_ref()), context) {
            Ok(mut command) => interpret(&runner.run(&mut command), &mut findings),
            Err(error) => Err(Finding::from_error("plugin", error, REINSTALL)),
        };
    findings.push(last);
    findings
}

/// The `LD_LIBRARY_PATH` for a child that loads `library`. As in a rank, the OpenSSL beside that must
/// come first, and not the one that this program is linked with.
pub fn library_path(library: &Path) -> Option<OsString> {
    let folder = library.parent().filter(|folder| folder.is_absolute())?;
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let others = env::split_paths(&others).filter(|other| !other.as_os_str().is_empty());
    env::join_paths(others.chain([folder.into()])).ok()
}

fn command(library: &Path, context: Context) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["doctor", "--probe-fabric"]).arg(library);
    command.envs(library_path(library).map(|path| ("LD_LIBRARY_PATH", path)));
    if context == Context::Shell {
        let folder = plugin::folder()?;
        let mut environment = run_environment();
        environment.add_plugin(&folder)?;
        environment.apply(command.arg(folder.join(FILE)));
    }
    // A wrong FI_PROVIDER has a finding of its own.
    command.env("FI_PROVIDER", PROVIDER).env_remove("FI_LOG_LEVEL");
    Ok(command)
}

/// Adds the steps that went well to `passed`, and gives the last finding.
fn interpret(output: &Output, passed: &mut Vec<Finding>) -> Result<Finding, Finding> {
    let last = output.stdout.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    let progress: Progress = last.unwrap_or_default();
    let stopped = |check, step: &str, fix: &str| {
        let how = output.failure.as_deref().unwrap_or("ended early");
        Finding::problem(check, format_args!("a process that {step} {how}"), fix)
    };

    let install = "install libfabric 1.17 or later, such as Debian's libfabric1, or add its folder \
                   to LD_LIBRARY_PATH";
    let (library, version @ (major, minor)) = progress
        .library
        .ok_or_else(|| stopped("libfabric", "loads libfabric", install))?
        .map_err(|why| Finding::problem("libfabric", why, install))?;
    let library = format!("version {major}.{minor}, {library}");
    if version < MIN_VERSION {
        return Err(Finding::problem("libfabric", format_args!("{library}, is too old"), install));
    }
    passed.push(Finding::ok("libfabric", library));

    let loaded = progress.plugin.ok_or_else(|| stopped("plugin", "loads the plugin", REINSTALL))?;
    let path = loaded.map_err(|(why, fix)| Finding::problem("plugin", why, fix))?;
    let log = "see what `FI_LOG_LEVEL=debug fi_info -l` says last, and take any broken plugin out \
               of FI_PROVIDER_PATH";
    let (major, minor) = progress
        .registered
        .ok_or_else(|| stopped("plugin", "starts libfabric's providers", log))?
        .map_err(|()| {
            let fix = "add its folder to FI_PROVIDER_PATH; if it is there, install authkey again, \
                       and use a libfabric that was built to load plugins";
            Finding::problem("plugin", format_args!("libfabric does not take up {path}"), fix)
        })?;
    let release = format!("{major}.{minor}");
    let ours = env!("CARGO_PKG_VERSION");
    passed.push(if ours.starts_with(&format!("{release}.")) {
        Finding::ok("plugin", format_args!("version {release}, {path}"))
    } else {
        let detail = format!("{path} is version {release}, but this program is {ours}");
        Finding::warning("plugin", detail, "install both from one release")
    });

    let another = "name another core in FI_AUTHKEY_CORE, such as tcp";
    let core = progress.core.ok_or_else(|| stopped("core", "lists the endpoints", another))?;
    Ok(check_core(&core, output.last_message()))
}

fn check_core(core: &Core, message: Option<&str>) -> Finding {
    if core.domains.is_empty() {
        return Finding::from_error(
            "core",
            message.unwrap_or("neither verbs nor tcp offers an endpoint"),
            "bring up a network interface, and check FI_TCP_IFACE and FI_VERBS_IFACE",
        );
    }
    let named = var("FI_AUTHKEY_CORE");
    let name = named.as_deref().unwrap_or(if core.is_rdma { "verbs" } else { "tcp" });
    let found = format!("{name}, on {}", join(&core.domains, ", "));
    let unused = adapters::unused(adapters::CLASSES.as_ref(), core.is_rdma);
    if !core.has_rdm {
        let detail = format!("{found}, offers no FI_EP_RDM, which MPI needs");
        Finding::problem("core", detail, "use a libfabric that has ofi_rxm")
    } else if let Some(adapter) = unused.filter(|_| named.is_none()) {
        let fix = format!("{}; or set FI_AUTHKEY_CORE={name}", adapter.remedy());
        Finding::warning("core", format_args!("{found}, since {adapter}"), fix)
    } else {
        Finding::ok("core", found)
    }
}
