//! The programs of `examples/`, run as its README runs them.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use authkey_audit::{Event, Record};
use authkey_io::host;
use authkey_proto::{DenyReason, Method};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::support::*;

/// The words that a server prints for a client.
#[derive(Clone)]
struct Ticket {
    key: String,
    address: String,
    region: String,
}

impl Ticket {
    fn words(&self) -> Vec<&str> {
        [&self.key, &self.address, &self.region].iter().flat_map(|part| part.split(' ')).collect()
    }

    /// The key's name in the audit trail.
    fn key_id(&self) -> String {
        format!("shared-{}", &self.key.rsplit('-').next().unwrap()[..12])
    }
}

fn example(job: &Job, library: Library, name: &str, arguments: &[&str]) -> Command {
    let mut command = job.command(program(&format!("examples/{name}")));
    library.select(&mut command).args(arguments);
    command
}

/// An example in the background.
struct Running {
    child: Child,
    /// Its stdout and its stderr.
    output: [NamedTempFile; 2],
}

impl Running {
    fn start(mut command: Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.reopen().unwrap());
        let child = command.stdin(Stdio::piped()).stdout(stdout).stderr(stderr).spawn().unwrap();
        Self { child, output }
    }

    fn tell(&self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    fn so_far(&mut self) -> Ran {
        let code = self.child.try_wait().unwrap().map(|status| status.code().unwrap_or(-1));
        let [stdout, stderr] = self.output.each_ref().map(|file| fs::read_to_string(file).unwrap());
        Ran { code, stdout, stderr }
    }

    /// Waits until `find` finds something in its stdout.
    #[track_caller]
    fn until<T>(&mut self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let mut found = None;
        eventually(what, || {
            let ran = self.so_far();
            found = find(&ran.stdout);
            assert!(found.is_some() || ran.code.is_none(), "ended without {what}: {ran:?}");
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits for a line that starts with `prefix`, and gives the rest of it.
    #[track_caller]
    fn line(&mut self, prefix: &str) -> String {
        self.until(prefix, |stdout| after(prefix, stdout).first().map(|rest| rest.to_string()))
    }

    #[track_caller]
    fn ticket(&mut self, job: &str) -> Ticket {
        let line = self.line(&format!("ticket for {job}: "));
        let words: Vec<_> = line.split(' ').collect();
        Ticket {
            key: words[0].into(),
            address: words[1..3].join(" "),
            region: words[3..].join(" "),
        }
    }

    /// Closes the example's input, and waits for it to exit.
    #[track_caller]
    fn finish(mut self) -> Ran {
        self.child.stdin = None;
        eventually("the example exits", || self.child.try_wait().unwrap().is_some());
        self.so_far()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // `authkey run` passes this signal on.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        reap(&mut self.child);
    }
}

/// The rest of each whole line that starts with `prefix`.
fn after<'a>(prefix: &str, text: &'a str) -> Vec<&'a str> {
    let lines = text.split_inclusive('\n');
    lines.filter_map(|line| line.strip_prefix(prefix)?.strip_suffix('\n')).collect()
}

/// The step and the heat in each of a viewer's frames.
fn frames(stdout: &str) -> Vec<(u64, &str)> {
    let split = after("step ", stdout).into_iter().map(|frame| frame.split_once(": ").unwrap());
    split.map(|(step, heat)| (step.parse().unwrap(), heat)).collect()
}

/// The peer's job and the key in each of `job`'s records of `event`, which must be under `tpm`.
fn audited(job: &Job, event: Event) -> Vec<(String, String)> {
    let describe = |record: Record| {
        assert_eq!(record.method, Some(Method::Tpm), "{record:?}");
        (record.peer_job.unwrap().to_string(), record.key_id.unwrap())
    };
    job.records(event).into_iter().map(describe).collect()
}

#[track_caller]
fn assert_fails(ran: Ran, causes: &[&str]) {
    let has_cause = causes.iter().any(|cause| ran.stderr.contains(cause));
    assert!(ran.code == Some(1) && ran.stdout.is_empty() && has_cause, "{ran:?}");
}

fn each_client_reaches_only_its_own_note(library: Library) {
    let site = Site::new();
    let [store, alpha, beta] = ["store", "alpha", "beta"].map(|name| site.job(name));
    let mut server =
        Running::start(example(&store, library, "server", &[&address(), "alpha", "beta"]));
    let (alphas, betas) = (server.ticket("alpha"), server.ticket("beta"));
    let client = |job: &Job, ticket: &Ticket, text: &[&str]| {
        Running::start(example(job, library, "client", &[&ticket.words(), text].concat())).finish()
    };

    assert_eq!(client(&alpha, &alphas, &["first"]).succeeded().stdout, "my note: first\n");
    assert_eq!(server.line("note of alpha: "), "first");

    // Beta has all of alpha's ticket, and then uses only the address, and then only the rkey.
    assert_fails(client(&beta, &alphas, &["stolen"]), &["fi_endpoint: Required key not available"]);
    beta.await_denial(DenyReason::NotListed);
    let with_own_key = Ticket { key: betas.key.clone(), ..alphas.clone() };
    assert_fails(client(&beta, &with_own_key, &["stolen"]), &["connecting: Permission denied"]);
    let with_own_listener = Ticket { region: alphas.region.clone(), ..betas.clone() };
    // On tcp a write completes once it is sent, so a later step may be the one to fail.
    let steps = ["writing: ", "fi_send: ", "sending: ", "fi_read: ", "reading: "];
    assert_fails(client(&beta, &with_own_listener, &["stolen"]), &steps);

    assert_eq!(client(&beta, &betas, &["second"]).succeeded().stdout, "my note: second\n");
    assert_eq!(server.line("note of beta: "), "second");
    assert_eq!(client(&alpha, &alphas, &[]).succeeded().stdout, "my note: first\n");

    let stdout = server.finish().succeeded().stdout;
    let calls = [("alpha", &alphas), ("beta", &betas), ("beta", &betas), ("alpha", &alphas)];
    let (uid, node) = (store.records(Event::Open)[0].uid, host::node_name());
    assert_eq!(
        after("call for ", &stdout),
        calls.map(|(job, _)| format!("{job}: method tpm, job {job}, uid {uid}, node {node}"))
    );
    assert_ne!(alphas.key_id(), betas.key_id());
    assert_eq!(
        audited(&store, Event::Allow),
        calls.map(|(job, ticket)| (job.to_owned(), ticket.key_id()))
    );
    assert_eq!(store.records(Event::KeyRevoke).len(), 2);
}

fn a_revoked_viewer_is_cut_off_and_the_rest_goes_on(library: Library) {
    let site = Site::new();
    let [heat, partner, staff] = ["heat", "partner", "staff"].map(|name| site.job(name));
    let mut simulation = Running::start(example(&heat, library, "simulation", &[&address()]));
    let mut attach = |job: &Job, name: &str| {
        simulation.tell(&format!("allow {name}"));
        let ticket = simulation.ticket(name);
        let mut viewer = Running::start(example(job, library, "viewer", &ticket.words()));
        viewer.until("a change of state", |stdout| {
            frames(stdout).windows(2).find(|two| two[0].0 < two[1].0 && two[0].1 != two[1].1)?;
            Some(())
        });
        (viewer, ticket)
    };
    let ((leaving, ticket), (mut staying, _)) =
        (attach(&partner, "partner"), attach(&staff, "staff"));

    simulation.tell("revoke partner");
    let cut = simulation.line("cut off partner at step ");
    let cut_at: u64 = cut.strip_suffix(": key_revoked").expect(&cut).parse().unwrap();
    let seen = leaving.finish().succeeded().stdout;
    assert!(seen.ends_with("\ncut off: key_revoked\n"), "{seen}");
    staying.until("two frames after the cut", |stdout| {
        frames(stdout).iter().filter(|(step, _)| *step > cut_at).nth(1).map(drop)
    });

    let with_key = |job: &str| (job.to_owned(), ticket.key_id());
    assert_eq!(audited(&heat, Event::Allow), ["partner", "staff"].map(with_key));
    eventually("the cut is audited", || !heat.records(Event::Cut).is_empty());
    assert_eq!(audited(&heat, Event::Cut), [with_key("partner")]);
    assert_eq!(audited(&partner, Event::Cut), [with_key("heat")]);
    assert_eq!(staff.records(Event::Cut), []);

    // The simulation ends its key as it finishes.
    simulation.finish().succeeded();
    assert_eq!(after("cut off: ", &staying.finish().succeeded().stdout), ["key_revoked"]);
}

#[test]
fn server_on_libfabric_1_17() {
    each_client_reaches_only_its_own_note(Library::V1_17);
}

#[test]
fn server_on_libfabric_2_6() {
    each_client_reaches_only_its_own_note(Library::V2_6);
}

#[test]
fn viewer_on_libfabric_1_17() {
    a_revoked_viewer_is_cut_off_and_the_rest_goes_on(Library::V1_17);
}

#[test]
fn viewer_on_libfabric_2_6() {
    a_revoked_viewer_is_cut_off_and_the_rest_goes_on(Library::V2_6);
}
