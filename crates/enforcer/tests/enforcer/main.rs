//! The enforcer with a real authority and a software TPM. Its hosts are simulated and its kernel is
//! in memory: the filter's own tests and `make test-enforcer` send real packets.

mod kernel;
mod outages;
mod policy;
mod settings;
mod site;
