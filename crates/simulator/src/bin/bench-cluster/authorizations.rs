//! What the provider asks of its agent for both ends of a connection, with no connection.

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use authkey_io::{AgentClient, host};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{Attempt, Key, Method, Nonce, Role, Statement, Step};

use crate::in_parallel;

const ROLES: [Role; 2] = [Role::Caller, Role::Listener];

/// Returns once the job's agent serves this process.
pub fn connect_to_agent() -> Result<AgentClient> {
    let socket = env::var_os("FI_AUTHKEY_AGENT").context("start this with `authkey run`")?;
    Ok(AgentClient::connect(Path::new(&socket))?)
}

pub fn measure(threads: usize, connections: usize) -> Result<()> {
    let agents: Vec<_> = (0..threads).map(|_| connect_to_agent()).collect::<Result<_>>()?;
    handshake(agents.first().context("it takes a thread")?)?;
    let (began, share) = (Instant::now(), connections / threads);
    in_parallel(threads, agents.iter(), |agent| (0..share).try_for_each(|_| connect(agent)))?;
    let rate = (share * threads) as f64 / began.elapsed().as_secs_f64();
    println!("connections_{threads} {rate}\nproofs_{threads} {}", rate * 4.0);
    Ok(())
}

/// Makes the session, which a job does once for each pair of nodes.
fn handshake(agent: &AgentClient) -> Result<()> {
    let (mut flight, nonce) = (Vec::new(), host::random()?);
    for (turn, role) in ROLES.into_iter().cycle().take(5).enumerate() {
        let request = match turn {
            0 | 1 => Request::StartHandshake(role as u64, attempt(role, nonce), flight),
            _ => Request::ContinueHandshake(role as u64, flight),
        };
        flight = match agent.call(&request)? {
            Response::Flight(flight) | Response::Established(_, flight) => flight,
            other => bail!("the agent answered a handshake with {other:?}"),
        };
    }
    Ok(())
}

fn connect(agent: &AgentClient) -> Result<()> {
    let (nonce, mut previous) = (host::random()?, Default::default());
    let found = agent.call(&Request::FindSession(attempt(Role::Caller, nonce)))?;
    let Response::Session(session) = found else { bail!("no session: {found:?}") };
    for step in [Step::Knock, Step::Answer, Step::Connect, Step::Accept] {
        let statement = |role| Statement {
            step,
            attempt: attempt(role, nonce),
            offered: Method::Tpm.into(),
            session,
            core: "tcp".into(),
            ticket: Default::default(),
            previous,
            user_data: Vec::new(),
        };
        let proof = agent.call(&Request::Prove(statement(step.sender())))?;
        let Response::Proof(mac) = proof else { bail!("no proof: {proof:?}") };
        let receiver = if step.sender() == Role::Caller { Role::Listener } else { Role::Caller };
        let verdict = agent.call(&Request::Verify(statement(receiver), mac))?;
        ensure!(matches!(verdict, Response::Verified(..)), "not verified: {verdict:?}");
        previous = mac;
    }
    for role in ROLES {
        ensure!(agent.call(&Request::Closed(attempt(role, nonce)))? == Response::Done);
    }
    Ok(())
}

fn attempt(role: Role, nonce: Nonce) -> Attempt {
    let [caller, listener] = [1000, 2000].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let (key, method) = (Key::Default, Some(Method::Tpm));
    Attempt { role, caller, listener, key, method, nonce: Some(nonce) }
}
