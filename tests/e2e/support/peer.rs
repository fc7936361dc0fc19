//! Drives `tests/c/peer`, a libfabric process that takes one command a line.

use std::collections::HashMap;
use std::fs;
use std::io::{BufReader, Write};
use std::net::SocketAddr;
use std::ops::Index;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use authkey_proto::DenyReason;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use tempfile::NamedTempFile;

use super::{answers_by_reject, eventually, read_line, reap};

/// The time limit, in ms, of a command that should succeed.
const TIMEOUT_MS: u32 = 60_000;

/// One line of `word key=value...`.
#[derive(Debug)]
pub struct Answer {
    pub word: String,
    fields: HashMap<String, String>,
}

impl Answer {
    #[track_caller]
    pub fn is(self, word: &str) -> Self {
        assert_eq!(self.word, word, "{self:?}");
        self
    }

    pub fn data(&self) -> Vec<u8> {
        hex::decode(&self["data"]).unwrap()
    }
}

impl Index<&str> for Answer {
    type Output = str;

    #[track_caller]
    fn index(&self, key: &str) -> &str {
        self.fields.get(key).unwrap_or_else(|| panic!("no {key} in {self:?}"))
    }
}

pub struct Peer {
    child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: NamedTempFile,
    /// Whether an answer is outstanding, which may take long.
    busy: bool,
    pub address: SocketAddr,
    /// The `RKEY BASE` of its exposed region.
    pub region: String,
}

impl Peer {
    /// Starts the peer. If it fails, gives its first line and its stderr.
    pub fn try_start(command: &mut Command) -> Result<Self, (Answer, String)> {
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.reopen().unwrap());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let mut peer = Self {
            child,
            stdout,
            stderr,
            busy: true,
            address: ([0; 4], 0).into(),
            region: String::new(),
        };
        let ready = peer.read_answer();
        if ready.word != "ready" {
            peer.end();
            return Err((ready, peer.stderr()));
        }
        peer.address = ready["addr"].parse().unwrap();
        peer.region = format!("{} {}", &ready["rkey"], &ready["base"]);
        Ok(peer)
    }

    pub fn tell(&mut self, command: &str) {
        self.busy = true;
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    pub fn read_answer(&mut self) -> Answer {
        let line = read_line(&mut self.stdout);
        self.busy = false;
        let mut words = line.split_whitespace();
        let word = words.next().unwrap_or_else(|| panic!("the peer died: {}", self.stderr()));
        let field =
            |field: &str| field.split_once('=').map(|(key, value)| (key.into(), value.into()));
        Answer { word: word.into(), fields: words.filter_map(field).collect() }
    }

    pub fn ask(&mut self, command: &str) -> Answer {
        self.tell(command);
        self.read_answer()
    }

    pub fn send(&mut self, to: SocketAddr, text: &str) -> Answer {
        self.ask(&format!("send {to} {TIMEOUT_MS} {text}"))
    }

    pub fn send_bytes(&mut self, to: &str, bytes: &[u8]) {
        self.ask(&format!("sendhex {to} {TIMEOUT_MS} {}", hex::encode(bytes))).is("ok");
    }

    pub fn receive(&mut self) -> Vec<u8> {
        self.ask(&format!("recv {TIMEOUT_MS}")).is("message").data()
    }

    pub fn connect(&mut self, to: SocketAddr, data: &[u8]) -> Answer {
        self.ask(&format!("connect {to} {TIMEOUT_MS} {}", hex_or_dash(data)))
    }

    pub fn next_request(&mut self) -> Answer {
        self.ask(&format!("request {TIMEOUT_MS}")).is("request")
    }

    pub fn accept(&mut self, data: &[u8]) {
        self.ask(&format!("accept {}", hex_or_dash(data))).is("ok");
    }

    /// Plays a knock's caller, and gives the listener's reply.
    pub fn knock(&mut self, to: SocketAddr, data: &[u8]) -> Vec<u8> {
        self.connect(to, data).is(if answers_by_reject() { "refused" } else { "connected" }).data()
    }

    /// Replies to a held knock in the manner of this core.
    pub fn answer(&mut self, data: &[u8]) {
        let verb = if answers_by_reject() { "reject" } else { "accept" };
        self.ask(&format!("{verb} {}", hex_or_dash(data))).is("ok");
    }

    /// Tries to send to, write and read `target`, for `limit` ms each.
    pub fn try_everything(&mut self, target: &Self, limit: u32) -> [Answer; 3] {
        let (to, region) = (target.address, &target.region);
        [
            format!("send {to} {limit} message"),
            format!("write {to} {region} {limit} written"),
            format!("read {to} {region} 7 {limit}"),
        ]
        .map(|command| self.ask(&command))
    }

    /// The control of every refusal: the same three operations get through.
    #[track_caller]
    pub fn assert_reaches(&mut self, target: &mut Self) {
        let [_, _, read] = self.try_everything(target, TIMEOUT_MS).map(|answer| answer.is("ok"));
        assert_eq!(read.data(), b"written");
        assert_eq!(target.receive(), b"message");
        assert_eq!(target.ask("status")["region"], hex::encode("written"));
    }

    /// Nothing has reached the peer's posted buffers or its region.
    #[track_caller]
    pub fn assert_no_data(&mut self) {
        let status = self.ask("status");
        assert_eq!(
            [&status["messages"], &status["region"], &status["touched"]],
            ["", "", "0"],
            "{status:?}"
        );
    }

    /// The peer has received no data, and its application has seen no connection or request.
    #[track_caller]
    pub fn assert_untouched(&mut self) {
        self.assert_no_data();
        let status = self.ask("status");
        assert_eq!([&status["requests"], &status["connections"]], ["0", "0"], "{status:?}");
    }

    /// The peer has been told of no cut.
    #[track_caller]
    pub fn assert_uncut(&mut self) {
        let cuts = self.ask("cuts");
        assert_eq!([&cuts["count"], &self.ask("status")["cq_errors"]], ["0", "0"], "{cuts:?}");
    }

    /// Waits for the event of a cut, and checks that the completion queue and stderr report it too.
    #[track_caller]
    pub fn await_cut(&mut self, reason: DenyReason) -> Answer {
        eventually("a cut", || &self.ask("cuts")["count"] != "0");
        eventually("a failed read", || &self.ask("status")["cq_errors"] != "0");
        let cuts = self.ask("cuts");
        assert_eq!(cuts["reason"], reason.name());
        assert!(self.stderr().contains(reason.remedy()), "{}", self.stderr());
        cuts
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sets its soft limit on descriptors.
    pub fn limit_descriptors(&self, limit: u64) {
        let limit = Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) };
        prlimit(Some(Pid::from_child(&self.child)), Resource::Nofile, limit).unwrap();
    }

    /// Lowers that limit so that it can open only `count` more, and gives the new one.
    pub fn leave_descriptors(&self, count: usize) -> u64 {
        let is_free = |fd: &u64| fs::read_link(format!("/proc/{}/fd/{fd}", self.pid())).is_err();
        let limit = (0..).filter(is_free).nth(count).unwrap();
        self.limit_descriptors(limit);
        limit
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.stderr.path()).unwrap()
    }

    /// Lets the peer close everything, which must succeed. Gives its stderr.
    #[track_caller]
    pub fn finish(mut self) -> String {
        assert!(self.end().success(), "{}", self.stderr());
        self.stderr()
    }

    /// Has the program `scripted` kill itself, and lets any `authkey run` in front of it clean up.
    pub fn kill(mut self) {
        self.tell("kill");
        self.end();
    }

    /// Closes the peer's input, and waits for it to exit.
    #[track_caller]
    pub fn end(&mut self) -> ExitStatus {
        self.child.stdin = None;
        eventually("the peer exits", || self.has_ended());
        self.child.wait().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // The peer exits at the end of its input, and then any `authkey run` in front of it cleans up.
        self.child.stdin = None;
        if self.busy {
            let _ = self.child.kill();
        }
        reap(&mut self.child);
        if std::thread::panicking() {
            eprintln!("the peer at {} said: {}", self.address, self.stderr());
        }
    }
}

fn hex_or_dash(data: &[u8]) -> String {
    if data.is_empty() { "-".into() } else { hex::encode(data) }
}
