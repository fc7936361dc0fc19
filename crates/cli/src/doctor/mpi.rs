//! Whether an MPI library would bypass the provider, and which libfabric it loads.

mod intel;
mod mpich;
mod open_mpi;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::bounded::Failure;
use super::trial::Mpi;
use super::{Bounds, Finding, Setting};

/// How to find out what can't be told without running a job.
const TRY_IT: &str =
    "run a short job under `authkey run`, which fails if nothing used the provider";

const OVERRIDDEN: &str = "remove what overrides the variable: a line in \
                          openmpi-mca-params-override.conf, or a synonym; `ompi_info --all` says which";

#[derive(Clone, Copy)]
enum Family {
    OpenMpi,
    /// And MVAPICH.
    Mpich,
    Intel,
}

/// What a library's own tool says of it.
struct Build {
    name: String,
    /// Why it can't use libfabric at all, and how to build one that can.
    lack: Option<(String, &'static str)>,
    /// The file that calls libfabric.
    caller: PathBuf,
    /// The libfabric that it loads by its path, if it is not linked with one.
    libfabric: Option<PathBuf>,
    /// The MPI library itself, if the caller doesn't lead to it.
    library: Option<PathBuf>,
    /// The settings that would take traffic elsewhere.
    strays: Vec<Stray>,
}

struct Stray {
    variable: &'static str,
    pinned: &'static str,
    value: Option<String>,
}

/// What was found out about a program or a launcher.
pub struct Examined {
    pub findings: Vec<Finding>,
    /// The one that it or its MPI would load.
    pub libfabric: Option<PathBuf>,
    pub mpi: Option<Mpi>,
}

impl From<Finding> for Examined {
    fn from(finding: Finding) -> Self {
        Self { findings: vec![finding], libfabric: None, mpi: None }
    }
}

pub fn examine(program: Option<&Path>, setting: Setting, bounds: &Bounds) -> Examined {
    let default = || ["mpirun", "mpiexec"].into_iter().find_map(|name| locate(name.as_ref()));
    let path = match (program, program.map_or_else(default, locate)) {
        (_, Some(path)) => path,
        (Some(program), None) => {
            let detail = format!("there is no program {program:?}");
            return Finding::problem("mpi", detail, "name one by its path").into();
        }
        (None, None) => {
            let fix = "load your MPI's module, or run `authkey doctor PROGRAM`";
            return Finding::warning("mpi", "there is no mpirun on PATH", fix).into();
        }
    };
    let libraries = match Libraries::of(&path, bounds) {
        Ok(libraries) => libraries,
        Err(finding) => return finding.into(),
    };
    let own = libraries.find("libfabric.so");
    let Some((family, tool)) = identify(&path, &libraries) else {
        let finding = match own.is_some() && libraries.find("libmpi").is_none() {
            true => Finding::ok("mpi", format_args!("{} calls libfabric itself", path.display())),
            false => {
                let detail =
                    format!("{path:?} leads to none of ompi_info, mpichversion and impi_info");
                Finding::warning("mpi", detail, TRY_IT)
            }
        };
        return Examined { libfabric: own, ..finding.into() };
    };
    let build = match family {
        Family::OpenMpi => open_mpi::describe(&tool, setting, bounds),
        Family::Mpich => mpich::describe(&tool, setting, bounds),
        Family::Intel => Ok(intel::describe(&tool, setting)),
    };
    match build {
        Ok(build) => {
            let mpi = runnable(family, &tool, &build, libraries.find("libmpi"), bounds);
            let mut examined = judge(build, own, setting, bounds);
            match mpi {
                Ok(mpi) => examined.mpi = Some(mpi),
                Err(finding) => examined.findings.push(finding),
            }
            examined
        }
        Err(why) => Examined {
            libfabric: own,
            ..Finding::warning("mpi", format_args!("{tool:?} {why}"), TRY_IT).into()
        },
    }
}

/// The launcher beside `tool`, and the library: the one `linked` with the user's program, if any.
fn runnable(
    family: Family,
    tool: &Path,
    build: &Build,
    linked: Option<PathBuf>,
    bounds: &Bounds,
) -> Result<Mpi, Finding> {
    // On Debian, mpirun and mpiexec may be either family's.
    let names: &[_] = match family {
        Family::OpenMpi => &["mpirun.openmpi", "mpirun"],
        Family::Mpich | Family::Intel => &["mpiexec.hydra", "mpiexec"],
    };
    let launcher = names.iter().map(|name| tool.with_file_name(name)).find(|it| it.is_file());
    let of_tool = || Libraries::of(tool, bounds).ok()?.find("libmpi");
    let library = linked.or(build.library.clone()).or_else(of_tool);
    let (launcher, library) = launcher.zip(library).ok_or_else(|| {
        let detail = format!("{} has no launcher or library beside {tool:?} to try", build.name);
        Finding::warning("ranks", detail, TRY_IT)
    })?;
    Ok(Mpi { name: build.name.clone(), launcher, library })
}

fn judge(
    Build { name, lack, caller, libfabric, strays, .. }: Build,
    own: Option<PathBuf>,
    setting: Setting,
    bounds: &Bounds,
) -> Examined {
    if let Some((lack, fix)) = lack {
        let detail = format!("{name} {lack}, so it can't use the provider");
        return Examined { libfabric: own, ..Finding::problem("mpi", detail, fix).into() };
    }
    let linked = || Libraries::of(&caller, bounds).map(|libraries| libraries.find("libfabric.so"));
    let library = match libfabric.or(own).map_or_else(linked, |own| Ok(Some(own))) {
        Ok(Some(library)) => library,
        Ok(None) => {
            let detail = format!("{name} has a libfabric built in, which can't use the plugin");
            let fix = "build it against a shared libfabric: --with-libfabric=DIR for MPICH, \
                       --with-ofi=DIR for Open MPI";
            return Finding::problem("mpi", detail, fix).into();
        }
        Err(finding) => return finding.into(),
    };
    let stray = |Stray { variable, pinned, value }| {
        let fix = match setting.var(variable).as_deref() == Some(pinned) {
            true => OVERRIDDEN.into(),
            false => format!("export {variable}={pinned}, and find what changes it"),
        };
        let value = value.map_or("not set".into(), |value| format!("{value:?}"));
        let detail =
            format!("{name} may bypass the provider or fail on it, since {variable} is {value}");
        Finding::problem("mpi", detail, fix)
    };
    let mut findings: Vec<_> = strays.into_iter().map(stray).collect();
    if findings.is_empty() {
        findings.push(Finding::ok("mpi", format_args!("{name} is held to the provider")));
    }
    Examined { findings, libfabric: Some(library), mpi: None }
}

/// The file that a shell would run, with every link followed.
fn locate(program: &Path) -> Option<PathBuf> {
    let folders: Vec<_> = match program.components().count() {
        1 => env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
        _ => Vec::new(),
    };
    let paths = folders.into_iter().map(|folder| folder.join(program)).chain([program.into()]);
    paths.filter(|path| path.is_file()).find_map(|path| path.canonicalize().ok())
}

/// The MPI that `program` belongs to, and the tool that describes it. Debian keeps both families'
/// tools in one folder, so a tool's presence decides last.
fn identify(program: &Path, libraries: &Libraries) -> Option<(Family, PathBuf)> {
    let name = program.file_name()?.to_string_lossy();
    let links = |names: &[&str]| names.iter().any(|name| libraries.find(name).is_some());
    let families: &[_] = if links(&["libopen-pal"]) {
        &[Family::OpenMpi]
    } else if links(&["libmpich", "libmpi.so.12"]) || name.starts_with("mpiexec.") {
        &[Family::Mpich, Family::Intel]
    } else if links(&["libmpi"]) || name == "mpirun" || name == "mpiexec" {
        &[Family::OpenMpi, Family::Mpich, Family::Intel]
    } else {
        return None;
    };
    // As deep as Debian's /usr/lib/TRIPLET/openmpi/lib.
    let folders: Vec<_> = match libraries.find("libmpi") {
        Some(library) => library.ancestors().skip(2).take(4).map(|it| it.join("bin")).collect(),
        None => vec![program.parent()?.into()],
    };
    let tools = folders.iter().flat_map(|folder| {
        families.iter().map(|family| match family {
            Family::OpenMpi => (*family, folder.join("ompi_info")),
            Family::Mpich => (*family, folder.join("mpichversion")),
            Family::Intel => (*family, folder.join("impi_info")),
        })
    });
    tools.into_iter().find(|(_, tool)| tool.is_file())
}

/// The shared libraries that the loader would give a file, by name.
struct Libraries(Vec<(String, PathBuf)>);

impl Libraries {
    fn of(file: &Path, bounds: &Bounds) -> Result<Self, Finding> {
        let output = bounds.run(Command::new("ldd").arg(file).env("LC_ALL", "C"));
        // It fails for a script or a static program, which have none.
        if let Some(why) = output.ending.err().filter(|why| !matches!(why, Failure::Status(_))) {
            return Err(Finding::warning("mpi", format_args!("ldd {why} for {file:?}"), TRY_IT));
        }
        let library = |(name, place): (&str, &str)| match place.rsplit_once(" (") {
            Some((path, _)) => {
                Ok((name.into(), Path::new(path).canonicalize().unwrap_or(path.into())))
            }
            None => Err(Finding::problem(
                "mpi",
                format_args!("{file:?} needs {name}, which the loader can't find"),
                "load your MPI's module, or add that library's folder to LD_LIBRARY_PATH",
            )),
        };
        let lines = output.stdout.lines().filter_map(|line| line.trim().split_once(" => "));
        lines.map(library).collect::<Result<_, _>>().map(Self)
    }

    fn find(&self, prefix: &str) -> Option<PathBuf> {
        self.0.iter().find(|(name, _)| name.starts_with(prefix)).map(|(_, path)| path.clone())
    }
}
