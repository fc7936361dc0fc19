//! The slow black-box tests, on tcp: other releases of libfabric, extreme sizes, floods, and
//! processes that die or leave at bad moments. `make test-stress` builds what they need.

mod boundary;
mod churn;
mod deaths;
mod floods;
mod leaving;
mod releases;
mod sizes;
#[allow(dead_code, unused_imports, reason = "it also serves tests/e2e")]
#[path = "../e2e/support/mod.rs"]
mod support;

use support::{Job, Stack, run};

/// Runs a case of `tests/c/stress`, which must succeed. Gives its output.
#[track_caller]
fn stress(job: &Job, arguments: &[&str], stack: Stack) -> String {
    run(&mut job.test_program("stress", arguments, stack)).succeeded().stdout
}

/// With small buffers in ofi_rxm, whose own make up nearly all the cost of opening an endpoint.
/// Both ends of a connection must have the same.
fn lean(job: Job) -> Job {
    job.env("FI_OFI_RXM_BUFFER_SIZE", "256")
        .env("FI_OFI_RXM_MSG_RX_SIZE", "16")
        .env("FI_OFI_RXM_MSG_TX_SIZE", "16")
        .env("FI_UNIVERSE_SIZE", "16")
}
