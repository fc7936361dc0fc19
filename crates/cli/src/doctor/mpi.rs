//! Whether an MPI library would bypass the provider, and which libfabric it loads.

mod installation;
mod intel;
mod mpich;
mod open_mpi;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::installation::{Bypass, Installation};
use super::context::Context;
use super::finding::Finding;
use super::runner::Runner;
use super::trial::Mpi;

/// How to find out what can't be told without running a job.
const TRY_A_JOB: &str =
    "run a short job under `authkey run`, which fails if nothing used the provider";

#[derive(Clone, Copy)]
enum Family {
    OpenMpi,
    /// This includes MVAPICH.
    Mpich,
    Intel,
}

/// What was found out about a program or a launcher.
#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// The libfabric that the program or its MPI would load.
    pub libfabric: Option<PathBuf>,
    pub mpi: Option<Mpi>,
}

pub fn check(program: Option<&Path>, context: Context, runner: &Runner) -> Report {
    let mut report = Report::default();
    if let Err(finding) = fill(&mut report, program, context, runner) {
        report.findings.push(finding);
    }
    report
}

/// The error is a finding after which nothing more can be checked.
fn fill(
    report: &mut Report,
    program: Option<&Path>,
    context: Context,
    runner: &Runner,
) -> Result<(), Finding> {
    let path = find_program(program)?;
    let libraries = Libraries::of(&path, runner)?;
    report.libfabric = libraries.find("libfabric.so");
    let Some((family, tool)) = identify(&path, &libraries) else {
        if report.libfabric.is_some() && libraries.find("libmpi").is_none() {
            return Err(Finding::ok("mpi", format!("{} calls libfabric itself", path.display())));
        }
        let detail = format!("{path:?} leads to none of ompi_info, mpichversion and impi_info");
        return Err(Finding::warning("mpi", detail, TRY_A_JOB));
    };
    let installation = match family {
        Family::OpenMpi => open_mpi::describe(&tool, context, runner),
        Family::Mpich => mpich::describe(&tool, context, runner),
        Family::Intel => Ok(intel::describe(&tool, context)),
    };
    let installation = installation
        .map_err(|why| Finding::warning("mpi", format!("{tool:?} {why}"), TRY_A_JOB))?;
    match find_libfabric(&installation, report.libfabric.clone(), runner) {
        Ok(library) => {
            report.libfabric = Some(library);
            report.findings = check_settings(&installation, context);
        }
        Err(finding) => report.findings.push(finding),
    }

    let Installation { name, library, .. } = installation;
    let linked_with_tool = || Libraries::of(&tool, runner).ok()?.find("libmpi");
    let library = libraries.find("libmpi").or(library).or_else(linked_with_tool);
    let Some((launcher, library)) = find_launcher(family, &tool).zip(library) else {
        let detail = format!("{name} has no launcher or library beside {tool:?} to try");
        return Err(Finding::warning("ranks", detail, TRY_A_JOB));
    };
    report.mpi = Some(Mpi { name, launcher, library });
    Ok(())
}

fn find_program(program: Option<&Path>) -> Result<PathBuf, Finding> {
    if let Some(program) = program {
        let detail = format!("there is no program {program:?}");
        return locate(program).ok_or(Finding::problem("mpi", detail, "name one by its path"));
    }
    let launcher = ["mpirun", "mpiexec"].into_iter().find_map(|name| locate(name.as_ref()));
    let fix = "load your MPI's module, or run `authkey doctor PROGRAM`";
    launcher.ok_or(Finding::warning("mpi", "there is no mpirun on PATH", fix))
}

fn find_launcher(family: Family, tool: &Path) -> Option<PathBuf> {
    // On Debian, mpirun and mpiexec may be either family's.
    let names = match family {
        Family::OpenMpi => ["mpirun.openmpi", "mpirun"],
        Family::Mpich | Family::Intel => ["mpiexec.hydra", "mpiexec"],
    };
    names.iter().map(|name| tool.with_file_name(name)).find(|path| path.is_file())
}

/// `linked` is the libfabric that the user's program is linked with.
fn find_libfabric(
    Installation { name, unsupported, libfabric_user, libfabric, .. }: &Installation,
    linked: Option<PathBuf>,
    runner: &Runner,
) -> Result<PathBuf, Finding> {
    if let Some((why, fix)) = unsupported {
        let detail = format!("{name} {why}, so it can't use the provider");
        return Err(Finding::problem("mpi", detail, fix));
    }
    if let Some(library) = libfabric.clone().or(linked) {
        return Ok(library);
    }
    Libraries::of(libfabric_user, runner)?.find("libfabric.so").ok_or_else(|| {
        let detail = format!("{name} has a libfabric built in, which can't use the plugin");
        let fix = "build it against a shared libfabric: --with-libfabric=DIR for MPICH, \
                   --with-ofi=DIR for Open MPI";
        Finding::problem("mpi", detail, fix)
    })
}

fn check_settings(
    Installation { name, bypasses, .. }: &Installation,
    context: Context,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for Bypass { variable, forced, value } in bypasses {
        let fix = if context.var(variable).as_deref() == Some(forced) {
            "remove what overrides the variable: a line in openmpi-mca-params-override.conf, or a \
             synonym; `ompi_info --all` says which"
        } else {
            &format!("export {variable}={forced}, and find what changes it")
        };
        let value = value.as_ref().map_or("not set".into(), |value| format!("{value:?}"));
        let detail =
            format!("{name} may bypass the provider or fail on it, since {variable} is {value}");
        findings.push(Finding::problem("mpi", detail, fix));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("mpi", format_args!("{name} is held to the provider")));
    }
    findings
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
    // The library may be as deep as Debian's /usr/lib/TRIPLET/openmpi/lib.
    let folders: Vec<_> = match libraries.find("libmpi") {
        Some(library) => library.ancestors().skip(2).take(4).map(|top| top.join("bin")).collect(),
        None => vec![program.parent()?.into()],
    };
    for folder in folders {
        for &family in families {
            let tool = folder.join(match family {
                Family::OpenMpi => "ompi_info",
                Family::Mpich => "mpichversion",
                Family::Intel => "impi_info",
            });
            if tool.is_file() {
                return Some((family, tool));
            }
        }
    }
    None
}

/// The shared libraries that the loader would give a file, by name.
struct Libraries(Vec<(String, PathBuf)>);

impl Libraries {
    fn of(file: &Path, runner: &Runner) -> Result<Self, Finding> {
        let output = runner.run(Command::new("ldd").arg(file).env("LC_ALL", "C"));
        // ldd exits with an error for a script or a static program, which have none.
        if let Some(why) = output.failure.filter(|_| !output.has_exited) {
            return Err(Finding::warning("mpi", format_args!("ldd {why} for {file:?}"), TRY_A_JOB));
        }
        let mut libraries = Vec::new();
        for (name, target) in
            output.stdout.lines().filter_map(|line| line.trim().split_once(" => "))
        {
            let Some((path, _)) = target.rsplit_once(" (") else {
                let detail = format!("{file:?} needs {name}, which the loader can't find");
                let fix = "load your MPI's module, or add that library's folder to LD_LIBRARY_PATH";
                return Err(Finding::problem("mpi", detail, fix));
            };
            libraries.push((name.into(), Path::new(path).canonicalize().unwrap_or(path.into())));
        }
        Ok(Self(libraries))
    }

    fn find(&self, prefix: &str) -> Option<PathBuf> {
        self.0.iter().find(|(name, _)| name.starts_with(prefix)).map(|(_, path)| path.clone())
    }
}
