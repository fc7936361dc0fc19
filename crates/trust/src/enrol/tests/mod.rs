//! EK certificates in every loose form, each beside what must still be refused.

mod manufacturer;

use std::time::{Duration, UNIX_EPOCH};

use self::manufacturer::*;
use super::{ChainError, EkCertificateFile, EkPolicy, EnrolError, Request};

/// 2027-01-15.
const NOW: Duration = Duration::from_secs(1_800_000_000);

type Change = fn(&mut Draft);

fn check_under(policy: &EkPolicy, ek: &Key, stored: &[u8]) -> Result<(), EnrolError> {
    check_with_issuers(policy, ek, stored, Vec::new())
}

fn check_with_issuers(
    policy: &EkPolicy,
    ek: &Key,
    stored: &[u8],
    ek_issuers: Vec<u8>,
) -> Result<(), EnrolError> {
    let request = Request {
        ek_public: ek.as_ek(),
        ek_certificate: Some(stored.into()),
        ek_issuers,
        ak_public: vec![],
        node_public: vec![],
        attestation: vec![],
        signature: vec![],
    };
    policy.check(&request, UNIX_EPOCH + NOW)
}

fn check(cas: &[&[u8]], ek: &Key, stored: &[u8]) -> Result<(), EnrolError> {
    check_under(&EkPolicy::from_files(cas.iter().map(|&ca| ("ca", ca))).unwrap(), ek, stored)
}

fn untrusted(why: ChainError) -> Result<(), EnrolError> {
    Err(EnrolError::UntrustedEkCertificate(why))
}

fn changed(mut draft: Draft, change: Change) -> Draft {
    change(&mut draft);
    draft
}

const LOOSE: &[(&str, Change)] = &[
    ("strict", |_| ()),
    ("long lengths", |draft| draft.lengths = Lengths::Long),
    ("indefinite lengths", |draft| draft.lengths = Lengths::Indefinite),
    ("negative serial", |draft| draft.serial = vec![0x80, 1]),
    ("zero-padded serial", |draft| draft.serial = vec![0, 0, 1]),
    ("overlong serial", |draft| draft.serial = vec![0x7f; 40]),
    ("unsorted issuer", |draft| draft.issuer.reverse()),
    ("no extensions", |draft| draft.extensions.clear()),
    ("empty subject", |draft| {
        let manufacturer = der(SEQUENCE, &[b"\x06\x05\x67\x81\x05\x02\x01\x0c\x0bid:00001014"]);
        let name = der(SEQUENCE, &[&der(0x31, &[&manufacturer])]);
        draft.subject.clear();
        draft.extensions.push(extension(17, TRUE, &der(SEQUENCE, &[&der(0xa4, &[&name])])));
    }),
    ("critical directory attributes", |draft| {
        let version = der(SEQUENCE, &[b"\x06\x05\x67\x81\x05\x02\x10\x31\x05\x0c\x032.0"]);
        draft.extensions.push(extension(9, TRUE, &der(SEQUENCE, &[&version])));
    }),
    ("explicit FALSE", |draft| {
        draft.extensions.push(extension(19, FALSE, &der(SEQUENCE, &[FALSE])));
        draft.extensions.push(extension(99, FALSE, NULL));
    }),
    ("OAEP", |draft| {
        let source = der(SEQUENCE, &[&pkcs1(9), b"\x04\x05TCPA\0"]);
        draft.rsa_key = [pkcs1(7), der(SEQUENCE, &[&der(0xa2, &[&source])])].concat();
    }),
    ("absent NULL", |draft| (draft.rsa_key, draft.rsa_signature) = (pkcs1(1), pkcs1(11))),
    ("negative modulus", |draft| draft.modulus_prefix = &[]),
    ("zero-padded modulus", |draft| draft.modulus_prefix = &[0, 0]),
];

#[test]
fn a_loose_certificate_is_accepted_and_still_checked() {
    let root_key = Key::ecc();
    let root = Draft::ca("root", "root").sign(&root_key, &root_key);
    let impostor = Key::ecc();
    let false_root = Draft::ca("root", "root").sign(&impostor, &impostor);
    for [ca_key, ek, other] in [[0, 1, 2].map(Key::rsa), [(); 3].map(|()| Key::ecc())] {
        let ca = Draft::ca("ca", "root").sign(&ca_key, &root_key);
        for &(form, change) in LOOSE {
            let draft = changed(Draft::ek("ca"), change);
            let good = draft.sign(&ek, &ca_key);
            assert_eq!(check(&[&root, &ca], &ek, &good), Ok(()), "{form}");

            let bad_signature = untrusted(ChainError::BadSignature);
            assert_eq!(
                check(&[&root, &ca], &ek, &draft.sign(&ek, &other)),
                bad_signature,
                "{form}"
            );
            assert_eq!(check(&[&false_root, &ca], &ek, &good), bad_signature, "{form}");
            let another = Err(EnrolError::CertificateForAnotherEk);
            assert_eq!(check(&[&root, &ca], &other, &good), another, "{form}");

            let leaf = Draft { subject: vec!["maker", "leaf"], ..Draft::ek("ca") };
            let leaf = Draft { extensions: draft.extensions.clone(), ..leaf }.sign(&other, &ca_key);
            let by_leaf = changed(Draft::ek("leaf"), change).sign(&ek, &other);
            let no_issuer = untrusted(ChainError::NotAnIssuer("leaf, maker".into()));
            assert_eq!(check(&[&root, &ca, &leaf], &ek, &by_leaf), no_issuer, "{form}");
        }
    }
}

#[test]
fn padding_and_a_header_are_skipped() {
    let (key, ek, other) = (Key::ecc(), Key::ecc(), Key::ecc());
    let root = Draft::ca("root", "root").sign(&key, &key);
    let bad_signature = untrusted(ChainError::BadSignature);
    for (signer, outcome) in [(&key, Ok(())), (&other, bad_signature)] {
        let certificate = Draft::ek("root").sign(&ek, signer);
        let [high, low] = (certificate.len() as u16).to_be_bytes();
        for header in [&[][..], &[0x10, 1, 0, high, low], &[0x10, 1, 0, high, low, 0x10, 2]] {
            for padding in [&[][..], &[0; 700], &[0xff; 700]] {
                assert_eq!(
                    check(&[&root], &ek, &[header, &certificate, padding].concat()),
                    outcome
                );
            }
        }
    }
}

#[test]
fn each_certificate_of_a_chain_is_held_to_its_terms() {
    let [root_key, ca_key] = [0, 1].map(Key::rsa);
    let ek = Key::ecc();
    // Level 0 is the EK's certificate and 2 the root.
    let with = |level: usize, change: Change| {
        let mut drafts = [Draft::ek("ca"), Draft::ca("ca", "root"), Draft::ca("root", "root")];
        change(&mut drafts[level]);
        let cas = [drafts[1].sign(&ca_key, &root_key), drafts[2].sign(&root_key, &root_key)];
        check(&[&cas[0], &cas[1]], &ek, &drafts[0].sign(&ek, &ca_key))
    };
    let refusals: [(Change, ChainError); 6] = [
        (|draft| draft.validity[1] = "270101000000Z", ChainError::OutOfDate),
        (|draft| draft.validity[0] = "270201000000Z", ChainError::OutOfDate),
        (|draft| draft.validity[1] = "279901000000Z", ChainError::OutOfDate),
        (
            |draft| draft.extensions.push(extension(99, TRUE, NULL)),
            ChainError::UnsupportedExtension,
        ),
        (|draft| draft.extensions.push(extension(30, &[], NULL)), ChainError::UnsupportedExtension),
        (
            |draft| {
                draft.extensions.retain(|extension| !extension.ends_with(EK_PURPOSE));
                let server = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01";
                draft.extensions.push(extension(37, &[], &der(SEQUENCE, &[server])));
            },
            ChainError::OtherPurpose,
        ),
    ];
    for level in 0..3 {
        assert_eq!(
            with(level, |draft| draft.validity = ["990101000000Z", "270201000000Z"]),
            Ok(())
        );
        assert_eq!(with(level, |draft| draft.lengths = Lengths::Long), Ok(()));
        assert_eq!(with(level, |draft| draft.rsa_key = pkcs1(1)), Ok(()));
        for (change, why) in refusals.clone() {
            assert_eq!(with(level, change), untrusted(why), "level {level}");
        }
    }
    let sha1: Change = |draft| draft.rsa_signature = pkcs1(5);
    assert_eq!(with(0, sha1), untrusted(ChainError::UnsupportedAlgorithm));
    assert_eq!(with(2, sha1), Ok(()));
    let twice = with(0, |draft| draft.extensions.push(draft.extensions[0].clone()));
    assert_eq!(twice, Err(EnrolError::UnreadableEkCertificate));

    let no_issuer = |name: &str| untrusted(ChainError::NotAnIssuer(name.into()));
    let last_ca: Change =
        |draft| draft.extensions = vec![extension(19, TRUE, &der(SEQUENCE, &[TRUE, &[2, 1, 0]]))];
    assert_eq!((with(1, last_ca), with(2, last_ca)), (Ok(()), no_issuer("maker, root")));
    assert_eq!(with(2, |draft| draft.extensions.clear()), no_issuer("maker, root"));
    assert_eq!(with(1, |draft| draft.extensions.push(extension(15, TRUE, &[3, 2, 1, 6]))), Ok(()));
    let signs_data = with(1, |draft| draft.extensions.push(extension(15, TRUE, &[3, 2, 7, 0x80])));
    assert_eq!(signs_data, no_issuer("ca, maker"));
}

#[test]
fn the_search_is_bounded() {
    let (key, ek) = (Key::ecc(), Key::ecc());
    let names = ["root", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
    let mut cas = vec![Draft::ca("root", "root").sign(&key, &key)];
    cas.extend(names.windows(2).map(|pair| Draft::ca(pair[1], pair[0]).sign(&key, &key)));
    // Each signature differs, so these are twenty CAs that all lead to each other.
    for _ in 0..10 {
        cas.extend([Draft::ca("a", "b"), Draft::ca("b", "a")].map(|ca| ca.sign(&key, &key)));
    }
    let cas: Vec<_> = cas.iter().map(Vec::as_slice).collect();
    let under = |issuer| check(&cas, &ek, &Draft::ek(issuer).sign(&ek, &key));
    assert_eq!(under("8"), Ok(()));
    assert_eq!(under("9"), untrusted(ChainError::TooLong));
    assert_eq!(under("a"), untrusted(ChainError::TooLong));
    assert_eq!(under("z"), untrusted(ChainError::UnknownIssuer("maker, z".into())));

    let of_size = |len| Draft { serial: vec![1; len], ..Draft::ek("root") }.sign(&ek, &key);
    assert_eq!(check(&cas, &ek, &of_size(7800)), Ok(()));
    assert_eq!(check(&cas, &ek, &of_size(8192)), Err(EnrolError::UnreadableEkCertificate));
}

#[test]
fn of_two_issuers_with_one_name_the_signer_counts() {
    let (keys, ek) = ([Key::ecc(), Key::ecc(), Key::rsa(0)], Key::ecc());
    let roots = keys.each_ref().map(|key| Draft::ca("root", "root").sign(key, key));
    let roots = roots.each_ref().map(Vec::as_slice);
    for key in &keys {
        assert_eq!(check(&roots, &ek, &Draft::ek("root").sign(&ek, key)), Ok(()));
    }
}

#[test]
fn no_damage_to_what_is_signed_goes_unnoticed() {
    let (key, ek) = (Key::ecc(), Key::rsa(0));
    let root = Draft::ca("root", "root").sign(&key, &key);
    let policy = EkPolicy::from_files([("root", &root[..])]).unwrap();
    let good = Draft::ek("root").sign(&ek, &key);
    assert_eq!(check_under(&policy, &ek, &good), Ok(()));
    let signed = 4..8 + usize::from(u16::from_be_bytes([good[6], good[7]]));
    for at in 0..good.len() {
        assert!(check_under(&policy, &ek, &good[..at]).is_err());
        for bit in 0..8 {
            let mut damaged = good.clone();
            damaged[at] ^= 1 << bit;
            assert!(check_under(&policy, &ek, &damaged).is_err() || !signed.contains(&at));
        }
    }
}

#[test]
fn a_node_may_bring_intermediates_but_no_root() {
    let (key, forger, ek) = (Key::ecc(), Key::ecc(), Key::ecc());
    let chain_of = |key: &Key| {
        let names =
            [["5", "4"], ["4", "3"], ["3", "2"], ["2", "1"], ["1", "root"], ["root", "root"]];
        names.map(|[subject, issuer]| Draft::ca(subject, issuer).sign(key, key))
    };
    let (chain, forged) = (chain_of(&key), chain_of(&forger));
    let policy = EkPolicy::from_files(chain[3..].iter().map(|der| ("ca", &der[..]))).unwrap();
    let check = |signer, issuers| {
        check_with_issuers(&policy, &ek, &Draft::ek("5").sign(&ek, signer), issuers)
    };
    assert_eq!(check(&key, Vec::new()), untrusted(ChainError::UnknownIssuer("5, maker".into())));
    assert_eq!(check(&key, chain[..3].concat()), Ok(()));
    assert_eq!(check(&key, chain.join(&[0xff; 9][..])), Ok(()));
    assert_eq!(check(&forger, forged.concat()), untrusted(ChainError::BadSignature));
}

#[test]
fn a_revocation_list_counts_only_for_its_own_issuer() {
    let (root_key, ca_key, ek) = (Key::ecc(), Key::ecc(), Key::ecc());
    let root = Draft::ca("root", "root").sign(&root_key, &root_key);
    let ca = Draft { serial: vec![5], ..Draft::ca("ca", "root") }.sign(&ca_key, &root_key);
    let certificate = Draft { serial: vec![0, 0x87], ..Draft::ek("ca") }.sign(&ek, &ca_key);
    let with = |list: Vec<u8>| check(&[&root, &ca, &list], &ek, &certificate);
    let revoked = Err(EnrolError::RevokedEkCertificate);
    assert_eq!(with(revocation_list("ca", &ca_key, &[1, 0x87])), revoked);
    assert_eq!(with(revocation_list("root", &root_key, &[5])), revoked);
    assert_eq!(with(revocation_list("ca", &ca_key, &[1, 5])), Ok(()));
    assert_eq!(with(revocation_list("ca", &ca_key, &[])), Ok(()));
    assert_eq!(with(revocation_list("root", &root_key, &[0x87])), Ok(()));
    assert_eq!(with(revocation_list("ca", &root_key, &[0x87])), Ok(()));
    let joined = revocation_list("ca", &ca_key, &[1]).repeat(2);
    assert!(EkPolicy::from_files([("two", &joined[..])]).is_err());
}

#[test]
fn a_certificates_file_says_which_kind_of_key_it_is_for() {
    let key = Key::ecc();
    let ca = Draft::ca("ca", "root").sign(&key, &key);
    for (ek, point_len) in [(Key::ecc(), Some(65)), (Key::rsa(0), None)] {
        let certificate = Draft::ek("ca").sign(&ek, &key);
        let file = EkCertificateFile::parse(&[&certificate[..], &ca].concat()).unwrap();
        assert_eq!(
            (file.certificate, &file.issuers, file.point_len),
            (certificate, &ca, point_len)
        );
    }
    assert!(EkCertificateFile::parse(b"<html>").is_none());
}
