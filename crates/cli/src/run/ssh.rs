//! Starts a job's other hosts.
//!
//! Launchers are given `authkey-ssh` in place of ssh. That runs their daemon under an `authkey run` of
//! the same job, and collects its [report](super::report).

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow};
use authkey_io::host;
use serde::{Deserialize, Serialize};

use super::report;
use crate::environment::{Environment, open_mpi, providers};
use crate::input::var;

/// Names the private folder of the run that an `authkey-ssh` belongs to.
const FOLDER_VARIABLE: &str = "AUTHKEY_RUN_FOLDER";
/// Names the program to run instead of ssh, with any options.
const PROGRAM_VARIABLE: &str = "AUTHKEY_SSH";
const OPEN_MPI_SSH: [&str; 2] = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"];
const HYDRA_SSH: [&str; 2] = ["HYDRA_LAUNCHER_EXEC", "I_MPI_HYDRA_BOOTSTRAP_EXEC"];
/// Where one of these is set, launchers start their daemons through the scheduler.
const SCHEDULERS: [&str; 5] =
    ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "LOADL_STEP_ID"];
/// ssh's options that take a value.
const VALUED_OPTIONS: &[u8] = b"BbcDEeFIiJLlmOoPpQRSWw";

/// What a run leaves for its `authkey-ssh`s.
#[derive(Deserialize, Serialize)]
struct Plan {
    /// The words in front of a daemon's command.
    prefix: Vec<OsString>,
    /// The user's own choices of ssh, which the launchers' variables held.
    open_mpi_agent: Option<String>,
    hydra_agent: Option<String>,
}

/// Has launchers start their daemons as hosts of this job, with the `options` of `authkey run`.
pub fn install_wrapper(
    environment: &mut Environment,
    private: &Path,
    home: Option<&Path>,
    options: Vec<String>,
) -> Result<()> {
    let authkey = env::current_exe()?;
    let wrapper = authkey.with_file_name("authkey-ssh");
    // Open MPI splits the name at these, and aborts even a job of one host if that names no program.
    let is_usable =
        wrapper.exists() && !wrapper.as_os_str().as_bytes().iter().any(|c| b" :".contains(c));
    if !is_usable || SCHEDULERS.iter().any(|name| var(name).is_some()) {
        return Ok(());
    }
    let variables = env::vars_os().filter(|(name, _)| is_passed_on(&name.to_string_lossy()));
    let home = home.map(|home| ("AUTHKEY_HOME".into(), home.into()));
    let mut prefix = vec![OsString::from("env")];
    for (name, value) in variables.chain(home) {
        prefix.push(OsString::from_iter([name, "=".into(), value]));
    }
    prefix.extend([authkey.into(), "run".into()]);
    prefix.extend(options.into_iter().map(Into::into));

    let chosen = |names: [&str; 2]| {
        names.into_iter().filter_map(var).find(|agent| !agent.ends_with("/authkey-ssh"))
    };
    let plan =
        Plan { prefix, open_mpi_agent: chosen(OPEN_MPI_SSH), hydra_agent: chosen(HYDRA_SSH) };
    fs::write(private.join("ssh.json"), serde_json::to_vec(&plan)?)
        .map_err(|error| anyhow!("cannot write in {private:?}: {error}; set TMPDIR"))?;

    environment.set(FOLDER_VARIABLE, Some(private));
    let hydra_uses_ssh = ["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"]
        .iter()
        .all(|name| matches!(var(name).as_deref(), None | Some("ssh" | "rsh")));
    for name in OPEN_MPI_SSH.iter().chain(HYDRA_SSH.iter().filter(|_| hydra_uses_ssh)) {
        environment.set(name, Some(&wrapper));
    }
    // A daemon that detached would outlive its host's agent. Each ssh then lasts as long as the job, so
    // Open MPI must not wait for one to end before it starts another.
    for name in ["OMPI_MCA_orte_leave_session_attached", "PRTE_MCA_prte_leave_session_attached"] {
        environment.set(name, Some("1"));
    }
    for name in ["OMPI_MCA_plm_rsh_num_concurrent", "PRTE_MCA_plm_ssh_num_concurrent"] {
        environment.set(name, Some("65536"));
    }
    Ok(())
}

/// Whether a variable of the user's goes to the other hosts: the settings that all ranks must agree on.
fn is_passed_on(name: &str) -> bool {
    let is_per_host = name.starts_with("FI_AUTHKEY_") && name != "FI_AUTHKEY_CORE";
    (name.starts_with("FI_") && !is_per_host)
        || [PROGRAM_VARIABLE, providers::ALLOW_VARIABLE].contains(&name)
}

/// `authkey ssh`: takes ssh's arguments, and gives its status.
pub fn wrapper(words: Vec<OsString>) -> Result<u8> {
    // Hydra copies the variable to other hosts, where anyone may have made a folder of that name.
    let is_private = |folder: &PathBuf| {
        fs::symlink_metadata(folder).is_ok_and(|info| {
            info.is_dir() && info.uid() == host::uid() && info.mode() & 0o077 == 0
        })
    };
    let outside = "only a launcher under `authkey run` can use authkey-ssh";
    let folder =
        env::var_os(FOLDER_VARIABLE).map(PathBuf::from).filter(is_private).context(outside)?;
    let plan = fs::read(folder.join("ssh.json")).context(outside)?;
    let plan: Plan = serde_json::from_slice(&plan)?;
    let program = program(&plan);
    let mut ssh = Command::new(&program[0]);
    ssh.args(&program[1..]);
    let cannot_run = |error| {
        anyhow!("cannot run {:?}: {error}; install it, or set {PROGRAM_VARIABLE}", program[0])
    };
    let Some(host) = host_position(&words).filter(|host| host + 1 < words.len()) else {
        return Err(cannot_run(ssh.args(words).exec()));
    };
    ssh.args(&words[..=host]).arg(remote_command(&plan.prefix, &words[host + 1..]));

    let lock = report::create_file(&folder, &words[host])?;
    let mut child = ssh.stderr(Stdio::piped()).spawn().map_err(cannot_run)?;
    let stderr = child.stderr.take().expect("it is piped");
    let (sender, finished) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(report::extract(stderr, lock.file())))?;
    let status = child.wait()?;
    // A master connection that ssh has left behind may hold the stream open.
    let _ = finished.recv_timeout(report::LATE_REPORT_TIMEOUT);
    Ok(status.code().map_or(255, |code| code as u8))
}

/// The ssh that the launcher would have used, with its options.
fn program(plan: &Plan) -> Vec<String> {
    let launcher = fs::read_link(format!("/proc/{}/exe", parent_id())).unwrap_or_default();
    let is_open_mpi = launcher.file_name().is_some_and(|name| {
        ["orte", "prte"].iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    });
    let in_files = || {
        let files = [open_mpi::user_parameters(), open_mpi::site_parameters(&launcher)];
        let names = ["plm_rsh_agent", "plm_ssh_agent"];
        files.iter().find_map(|file| names.iter().find_map(|name| file.get(*name).cloned()))
    };
    let chosen = var(PROGRAM_VARIABLE).or_else(|| {
        if is_open_mpi {
            plan.open_mpi_agent.clone().or_else(in_files)
        } else {
            plan.hydra_agent.clone().or(var("HYDRA_LAUNCHER"))
        }
    });
    // Open MPI takes a list, such as "ssh : rsh". It turns X11 forwarding off only for ssh by name.
    let first =
        chosen.iter().flat_map(|list| list.split(':')).find(|entry| !entry.trim().is_empty());
    match first.map(|words| words.split_whitespace().map(String::from).collect::<Vec<_>>()) {
        Some(words) if words != ["ssh"] => words,
        _ => vec!["ssh".into(), "-x".into()],
    }
}

/// Which of ssh's arguments is the host.
fn host_position(words: &[OsString]) -> Option<usize> {
    let mut position = 0;
    while let Some(letters) = words.get(position)?.as_bytes().strip_prefix(b"-") {
        // A value follows its letter at once, or else is the next word.
        let valued = letters.iter().position(|letter| VALUED_OPTIONS.contains(letter));
        position += if valued.is_some_and(|at| at + 1 == letters.len()) { 2 } else { 1 };
    }
    Some(position)
}

/// ssh joins a command's words, and the user's shell splits them again: so does the inner shell here.
fn remote_command(prefix: &[OsString], words: &[OsString]) -> OsString {
    let command = words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>().join(&b' ');
    let mut parts: Vec<_> = prefix.iter().map(|word| quote(word.as_bytes())).collect();
    parts.extend([br#"-- "$SHELL" -c"#.to_vec(), quote(&command)]);
    OsString::from_vec(parts.join(&b' '))
}

/// Keeps that inner shell from reading its start-up file again, which could undo the job's settings.
pub fn skip_startup_file(command: &mut Vec<OsString>) {
    let option = match Path::new(&command[0]).file_name().and_then(|name| name.to_str()) {
        Some("bash") => "--norc",
        Some("zsh" | "csh" | "tcsh") => "-f",
        _ => return,
    };
    command.insert(1, option.into());
}

/// One word, for sh and csh alike. csh expands `!` even between quotes.
fn quote(word: &[u8]) -> Vec<u8> {
    let mut quoted = vec![b'\''];
    for byte in word {
        match byte {
            b'\'' | b'!' => quoted.extend([b'\'', b'\\', *byte, b'\'']),
            _ => quoted.push(*byte),
        }
    }
    quoted.push(b'\'');
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn the_host_follows_the_options_and_their_values() {
        for (line, position) in [
            ("b orted", Some(0)),
            ("-x -q b proxy -p 1", Some(2)),
            ("-p 22 -oBatchMode=yes -xl me b orted", Some(5)),
            ("-V", None),
        ] {
            assert_eq!(host_position(&words(line)), position, "{line}");
        }
    }

    #[test]
    fn the_prefix_stays_text_and_the_command_is_split_once() {
        let special = "a'b\"; $(exit 1) `x` !! \n\\";
        let prefix = ["sh", "-c", r#"printf %s "$0"; shift; "$@""#, special].map(OsString::from);
        let command = remote_command(&prefix, &words("printf '<%s>' \"it's here\" $((1+1))"));
        let output = Command::new("sh").arg("-c").arg(command).env("SHELL", "sh").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{special}<it's here><2>"));
    }
}
