//! Drives `tests/c/peer`, a libfabric process that takes one command a line.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::ops::Index;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use tempfile::NamedTempFile;

use super::{answers_by_reject, eventually};

/// The time limit, in ms, of a command that should succeed.
pub const PATIENT: u32 = 60_000;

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
    /// In the middle of a command, which may take long.
    busy: bool,
    pub address: SocketAddr,
    /// The `RKEY BASE` of its exposed region.
    pub region: String,
}

impl Peer {
    /// Starts it, or gives its first line and its stderr.
    pub fn try_start(command: &mut Command) -> Result<Self, (Answer, String)> {
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.reopen().unwrap());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let mut peer = Self {
            child,
            stdout,
            stderr,
            busy: false,
            address: ([0; 4], 0).into(),
            region: String::new(),
        };
        let ready = peer.hear();
        if ready.word != "ready" {
            peer.child.wait().unwrap();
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

    pub fn hear(&mut self) -> Answer {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        self.busy = false;
        let mut words = line.split_whitespace();
        let word = words.next().unwrap_or_else(|| panic!("the peer died: {}", self.stderr()));
        let field =
            |field: &str| field.split_once('=').map(|(key, value)| (key.into(), value.into()));
        Answer { word: word.into(), fields: words.filter_map(field).collect() }
    }

    pub fn ask(&mut self, command: &str) -> Answer {
        self.tell(command);
        self.hear()
    }

    pub fn send(&mut self, to: SocketAddr, text: &str) -> Answer {
        self.ask(&format!("send {to} {PATIENT} {text}"))
    }

    pub fn send_bytes(&mut self, to: &str, bytes: &[u8]) {
        self.ask(&format!("sendhex {to} {PATIENT} {}", hex::encode(bytes))).is("ok");
    }

    pub fn receive(&mut self) -> Vec<u8> {
        self.ask(&format!("recv {PATIENT}")).is("message").data()
    }

    pub fn connect(&mut self, to: SocketAddr, data: &[u8]) -> Answer {
        self.ask(&format!("connect {to} {PATIENT} {}", hex_or_dash(data)))
    }

    pub fn next_request(&mut self) -> Answer {
        self.ask(&format!("request {PATIENT}")).is("request")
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
        let [_, _, read] = self.try_everything(target, PATIENT).map(|answer| answer.is("ok"));
        assert_eq!(read.data(), b"written");
        assert_eq!(target.receive(), b"message");
        assert_eq!(target.ask("status")["region"], hex::encode("written"));
    }

    /// Nothing has reached its posted buffers or its region.
    #[track_caller]
    pub fn assert_no_data(&mut self) {
        let status = self.ask("status");
        assert_eq!(
            [&status["messages"], &status["region"], &status["touched"]],
            ["", "", "0"],
            "{status:?}"
        );
    }

    /// Nor has it heard of any connection.
    #[track_caller]
    pub fn assert_untouched(&mut self) {
        self.assert_no_data();
        let status = self.ask("status");
        assert_eq!([&status["requests"], &status["connections"]], ["0", "0"], "{status:?}");
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.stderr.path()).unwrap()
    }

    /// Lets it close everything, which must succeed. Gives its stderr.
    #[track_caller]
    pub fn finish(mut self) -> String {
        assert!(self.end().success(), "{}", self.stderr());
        self.stderr()
    }

    /// Ends its input, and waits for it.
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
        // The end of its input ends it, and then any `authkey run` in front of it cleans up.
        self.child.stdin = None;
        if self.busy {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the peer at {} said: {}", self.address, self.stderr());
        }
    }
}

fn hex_or_dash(data: &[u8]) -> String {
    if data.is_empty() { "-".into() } else { hex::encode(data) }
}
