//! Answers the requests of a job's processes.

mod delegation;
mod dispatch;
mod handler;
mod handshake;
mod proof;

pub(crate) use handler::RequestHandler;
