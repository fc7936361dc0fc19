//! A step of a host's wall clock ends no job, and revives no right.
//!
//! No real clock is set: each host's processes preload `tests/c/shifted-clock.c`.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, SystemTime};

use authkey_audit::Event;
use authkey_io::host;
use authkey_proto::DenyReason;
use authkey_tpm::{Swtpm, SwtpmState};

use crate::support::*;

const DAY: i64 = 24 * 60 * 60;
/// Each step is longer than a key lasts, and than the policy then remembers it.
const STEPS: [i64; 2] = [3 * DAY, -3 * DAY];
/// A grant's life and a cluster's lease, where a test waits for renewals.
const LIFETIME: Duration = Duration::from_secs(4);

/// One host's clocks.
struct Clocks(PathBuf);

impl Clocks {
    fn new(site: &Site) -> Self {
        let path = site.fresh("shifts");
        fs::write(&path, [0; 16]).unwrap();
        Self(path)
    }

    /// Puts the wall clock and the uptime this many seconds ahead of the real ones.
    fn shift(&self, wall: i64, uptime: i64) {
        let bytes = [wall.to_ne_bytes(), uptime.to_ne_bytes()].concat();
        File::options().write(true).open(&self.0).unwrap().write_all_at(&bytes, 0).unwrap();
    }

    fn step(&self, seconds: i64) {
        self.shift(seconds, 0);
    }

    fn job(&self, job: Job) -> Job {
        job.env("LD_PRELOAD", program("shifted-clock.so")).env("SHIFTED_CLOCK", &self.0)
    }

    fn authkey(&self, site: &Site, arguments: &[&str]) -> Command {
        let mut command = site.authkey(arguments);
        command.env("LD_PRELOAD", program("shifted-clock.so")).env("SHIFTED_CLOCK", &self.0);
        command
    }
}

/// A run of the job `name` whose default key is `key`, with short grants.
fn sharing(site: &Site, name: &str, key: &str) -> Job {
    let lifetime = format!("{}s", LIFETIME.as_secs());
    site.run(&["--job", name, "--key", key, "--grant-lifetime", &lifetime])
}

/// A command that runs its arguments on a host called `name`, which has a boot of its own.
fn another_host(site: &Site, name: &str) -> Vec<String> {
    let nodes = site.home().join("nodes");
    let tpm = nodes.join(host::node_name()).join("swtpm");
    if tpm.exists() {
        DirBuilder::new().mode(0o700).create(nodes.join(name)).unwrap();
        let mut copy = Command::new("cp");
        run(copy.args(["-r", "--preserve=mode"]).arg(tpm).arg(nodes.join(name))).succeeded();
    }
    let boot_id = site.fresh("boot_id");
    fs::write(&boot_id, name).unwrap();
    let mut words = vec!["unshare", "--uts", "--mount", "--propagation=private"];
    if host::uid() != 0 {
        words.extend(["--map-current-user", "--keep-caps"]);
    }
    let script = r#"hostname "$0" && mount -n --bind "$1" /proc/sys/kernel/random/boot_id &&
        shift && exec "$@""#;
    words.extend(["sh", "-c", script, name, boot_id.to_str().unwrap()]);
    words.into_iter().map(String::from).collect()
}

/// The provider confirms a new lease with its agent once, soon after the connection is made, in case
/// the wall clock was set meanwhile. A test of what happens later waits for that. Nothing outside
/// the process shows when it is done.
fn await_lease_confirmation() {
    thread::sleep(Duration::from_secs(1));
}

#[track_caller]
fn assert_does_not_start(job: &Job, reason: DenyReason) {
    let ran = run(&mut job.command("true"));
    assert!(ran.code == Some(125) && ran.stderr.contains(reason.cause()), "{ran:?}");
}

/// Whether `time`, in RFC 3339, is within an hour of `ahead` seconds from the real present.
fn is_about(time: &str, ahead: i64) -> bool {
    let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    let expected = seconds(SystemTime::now()).saturating_add_signed(ahead);
    seconds(humantime::parse_rfc3339(time).unwrap()).abs_diff(expected) < 3600
}

#[test]
fn jobs_on_one_host_outlive_a_step_and_can_still_be_revoked() {
    at_once(STEPS, |step| {
        let site = Site::new();
        let (clocks, key) = (Clocks::new(&site), site.shared_key(&["a", "b"]));
        let job = |name| clocks.job(sharing(&site, name, &key));
        let first_job = job("a");
        let mut first = first_job.peer(Stack::RDM);
        let [mut same_job, mut other_job] = ["a", "b"].map(|name| job(name).peer(Stack::RDM));
        same_job.assert_reaches(&mut first);
        other_job.assert_reaches(&mut first);

        clocks.step(step);
        thread::sleep(LIFETIME);
        same_job.assert_reaches(&mut first);
        other_job.assert_reaches(&mut first);
        other_job.assert_reaches(&mut same_job);
        job("a").peer(Stack::RDM).assert_reaches(&mut first);
        for peer in [&mut first, &mut same_job, &mut other_job] {
            peer.assert_uncut();
        }

        // People get their times by the wall clock.
        assert!(is_about(&first_job.records(Event::Allow).last().unwrap().time, step));
        let list = run(&mut clocks.authkey(&site, &["key", "list", "--json"])).succeeded();
        let list: serde_json::Value = serde_json::from_str(&list.stdout).unwrap();
        assert!(is_about(list[0]["expires"].as_str().unwrap(), step + DAY), "{list}");

        run(&mut clocks.authkey(&site, &["revoke", "--job", "b", "--expires", "1h"])).succeeded();
        first.await_cut(DenyReason::JobRevoked);
    });
}

#[test]
fn hosts_that_share_a_folder_outlive_a_step_of_some() {
    at_once(STEPS, |step| {
        let site = Site::new();
        let (clocks, key) = (Clocks::new(&site), site.shared_key(&["a", "b"]));
        let [other, late] = ["other", "late"].map(|name| another_host(&site, name));
        let here = |name| sharing(&site, name, &key).peer(Stack::RDM);
        let there = |name| clocks.job(sharing(&site, name, &key)).inside(&other).peer(Stack::RDM);

        // The late host has enrolled in an earlier boot.
        sharing(&site, "a", &key).inside(&late).peer(Stack::RDM).finish();
        fs::remove_file(site.home().join("nodes/late/clock")).unwrap();

        clocks.shift(0, DAY);
        let (mut first, mut same_job, mut other_job) = (here("a"), there("a"), there("b"));
        same_job.assert_reaches(&mut first);
        first.assert_reaches(&mut other_job);

        clocks.shift(step, DAY);
        let mut newcomer = clocks.job(sharing(&site, "a", &key)).inside(&late).peer(Stack::RDM);
        thread::sleep(LIFETIME);
        there("a").assert_reaches(&mut first);
        here("a").assert_reaches(&mut same_job);
        newcomer.assert_reaches(&mut other_job);
        same_job.assert_reaches(&mut first);
        first.assert_reaches(&mut other_job);
        for peer in [&mut first, &mut same_job, &mut other_job] {
            peer.assert_uncut();
        }

        run(&mut site.authkey(&["key", "revoke", &key, "--job", "b"])).succeeded();
        other_job.await_cut(DenyReason::KeyRevoked);
    });
}

#[test]
fn a_suspend_cuts_no_job_and_counts_towards_an_expiry() {
    let site = Site::new();
    let clocks = Clocks::new(&site);
    let create = ["key", "create", "--expires", "7d", "--job", "a", "--job", "b"];
    let key = run(&mut site.authkey(&create)).succeeded().stdout.trim_end().to_owned();
    let start = |name| clocks.job(site.sharing(name, &key)).peer(Stack::RDM);
    let [mut first, mut same_job, mut other_job] = ["a", "a", "b"].map(start);
    other_job.assert_reaches(&mut first);
    await_lease_confirmation();

    // No timer notices a shifted uptime, but a new connection wakes its process's lease monitor.
    clocks.shift(3 * DAY, 3 * DAY);
    same_job.assert_reaches(&mut first);
    other_job.assert_reaches(&mut same_job);
    other_job.assert_reaches(&mut first);
    for peer in [&mut first, &mut same_job, &mut other_job] {
        peer.assert_uncut();
    }

    let job = clocks.job(site.sharing("a", &key));
    job.peer(Stack::RDM).finish();
    // A day after its expiry the key is forgotten, and the reason would be another.
    clocks.shift(7 * DAY + DAY / 24, 7 * DAY + DAY / 24);
    assert_does_not_start(&job, DenyReason::KeyExpired);
}

#[test]
fn a_step_back_neither_delays_an_expiry_nor_revives_a_right() {
    let site = Site::new();
    let (clocks, key) = (Clocks::new(&site), site.shared_key(&["a", "b"]));
    let job = |name| clocks.job(site.sharing(name, &key));
    let [mut first, mut other_job] = ["a", "b"].map(|name| job(name).peer(Stack::RDM));
    other_job.assert_reaches(&mut first);
    let allow = ["key", "allow", &key, "--job", "b", "--expires", "2s"];
    run(&mut clocks.authkey(&site, &allow)).succeeded();

    clocks.step(-DAY);
    first.await_cut(DenyReason::KeyExpired);
    drop([first, other_job]);
    assert_does_not_start(&job("b"), DenyReason::KeyExpired);
    job("a").peer(Stack::RDM).finish();
}

#[test]
fn a_lease_that_is_not_renewed_runs_out_after_a_step_back() {
    let site = Site::new();
    let (clocks, key) = (Clocks::new(&site), site.shared_key(&["a", "b"]));
    let start = |name| clocks.job(sharing(&site, name, &key)).peer(Stack::RDM);
    let [mut first, mut other_job] = ["a", "b"].map(start);
    other_job.assert_reaches(&mut first);
    await_lease_confirmation();

    clocks.step(-DAY);
    let _stopped = Frozen::agent_of(&other_job);
    first.await_cut(DenyReason::GrantExpired);
    other_job.await_cut(DenyReason::NoAgent);
}

/// A service, which is killed when dropped.
struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// One host of a cluster on loopback.
struct Host<'a> {
    site: &'a Site,
    name: &'static str,
    clocks: Clocks,
    config: PathBuf,
    socket: PathBuf,
    _tpm: Option<Swtpm>,
}

impl<'a> Host<'a> {
    fn new(site: &'a Site, name: &'static str, port: u16, tpm: Option<Swtpm>) -> Self {
        let path = |what: &str| site.path(&format!("{name}.{what}"));
        let (config, socket, state, audit) =
            (path("toml"), path("sock"), path("state"), path("audit"));
        let device = tpm.as_ref().map_or(path("no-tpm"), |tpm| tpm.device().into());
        let (root, none, lease) = (site.path("root.pem"), path("none"), LIFETIME.as_secs());
        let text = format!(
            r#"
            cluster = {{ authority = "127.0.0.1:{port}", root = {root:?} }}
            users = {{ "*" = "*" }}
            [agent]
            name = "{name}"
            tpm = {device:?}
            socket = {socket:?}
            state = {state:?}
            audit = {audit:?}
            [authority]
            listen = "127.0.0.1:{port}"
            lease = "{lease}s"
            grace = "0s"
            manufacturers = {none:?}
            state = {state:?}
            audit = {audit:?}
            "#
        );
        fs::write(&config, text).unwrap();
        Self { site, name, clocks: Clocks::new(site), config, socket, _tpm: tpm }
    }

    fn authkey(&self, arguments: &[&str]) -> Command {
        let mut command = self.clocks.authkey(self.site, arguments);
        command.arg("--config").arg(&self.config);
        command
    }

    /// The output of a command that must succeed once a service is up.
    fn await_success(&self, arguments: &[&str]) -> String {
        let mut ran = None;
        eventually(&arguments.join(" "), || {
            ran.insert(run(&mut self.authkey(arguments))).code == Some(0)
        });
        ran.unwrap().stdout
    }

    fn serve(&self, arguments: &[&str]) -> Service {
        Service(self.authkey(arguments).stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// A process of the user's own job on both nodes.
    fn peer(&self) -> Peer {
        let authkey = built("authkey").into_os_string().into_string().unwrap();
        let job = Job::bare().option("--provider", "authkey");
        let run = [&authkey, "run", "--core", &core(), "--hosts", "n[1-2]", "--job", "j", "--"];
        self.clocks.job(job.through(run).env("FI_AUTHKEY_AGENT", &self.socket)).peer(Stack::RDM)
    }
}

/// Runs a job on two nodes while the wall clock of the host called `stepped` is set.
///
/// Two nodes can share no address but loopback, which verbs can't use.
///
/// The authority's `port` must be below the ephemeral range, or another test could be given it.
fn cluster_outlives_steps_of(stepped: &str, port: u16) {
    let site = Site::new();
    let head = Host::new(&site, "head", port, None);
    let authority = head.serve(&["authority", "serve"]);
    fs::write(site.path("root.pem"), head.await_success(&["authority", "root"])).unwrap();
    let nodes = ["n1", "n2"].map(|name| {
        let tpm = Swtpm::start(&SwtpmState::open(&site.fresh("tpm")).unwrap()).unwrap();
        Host::new(&site, name, port, Some(tpm))
    });
    let _agents = nodes.each_ref().map(|node| {
        let shown = run(&mut node.authkey(&["enroll", "--show"])).succeeded().stdout;
        let ek = shown.split_whitespace().nth(1).unwrap();
        let address = format!("192.0.2.{}", &node.name[1..]);
        let admit = ["node", "admit", node.name, "--ek", ek, "--address", &address];
        run(&mut head.authkey(&admit)).succeeded();
        node.serve(&["agent"])
    });
    eventually("both nodes", || {
        head.await_success(&["node", "list"]).matches("online").count() == 2
    });
    let [mut first, mut second] = nodes.each_ref().map(Host::peer);
    first.assert_reaches(&mut second);

    let stepped = [&head, &nodes[0]].into_iter().find(|host| host.name == stepped).unwrap();
    for step in STEPS {
        stepped.clocks.step(step);
        thread::sleep(LIFETIME);
        nodes[0].peer().assert_reaches(&mut second);
        nodes[1].peer().assert_reaches(&mut first);
        first.assert_reaches(&mut second);
        first.assert_uncut();
        second.assert_uncut();
    }

    // Without the authority or a grace the grants run out, whatever the wall clock shows.
    drop(authority);
    first.await_cut(DenyReason::GrantExpired);
}

#[test]
fn on_tcp_a_cluster_outlives_steps_of_a_node() {
    cluster_outlives_steps_of("n1", 29_601);
}

#[test]
fn on_tcp_a_cluster_outlives_steps_of_its_authority() {
    cluster_outlives_steps_of("head", 29_602);
}
