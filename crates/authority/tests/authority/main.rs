//! The authority as its callers see it: over mutual TLS on loopback, with simulated nodes.

mod bad_input;
mod clock;
mod contents;
mod enforcers;
mod enrolment;
mod fixture;
mod keys;
mod rights;
mod site;
mod state;
