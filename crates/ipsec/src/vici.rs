//! A client of VICI, strongSwan's control protocol. See `README.md` in its vici plugin.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use authkey_io::frame;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

const CMD_REQUEST: u8 = 0;
const CMD_RESPONSE: u8 = 1;
const EVENT_REGISTER: u8 = 3;
const EVENT_CONFIRM: u8 = 5;
const EVENT: u8 = 7;
/// This is strongSwan's own limit.
const MAX_PACKET: usize = 512 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Vici(UnixStream);

#[derive(Deserialize)]
pub(crate) struct Reply {
    errmsg: Option<String>,
    /// That of a key which has been loaded.
    pub(crate) id: Option<String>,
}

impl Vici {
    /// `event` names the parts of the answer to [`Self::stream`].
    pub(crate) fn connect(path: &Path, event: &str) -> io::Result<Self> {
        let vici = Self(UnixStream::connect(path)?);
        vici.0.set_read_timeout(Some(TIMEOUT))?;
        vici.0.set_write_timeout(Some(TIMEOUT))?;
        vici.send(EVENT_REGISTER, event, &[])?;
        match vici.receive()?[..] {
            [EVENT_CONFIRM] => Ok(vici),
            _ => Err(io::Error::other(format!("it does not know the event {event}"))),
        }
    }

    /// Every value in `message` must be a string, a list of strings or an object.
    pub(crate) fn call(&self, command: &'static str, message: &Value) -> Result<Reply, Error> {
        let (mut reply, _) = self.exchange::<Reply>(command, message).map_err(Error::Vici)?;
        reply.errmsg.take().map_or(Ok(reply), |why| Err(Error::Refused(command, why)))
    }

    pub(crate) fn stream<T: DeserializeOwned>(
        &self,
        command: &'static str,
    ) -> Result<Vec<T>, Error> {
        Ok(self.exchange(command, &Value::Object(Default::default())).map_err(Error::Vici)?.1)
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        command: &str,
        message: &Value,
    ) -> io::Result<(Reply, Vec<T>)> {
        self.send(CMD_REQUEST, command, &serde_vici::to_vec(message).map_err(io::Error::other)?)?;
        let mut parts = Vec::new();
        loop {
            match &self.receive()?[..] {
                [CMD_RESPONSE, body @ ..] => return Ok((decode(body)?, parts)),
                [EVENT, name_len, rest @ ..] => {
                    parts.push(decode(rest.get(usize::from(*name_len)..).unwrap_or_default())?)
                }
                _ => {
                    return Err(io::Error::other(format!(
                        "it does not know the command {command}"
                    )));
                }
            }
        }
    }

    fn send(&self, kind: u8, name: &str, body: &[u8]) -> io::Result<()> {
        let len = (2 + name.len() + body.len()) as u32;
        (&self.0).write_all(
            &[&len.to_be_bytes()[..], &[kind, name.len() as u8], name.as_bytes(), body].concat(),
        )
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut len = [0; 4];
        (&self.0).read_exact(&mut len)?;
        let mut packet = vec![0; frame::length(u32::from_be_bytes(len), MAX_PACKET)?];
        (&self.0).read_exact(&mut packet).map(|()| packet)
    }
}

/// Between calls, it becomes readable only when the daemon has gone.
impl AsFd for Vici {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    serde_vici::from_slice(body).map_err(io::Error::other)
}
