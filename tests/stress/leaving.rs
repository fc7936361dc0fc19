//! Connecting from both ends at once, and closing, exiting or forking at any moment.

use authkey_audit::Event;

use crate::support::*;
use crate::{lean, stress};

/// Runs `test` on all stacks at once, as ranks of a `tpm` job that must see no denial.
fn as_ranks(test: impl Fn(&Job, Stack) + Sync) {
    at_once(Stack::all(), |stack| {
        let site = Site::new();
        let (_agent, job) = site.agent();
        test(&lean(job.clone()), stack);
        assert_eq!(job.records(Event::Deny), []);
    });
}

#[test]
fn crossed_connects_all_come_up() {
    as_ranks(|job, stack| {
        stress(job, &["crossed", "50"], stack);
        assert_ne!(job.records(Event::Allow), []);
    });
}

#[test]
fn closing_in_mid_knock_leaves_nothing_open() {
    as_ranks(|job, stack| {
        assert_eq!(stress(job, &["close-knocking", "64"], stack), "closed descriptors=0\n");
    });
}

#[test]
fn exit_in_mid_handshake_is_clean() {
    as_ranks(|job, stack| {
        for moment in 0..16 {
            stress(job, &["exit", &moment.to_string()], stack);
        }
    });
}

#[test]
fn fork_in_mid_handshake_disturbs_neither_process() {
    as_ranks(|job, stack| drop(stress(job, &["fork", "32"], stack)));
}

#[test]
fn a_thousand_cycles_leave_nothing_behind() {
    as_ranks(|job, stack| {
        // malloc's caches would count as growth, and ofi_rxm would wait 10 ms at each step.
        let job = job
            .clone()
            .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1")
            .env("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "0");
        let grown = stress(&job, &["cycles", "1000"], stack);
        print!("{stack}: {grown}");
        let heap = grown.strip_prefix("grew heap=").unwrap();
        let heap: i64 =
            heap.strip_suffix(" descriptors=0 threads=0\n").expect(&grown).parse().unwrap();
        // A leak would be at least 32 bytes a cycle, malloc's smallest block.
        assert!(heap < 16 * 1000, "{grown}");
    });
}

#[test]
fn valgrind_finds_no_error_and_no_leak() {
    as_ranks(|job, stack| {
        let job = job.clone().through([
            "valgrind",
            "--quiet",
            "--error-exitcode=99",
            "--fair-sched=yes",
            "--leak-check=full",
            "--show-leak-kinds=definite,indirect",
            "--errors-for-leak-kinds=definite,indirect",
            "--keep-debuginfo=yes",
            "--num-callers=30",
            concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/tests/stress/core.supp"),
        ]);
        stress(&job, &["cycles", "5"], stack);
        stress(&job, &["close-knocking", "32"], stack);
    });
}
