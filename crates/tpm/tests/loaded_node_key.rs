//! Quotes and signatures from swtpm, what they cost, and starting again after a kill.

mod common;
mod wire;

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use authkey_tpm::{EkKind, Error, KeySeed, LoadedNodeKey, Swtpm, Tpm};
use authkey_trust::NodeSigner;
use authkey_trust::boot::{BadQuote, BootPolicy, PcrSelection, PcrValues, Quote};
use authkey_trust::enrol::{Enrolment, PendingEnrolment};
use aws_lc_rs::digest::{SHA256, digest};
use common::TestTpm;
use tss_esapi::constants::tss::*;
use wire::{Interceptor, Terminal};

const NONCE: [u8; 32] = [1; 32];

fn enrolled(device: &Path) -> (LoadedNodeKey, Enrolment) {
    let (mut tpm, seed) = (Tpm::open(device).unwrap(), KeySeed::generate().unwrap());
    let mut session = tpm.enrol(EkKind::P256, &seed).unwrap();
    let request = session.request().unwrap();
    let (pending, challenge) =
        PendingEnrolment::begin_without_policy("node".parse().unwrap(), &request).unwrap();
    let enrolment = pending.finish(&session.activate(&challenge).unwrap()).unwrap();
    drop(session);
    (LoadedNodeKey::new(tpm, &seed).unwrap(), enrolment)
}

fn state((loaded, enrolment): &mut (LoadedNodeKey, Enrolment), selection: &str) -> PcrValues {
    let selection = selection.parse().unwrap();
    loaded.quote(&NONCE, selection).unwrap().verify(enrolment, &NONCE, selection).unwrap()
}

#[test]
fn a_changed_pcr_is_named_until_its_state_is_allowed() {
    let instance = TestTpm::start(0);
    let mut node = enrolled(instance.swtpm.device());
    let old = ("2026-12".to_owned(), state(&mut node, "0-7"));
    let policy = BootPolicy::from_iter([old.clone()]);
    assert_eq!(policy.check(&state(&mut node, "0-7")), Ok(()));

    Terminal::open(instance.swtpm.device()).extend(7);
    let new = state(&mut node, "0-7");
    assert_eq!(
        policy.check(&new).unwrap_err().to_string(),
        r#"PCR 7 differs from the closest allowed state "2026-12""#
    );
    let stored = PcrValues::from_bytes(&new.to_bytes().unwrap()).unwrap();
    let both = BootPolicy::from_iter([old.clone(), ("2027-01".into(), stored)]);
    assert_eq!((both.check(&old.1), both.check(&new)), (Ok(()), Ok(())));
}

#[test]
fn every_pcr_that_may_be_selected_is_read_in_its_place() {
    let instance = TestTpm::start(0);
    let mut wire = Terminal::open(instance.swtpm.device());
    let extended = [0, 7, 8, 15];
    for index in extended {
        wire.extend(index);
    }
    let state = state(&mut enrolled(instance.swtpm.device()), "0-15,17-19");
    assert_eq!(state.unmeasured(), [1, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14, 17, 18, 19]);
    for (index, value) in state.values().filter(|(index, _)| extended.contains(index)) {
        assert_eq!(value, digest(&SHA256, [[0; 32], [index; 32]].as_flattened()).as_ref());
    }
    assert_eq!(PcrValues::from_bytes(&state.to_bytes().unwrap()), Ok(state));
}

#[test]
fn a_quote_holds_only_for_its_node_nonce_selection_and_values() {
    let (instance, other_instance) = (TestTpm::start(0), TestTpm::start(1));
    let (mut loaded, node) = enrolled(instance.swtpm.device());
    let (mut other, other_node) = enrolled(other_instance.swtpm.device());
    let selection = PcrSelection::default();
    let before = loaded.quote(&NONCE, selection).unwrap();
    Terminal::open(instance.swtpm.device()).extend(7);
    let good = loaded.quote(&NONCE, selection).unwrap();
    let refusal = |quote: &Quote| quote.verify(&node, &NONCE, selection).err();
    assert_eq!(refusal(&good), None);

    assert_eq!(good.verify(&node, &[2; 32], selection), Err(BadQuote::Nonce));
    let foreign = other.quote(&NONCE, selection).unwrap();
    foreign.verify(&other_node, &NONCE, selection).unwrap();
    assert_eq!(refusal(&foreign), Some(BadQuote::Signature));
    // The node key signs anything, so its signature must not count.
    let signature = loaded.sign(&good.attestation).unwrap();
    assert_eq!(refusal(&Quote { signature, ..good.clone() }), Some(BadQuote::Signature));
    for values in [before.values, good.values[1..].into(), vec![]] {
        assert_eq!(refusal(&Quote { values, ..good.clone() }), Some(BadQuote::Values));
    }
    // PCRs 8 to 15 hold just what 0 to 7 did at first.
    for text in ["8-15", "0-6", "0-8"] {
        let quote = loaded.quote(&NONCE, text.parse().unwrap()).unwrap();
        assert_eq!(refusal(&quote), Some(BadQuote::Selection(selection)));
    }
}

#[test]
fn a_signature_or_a_repeated_quote_is_one_command_on_any_thread() {
    let instance = TestTpm::start(0);
    let interceptor = Interceptor::new(&instance, |_, command, wire| wire.exchange(command));
    let mut node = enrolled(interceptor.device());
    assert_eq!(node.0.public(), node.1.node_key());
    interceptor.take();
    state(&mut node, "0-9");
    assert_eq!(interceptor.take(), [TPM2_CC_Quote, TPM2_CC_PCR_Read, TPM2_CC_PCR_Read]);
    thread::spawn(move || {
        state(&mut node, "0-9");
        node.0.sign(b"message").unwrap();
    })
    .join()
    .unwrap();
    assert_eq!(
        interceptor.take(),
        [TPM2_CC_Quote, TPM2_CC_Sign, TPM2_CC_FlushContext, TPM2_CC_FlushContext]
    );
}

#[test]
fn a_pcr_that_changes_under_a_quote_is_quoted_again_but_not_for_ever() {
    for (mut changes, settles) in [(3, true), (usize::MAX, false)] {
        let instance = TestTpm::start(0);
        let interceptor = Interceptor::new(&instance, move |code, command, wire| {
            if [TPM2_CC_Quote, TPM2_CC_PCR_Read].contains(&code) && changes > 0 {
                changes -= 1;
                wire.extend(4);
            }
            wire.exchange(command)
        });
        let mut node = enrolled(interceptor.device());
        if settles {
            assert_eq!(state(&mut node, "3-4").unmeasured(), [3]);
        } else {
            let quote = node.0.quote(&NONCE, PcrSelection::default());
            assert!(matches!(quote, Err(Error::UnsteadyPcrs(_))));
        }
    }
}

#[test]
fn without_a_sha256_bank_it_signs_but_says_why_it_cannot_quote() {
    let instance = TestTpm::start(0);
    let (sha1, sha256) = ([0, 0x04, 3, 0xff, 0xff, 0xff], [0, 0x0b, 3, 0, 0, 0]);
    let banks = [&[0, 0, 0, 2][..], &sha1, &sha256].concat();
    Terminal::open(instance.swtpm.device()).authorized(
        TPM2_CC_PCR_Allocate,
        TPM2_RH_PLATFORM,
        &banks,
    );
    drop(instance.swtpm);
    let rebooted = Swtpm::start(&instance.state).unwrap();
    let (mut loaded, _) = enrolled(rebooted.device());
    loaded.sign(b"message").unwrap();
    assert!(matches!(loaded.quote(&NONCE, PcrSelection::default()), Err(Error::NoSha256Bank)));
}

/// The predecessor is this test run again.
#[test]
fn a_predecessor_is_left_alone_while_it_lives_and_cleared_away_once_killed() {
    const NAME: &str = "a_predecessor_is_left_alone_while_it_lives_and_cleared_away_once_killed";
    if let Some(device) = env::var_os(NAME) {
        let _node = enrolled(device.as_ref());
        eprintln!("loaded");
        return thread::sleep(Duration::from_secs(60));
    }
    let instance = TestTpm::start(0);
    let device = instance.swtpm.device();
    let mut predecessor = Command::new(env::current_exe().unwrap())
        .args(["--exact", NAME, "--nocapture"])
        .env(NAME, device)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(predecessor.stderr.take().unwrap()).lines().next();
    let meanwhile = Tpm::open(device);
    predecessor.kill().unwrap();
    predecessor.wait().unwrap();
    assert_eq!(line.unwrap().unwrap(), "loaded");
    assert!(matches!(meanwhile, Err(Error::InUse(_))));

    // Use up the room for sessions too, and leave a command's response unread.
    let mut wire = Terminal::open(device);
    let unbound = [TPM2_RH_NULL; 2].map(u32::to_be_bytes);
    let policy = [&[0, 16][..], &[0; 16], &[0, 0, TPM2_SE_POLICY, 0, 0x10, 0, 0x0b]].concat();
    let start = [unbound.as_flattened(), &policy].concat();
    let start = wire::command(TPM2_ST_NO_SESSIONS, TPM2_CC_StartAuthSession, &start);
    let full = (0..8).map(|_| wire::code(&wire.exchange(&start))).find(|&code| code != 0);
    assert_eq!(full, Some(TPM2_RC_SESSION_MEMORY));
    wire.0.write_all(&start).unwrap();
    drop(instance.open());
    state(&mut enrolled(device), "0-7");
}

#[test]
fn a_response_that_comes_after_the_device_is_opened_is_not_taken_for_ours() {
    let random = wire::command(TPM2_ST_NO_SESSIONS, TPM2_CC_GetRandom, &[0, 32]);
    // The predecessor's last command was still running, or had not even been read.
    for was_read in [true, false] {
        let (instance, mut last) = (TestTpm::start(0), Some(random.clone()));
        let interceptor = Interceptor::new(&instance, move |_, command, wire| match last.take() {
            Some(last) if was_read => [wire.exchange(&last), wire.exchange(command)].concat(),
            Some(last) => wire.exchange(&[&last, command].concat()),
            None => wire.exchange(command),
        });
        state(&mut enrolled(interceptor.device()), "0-7");
    }
}

#[test]
fn a_tpm_that_refuses_everything_is_an_error() {
    let instance = TestTpm::start(0);
    let interceptor = Interceptor::new(&instance, |_, _, _| {
        wire::command(TPM2_ST_NO_SESSIONS, TPM2_RC_FAILURE, &[])
    });
    let error = Tpm::open(interceptor.device()).unwrap_err().to_string();
    assert!(error.contains("does not answer as a TPM 2.0 (response code 0x101)"), "{error}");
}
