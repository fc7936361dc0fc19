//! swtpm, set up as TPMs are that are sold.

mod common;
#[expect(dead_code, reason = "other tests use the rest")]
mod wire;

use std::time::SystemTime;

use authkey_io::file;
use authkey_tpm::{EkKind, Error, KeySeed, Tpm};
use authkey_trust::enrol::{EkPolicy, PendingEnrolment};
use common::TestTpm;
use tss_esapi::constants::tss::*;
use wire::{Interceptor, Terminal, command};

fn enrol(tpm: &mut Tpm, kind: EkKind, policy: &EkPolicy) -> Result<(), String> {
    let seed = KeySeed::generate().unwrap();
    let mut session = tpm.enrol(kind, &seed).map_err(|why| why.to_string())?;
    let request = session.request().map_err(|why| why.to_string())?;
    let begun = PendingEnrolment::begin("n".parse().unwrap(), &request, policy, SystemTime::now());
    let (pending, challenge) = begun.map_err(|why| why.to_string())?;
    pending.finish(&session.activate(&challenge).unwrap()).unwrap();
    Ok(())
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

#[test]
fn a_tpm_of_specification_1_83_shows_its_certificate() {
    let instance = TestTpm::start(0);
    let interceptor = Interceptor::new(&instance, |code, query, tpm| {
        let fixed_properties =
            [TPM2_CAP_TPM_PROPERTIES.to_be_bytes().as_slice(), &[0, 0, 1]].concat();
        if code != TPM2_CC_GetCapability || !query[10..].starts_with(&fixed_properties) {
            return tpm.exchange(query);
        }
        // TPM_PT_FIRMWARE_SVN follows the limit of an NV buffer.
        let listed = [TPM2_CAP_TPM_PROPERTIES, 2, TPM2_PT_NV_BUFFER_MAX, 1024, 0x12f, 1];
        command(
            TPM2_ST_NO_SESSIONS,
            0,
            &[&[0], listed.map(u32::to_be_bytes).as_flattened()].concat(),
        )
    });
    let mut tpm = Tpm::open(interceptor.device()).unwrap();
    assert_eq!(enrol(&mut tpm, EkKind::P384, &instance.state.ek_policy().unwrap()), Ok(()));
}

#[test]
fn a_failure_to_read_the_certificate_is_not_taken_for_its_absence() {
    let instance = TestTpm::start(0);
    let interceptor = Interceptor::new(&instance, |code, query, tpm| {
        if code == TPM2_CC_NV_Read {
            return command(TPM2_ST_NO_SESSIONS, TPM2_RC_FAILURE, &[]);
        }
        tpm.exchange(query)
    });
    let mut tpm = Tpm::open(interceptor.device()).unwrap();
    let error = enrol(&mut tpm, EkKind::P384, &instance.state.ek_policy().unwrap()).unwrap_err();
    assert!(error.starts_with("the TPM failed to read its certificates"), "{error}");
}

#[test]
fn an_intermediate_may_be_spread_over_nv_indexes() {
    let instance = TestTpm::start(0);
    let EkPolicy::Certified { roots, intermediates, .. } = instance.state.ek_policy().unwrap()
    else {
        panic!("a pin")
    };
    let policy = EkPolicy::from_files([("root", &roots[0][..])]).unwrap();
    assert!(enrol(&mut instance.open(), EkKind::P384, &policy).unwrap_err().contains("is missing"));

    let mut terminal = Terminal::open(instance.swtpm.device());
    for (index, part) in (0x01c0_0100_u32..).zip(intermediates[0].chunks(700)) {
        // TPMA_NV_AUTHWRITE, TPMA_NV_AUTHREAD and TPMA_NV_NO_DA.
        let attributes: u32 = 1 << 2 | 1 << 18 | 1 << 25;
        let public = [
            &index.to_be_bytes()[..],
            &TPM2_ALG_SHA256.to_be_bytes(),
            &attributes.to_be_bytes(),
            &sized(&[]),
            &sized(part)[..2],
        ]
        .concat();
        terminal.authorized(
            TPM2_CC_NV_DefineSpace,
            TPM2_RH_OWNER,
            &[sized(&[]), sized(&public)].concat(),
        );
        let start = [index, index, 9, TPM2_RS_PW].map(u32::to_be_bytes);
        let body = [start.as_flattened(), &[0; 5], &sized(part), &[0, 0]].concat();
        assert_eq!(
            wire::code(&terminal.exchange(&command(TPM2_ST_SESSIONS, TPM2_CC_NV_Write, &body))),
            0
        );
    }
    assert_eq!(enrol(&mut instance.open(), EkKind::P384, &policy), Ok(()));
}

#[test]
fn passwords_come_from_private_files() {
    let (instance, folder) = (TestTpm::start(0), tempfile::tempdir().unwrap());
    let policy = instance.state.ek_policy().unwrap();
    instance.open().unlock(None).unwrap();
    let mut terminal = Terminal::open(instance.swtpm.device());
    terminal.authorized(TPM2_CC_HierarchyChangeAuth, TPM2_RH_OWNER, &sized(b"our own"));
    terminal.authorized(TPM2_CC_HierarchyChangeAuth, TPM2_RH_ENDORSEMENT, &sized(&[0xff, 1]));
    let unlocked = || {
        let mut tpm = instance.open();
        tpm.unlock(Some(folder.path())).map(|()| tpm)
    };
    let write =
        |name, text: &str| file::replace(&folder.path().join(name), text.as_bytes()).unwrap();
    assert!(matches!(instance.open().unlock(None), Err(Error::HasPassword("owner"))));

    write("owner.password", "another");
    assert!(matches!(unlocked(), Err(Error::Password { hierarchy: "endorsement", .. })));
    write("endorsement.password", "hex:ff01\n");
    assert!(
        enrol(&mut unlocked().unwrap(), EkKind::P384, &policy).unwrap_err().contains("passwords")
    );
    write("owner.password", "\u{feff}our own\r\n");
    for kind in [EkKind::P384, EkKind::Rsa2048] {
        assert_eq!(enrol(&mut unlocked().unwrap(), kind, &policy), Ok(()));
    }
}

#[test]
fn a_disabled_hierarchy_is_named() {
    let instance = TestTpm::start(0);
    let disable = [&TPM2_RH_ENDORSEMENT.to_be_bytes()[..], &[0]].concat();
    Terminal::open(instance.swtpm.device()).authorized(
        TPM2_CC_HierarchyControl,
        TPM2_RH_PLATFORM,
        &disable,
    );
    assert!(matches!(instance.open().unlock(None), Err(Error::Disabled("endorsement"))));
}
