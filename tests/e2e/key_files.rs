//! Key files as people make them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use authkey_io::host;
use authkey_proto::DenyReason;

use crate::support::*;

fn written(site: &Site, contents: impl AsRef<[u8]>, mode: u32) -> PathBuf {
    let path = site.fresh("key");
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    path
}

fn holder(site: &Site, file: &Path) -> Job {
    site.provider().env("FI_AUTHKEY_KEY_FILE", file)
}

#[test]
fn one_key_written_in_different_ways_connects() {
    let site = Site::new();
    let generated = fs::read_to_string(site.key_file("generated")).unwrap();
    // As `openssl rand -base64 60` wraps it.
    let wrapped =
        "Zk3vX0b1mQ9sT7uHc2RrL8yWp4dNe6aJ5oGiVt+KxBqzE/lCfUYhMwSjD0nPA1g7\nr8Ou2IeT5bXc9KmL";
    for key in [generated.trim(), wrapped] {
        let plain = holder(&site, &written(&site, format!("{key}\n"), 0o600));
        let mut target = plain.peer(Stack::MSG);
        for text in [
            key.to_owned(),
            format!("{key}\n").replace('\n', "\r\n"),
            format!("\n \t{key}  \n\n"),
            format!("\u{feff}{key}\r\n"),
            format!("{key}\u{a0}\n"),
        ] {
            // As a secret store mounts it: read-only, behind a link.
            let link = site.fresh("link");
            symlink(written(&site, &text, 0o400), &link).unwrap();
            holder(&site, &link).peer(Stack::MSG).send(target.address, "same").is("ok");
            assert_eq!(target.receive(), b"same", "{text:?}");
        }

        let last = if key.ends_with('0') { '1' } else { '0' };
        let other = written(&site, format!("{}{last}\n", &key[..key.len() - 1]), 0o600);
        let sent = holder(&site, &other).peer(Stack::MSG).send(target.address, "other");
        assert_eq!(&sent.is("failed")["errno"], EACCES);
        plain.await_denial(DenyReason::BadProof);
    }
}

#[test]
fn what_is_not_a_private_key_file_is_refused_with_the_remedy() {
    let site = Site::new();
    let key = fs::read_to_string(site.key_file("generated")).unwrap();
    let private = |contents: &[u8]| written(&site, contents, 0o600);
    let utf16: Vec<_> = key.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [fifo, socket, dangling] = ["fifo", "socket", "dangling"].map(|name| site.path(name));
    run(Command::new("mkfifo").args(["-m", "600"]).arg(&fifo)).succeeded();
    UnixListener::bind(&socket).unwrap();
    symlink("nowhere", &dangling).unwrap();
    let sparse = private(key.as_bytes());
    fs::File::options().write(true).open(&sparse).unwrap().set_len(1 << 30).unwrap();

    let (keygen, chmod) = ("authkey keygen FILE", "chmod 600");
    let mut cases = vec![
        (private(b""), "holds 0 bytes", keygen),
        (private(&[0; 74]), "holds 0 bytes", keygen),
        (private(b"hunter2\n"), "holds 7 bytes of key, and 32 is the least", keygen),
        (private(&key.as_bytes()[..60]), "cut short", keygen),
        (private(format!("\"{}\"", key.trim()).as_bytes()), "added to", keygen),
        (private(&utf16), "UTF-16", keygen),
        (sparse, "larger than 4096 bytes", keygen),
        (written(&site, &key, 0o640), "mode 640", chmod),
        (written(&site, &key, 0o604), "mode 604", chmod),
        (written(&site, &key, 0o620), "mode 620", chmod),
        (site.path("."), "not a regular file", keygen),
        (fifo, "not a regular file", keygen),
        (socket, "not a regular file", keygen),
        ("/dev/zero".into(), "not a regular file", keygen),
        (dangling, "No such file", keygen),
    ];
    if host::uid() == 0 {
        let foreign = private(key.as_bytes());
        std::os::unix::fs::chown(&foreign, Some(65534), None).unwrap();
        cases.push((foreign, "belongs to another user", "of your own"));
    }
    for (file, cause, remedy) in cases {
        let stderr = holder(&site, &file).refusal();
        for part in [file.to_str().unwrap(), cause, remedy] {
            assert!(stderr.contains(part), "no {part:?} in {stderr}");
        }
        assert!(!stderr.contains(&key[9..25]) && !stderr.contains("hunter2"), "{stderr}");
    }
    assert_eq!(holder(&site, &private(key.as_bytes())).peer(Stack::MSG).finish(), "");
}
