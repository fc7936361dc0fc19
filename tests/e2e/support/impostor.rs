//! Lets a test speak the protocol itself, with a member's credential, through a bare endpoint.
//! This makes genuine messages to record and tamper with, and shows that untouched ones get through.

use std::net::SocketAddr;
use std::time::Instant;

use authkey_agent::embedded::EmbeddedAgent;
use authkey_io::{AgentClient, host, key_file};
use authkey_proto::caller::{self, ConnectParams, KnockPlan, Knocking};
use authkey_proto::listener::{self, Listener};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{
    Attempt, Denial, Identity, Key, Lease, Mac, Method, Methods, Prover, ProverError, Secret,
    SessionId, Statement,
};

use super::{Job, Peer, Site, Stack, core};

pub struct Impostor {
    secret: Option<Secret>,
    agent: Option<(AgentClient, EmbeddedAgent)>,
}

/// One genuine handshake, up to the connect.
pub struct Recording {
    pub knock: Vec<u8>,
    pub answer: Vec<u8>,
    pub connect: Vec<u8>,
}

impl Impostor {
    /// Also gives the way to start other members. Under `tpm` they share its agent, and so its
    /// sessions, as the ranks of one node do.
    pub fn new(site: &Site, method: &str) -> (Self, Job) {
        if method == "key" {
            let secret = key_file::read(&site.key_file("job.key")).unwrap();
            return (Self { secret: Some(secret), agent: None }, site.member("key"));
        }
        let (agent, members) = site.agent();
        let mut first = members.peer(Stack::MSG);
        first.send(first.address, "makes a session").is("ok");
        (
            Self {
                secret: None,
                agent: Some((AgentClient::connect(agent.socket()).unwrap(), agent)),
            },
            members,
        )
    }

    /// Knocks on `listener` through `wire`, and makes the connect data that may follow.
    pub fn knock(&self, wire: &mut Peer, listener: SocketAddr, user_data: &[u8]) -> Recording {
        let now = Instant::now();
        let dial = ConnectParams {
            core: core(),
            source: wire.address,
            listener,
            key: Key::Default,
            user_data: user_data.into(),
        };
        let (knocking, knock) =
            Knocking::start(self, &dial, KnockPlan::First, host::random().unwrap(), now).unwrap();
        let answer = wire.knock(listener, &knock);
        let caller::KnockOutcome::Proved(answered) =
            knocking.on_reply(self, wire.address, &answer, now).unwrap()
        else {
            panic!("the listener didn't prove itself: {answer:x?}");
        };
        Recording { knock, answer, connect: answered.connect(now).unwrap().1 }
    }

    /// Answers knocks on `wire` as a member would. Gives the accept data for the connect that
    /// follows, and leaves that request held.
    pub fn listen(&self, wire: &mut Peer) -> Vec<u8> {
        let mut listener = Listener::new(core(), Key::Default);
        loop {
            let request = wire.next_request();
            let (ends, data) = ((request["peer"].parse().unwrap(), wire.address), request.data());
            if !listener::is_knock(&data) {
                let (admitted, _) = listener.on_connect(self, ends, &data, Instant::now()).unwrap();
                return admitted.accept(self, &[]).unwrap().1;
            }
            let listener::KnockReply::Last(answer) =
                listener.on_knock(self, ends, &data, host::random().unwrap(), Instant::now())
            else {
                panic!("the caller has no session");
            };
            wire.answer(&answer);
        }
    }

    fn ask(&self, request: Request) -> Result<Response, ProverError> {
        match self.agent.as_ref().unwrap().0.call(&request).unwrap() {
            Response::Refused(refusal) => Err(refusal),
            response => Ok(response),
        }
    }
}

impl Prover for Impostor {
    fn methods(&self) -> Methods {
        if self.secret.is_some() { Method::Key } else { Method::Tpm }.into()
    }

    fn find_session(&self, attempt: &Attempt) -> Result<SessionId, ProverError> {
        let Response::Session(session) = self.ask(Request::FindSession(*attempt))? else {
            panic!()
        };
        Ok(session)
    }

    fn prove(&self, statement: &Statement) -> Result<Mac, ProverError> {
        if let Some(secret) = &self.secret {
            return Ok(secret.prove(statement));
        }
        let Response::Proof(mac) = self.ask(Request::Prove(statement.clone()))? else { panic!() };
        Ok(mac)
    }

    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError> {
        match &self.secret {
            Some(secret) => {
                secret.verify(statement, mac).map(|()| None).map_err(ProverError::Denied)
            }
            None => self.ask(Request::Verify(statement.clone(), *mac)).map(|_| None),
        }
    }

    fn denied(&self, _: &Attempt, denial: Denial) {
        panic!("a genuine handshake was {denial}");
    }
}
