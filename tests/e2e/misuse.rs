//! Mistakes on which the bare stack crashes. `tests/c/misuse.c` holds the checks.

use crate::support::*;

#[test]
fn on_tcp_a_bad_argument_is_an_error_and_harms_nothing() {
    let site = Site::new();
    each_stack(|stack| {
        let job = site.key("k").env("FI_PROVIDER", "authkey,tcp").option("--provider", "authkey");
        run(&mut job.test_program("misuse", &["tcp;ofi_rxm"], stack)).succeeded();
    });
}
