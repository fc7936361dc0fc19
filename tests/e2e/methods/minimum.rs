//! The site's minimum. Each process under it sees a scratch folder as `/etc`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use authkey_io::host;
use authkey_proto::{DenyReason, Method};

use super::{Members, NONE_WARNING};
use crate::support::*;

const PATH: &str = "/etc/authkey/authkey.toml";

struct Etc(PathBuf);

impl Etc {
    /// With an empty `authkey` folder, and what it takes to load libfabric.
    fn new(site: &Site) -> Self {
        let etc = site.fresh("etc");
        fs::create_dir_all(etc.join("authkey")).unwrap();
        let needed = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/libibverbs.d"];
        let needed = needed.into_iter().filter(|path| Path::new(path).exists());
        run(Command::new("cp").arg("-rP").args(needed).arg(&etc)).succeeded();
        Self(etc)
    }

    fn holding(site: &Site, text: &str, mode: u32) -> Self {
        let etc = Self::new(site);
        fs::write(etc.file(), text).unwrap();
        fs::set_permissions(etc.file(), fs::Permissions::from_mode(mode)).unwrap();
        etc
    }

    fn minimum(site: &Site, method: &str) -> Self {
        Self::holding(site, &format!("minimum_method = \"{method}\"\n"), 0o644)
    }

    fn file(&self) -> PathBuf {
        self.0.join("authkey/authkey.toml")
    }

    /// `job` in a mount namespace of its own, where even root has to respect file modes.
    fn over(&self, job: Job) -> Job {
        let mut wrapper = vec!["unshare", "--mount", "--propagation=private"];
        if host::uid() != 0 {
            wrapper.extend(["--map-current-user", "--keep-caps"]);
        }
        let script = r#"mount -n --bind "$0" /etc && exec setpriv --inh-caps=-all \
            --ambient-caps=-all --bounding-set=-dac_override,-dac_read_search -- "$@""#;
        wrapper.extend(["sh", "-c", script, self.0.to_str().unwrap()]);
        job.inside(wrapper)
    }
}

#[test]
fn the_environment_cannot_go_below_the_minimum() {
    let members = Members::new();
    let site = &members.site;
    for (etc, weakest) in [
        (Etc::new(site), Method::None),
        (Etc::minimum(site, "key"), Method::Key),
        (Etc::minimum(site, "tpm"), Method::Tpm),
    ] {
        let mut bound = etc.over(members.listing("tpm,key,none")).peer(Stack::MSG);
        for method in [Method::Tpm, Method::Key, Method::None] {
            let mut free = members.listing(method.name()).peer(Stack::MSG);
            if method as u8 >= weakest as u8 {
                assert_eq!(members.method_between(&mut free, &mut bound), method);
                continue;
            }
            assert_eq!(&free.send(bound.address, "x").is("failed")["errno"], EACCES);
            assert_eq!(&bound.send(free.address, "x").is("failed")["errno"], EACCES);
            free.assert_untouched();
            assert!(free.finish().contains(DenyReason::NoCommonMethod.cause()));

            let refusal = etc.over(members.listing(method.name())).refusal();
            let cause = format!("minimum_method in {PATH} is {}", weakest.name());
            assert!(refusal.contains(&cause) && refusal.contains("authkey run"), "{refusal}");
        }
        let stderr = bound.finish();
        assert_eq!(stderr.contains(NONE_WARNING), weakest == Method::None, "{stderr}");
        assert_eq!(stderr.contains(PATH), weakest != Method::None, "{stderr}");
    }

    // Naming a key file lists `key`, and the folders that a user can name hold no configuration.
    let lax = Etc::minimum(site, "none");
    let job =
        site.key("k").env("XDG_CONFIG_HOME", &lax.0).env("AUTHKEY_HOME", lax.0.join("authkey"));
    assert!(Etc::minimum(site, "tpm").over(job.clone()).refusal().contains("rules out [key]"));
    assert_eq!(lax.over(job).peer(Stack::MSG).finish(), "");
}

#[test]
fn authkey_run_keeps_to_the_minimum() {
    let site = Site::new();
    for (minimum, method, complaint) in [
        ("key", "key", None),
        ("tpm", "tpm", None),
        ("tpm", "key", Some("rules out [key]; use the tpm method")),
        ("tmp", "tpm", Some(r#"line 1, key "minimum_method""#)),
    ] {
        let job = Etc::minimum(&site, minimum).over(site.run(&["--method", method]));
        let ran = run(&mut job.test_program("peer", &[], Stack::MSG));
        let Some(complaint) = complaint else {
            assert!(ran.succeeded().stdout.starts_with("ready"));
            continue;
        };
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(125), ""), "{ran:?}");
        assert!(ran.stderr.contains(PATH) && ran.stderr.contains(complaint), "{ran:?}");
    }
}

#[test]
fn a_configuration_that_cannot_be_used_stops_everything() {
    let site = Site::new();
    let (good, job) = ("# Ours.\nminimum_method = \"key\"\n", site.key("k"));
    let text = |text: &str| Etc::holding(&site, text, 0o644);
    let [folder, fifo, dangling, unmounted] = [(); 4].map(|()| Etc::new(&site));
    fs::create_dir(folder.file()).unwrap();
    run(Command::new("mkfifo").arg(fifo.file())).succeeded();
    symlink("/etc/nowhere", dangling.file()).unwrap();
    fs::remove_dir(unmounted.0.join("authkey")).unwrap();
    symlink("/etc/nowhere", unmounted.0.join("authkey")).unwrap();

    for (etc, cause) in [
        (text(&good.replace("key", "munge")), r#"line 2, key "minimum_method": it must be "tpm""#),
        (text(&good.replace('"', "")), r#"line 2, key "minimum_method": it is not valid TOML"#),
        (text(&good.replace("method", "methods")), r#"line 2, key "minimum_methods": there is no"#),
        (text(&format!("{good}{}", "\n".repeat(65536))), "larger than 65536 bytes"),
        (text(""), "it is empty"),
        (Etc::holding(&site, good, 0o000), "Permission denied"),
        (Etc::holding(&site, good, 0o666), "every user can write"),
        (folder, "not a regular file"),
        (fifo, "not a regular file"),
        (dangling, "leads nowhere"),
        (unmounted, "leads nowhere"),
    ] {
        let refusal = etc.over(job.clone()).refusal();
        assert!(refusal.contains(PATH) && refusal.contains(cause), "no {cause:?} in {refusal}");
    }
    assert_eq!(text(good).over(job).peer(Stack::MSG).finish(), "");
}
