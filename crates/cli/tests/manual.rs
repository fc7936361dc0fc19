//! The manual pages and the completions keep up with the program and the provider.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

const AUTHKEY: &str = env!("CARGO_BIN_EXE_authkey");

/// What `command` prints. It must succeed with nothing on stderr.
#[track_caller]
fn output(command: &mut Command) -> String {
    let finished =
        command.output().unwrap_or_else(|why| panic!("{command:?}: {why}; run `make test`"));
    let stderr = String::from_utf8_lossy(&finished.stderr);
    assert!(finished.status.success() && stderr.is_empty(), "{command:?}: {stderr}");
    String::from_utf8_lossy(&finished.stdout).into_owned()
}

/// The words of each command below `parent`, as `--help` lists them.
fn commands(parent: &[String]) -> Vec<Vec<String>> {
    let help = output(Command::new(AUTHKEY).args(parent).arg("--help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names =
        listed.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let children = names.map(|name| [parent, &[name.into()]].concat());
    children.flat_map(|child| [commands(&child), vec![child]].concat()).collect()
}

fn all_commands() -> Vec<Vec<String>> {
    let all = commands(&[]);
    for known in ["doctor", "key create", "authority identity add"] {
        assert!(all.iter().any(|words| words.join(" ") == known), "{known} is not in {all:?}");
    }
    all
}

fn render(page: &Path) -> String {
    let mut man = Command::new("man");
    man.args(["--warnings", "--no-hyphenation", "--local-file"]).arg(page);
    output(man.env("LC_ALL", "C").env("MANWIDTH", "200").env_remove("MAN_KEEP_FORMATTING"))
}

#[test]
fn every_command_has_a_page_that_its_parent_names() {
    let folder = tempfile::tempdir().unwrap();
    output(Command::new(AUTHKEY).arg("manual").arg(folder.path()));
    let name = |words: &[String]| [&["authkey".into()], words].concat().join("-");
    let all = all_commands();
    let pages: BTreeMap<_, _> = (all.iter().map(|words| name(words)))
        .chain([name(&[])])
        .map(|name| (name.clone(), render(&folder.path().join(format!("{name}.1")))))
        .collect();
    for words in &all {
        let (page, parent) = (name(words), name(&words[..words.len() - 1]));
        assert!(pages[&page].contains(&format!("authkey {}", words.join(" "))), "{}", pages[&page]);
        assert!(pages[&parent].contains(&format!("{page}(1)")), "{parent} doesn't name {page}");
    }
    assert!(pages["authkey"].contains("fi_authkey(7)"));
}

#[test]
fn completions_offer_every_command() {
    let script = |shell| output(Command::new(AUTHKEY).args(["completions", shell]));
    let file = tempfile::NamedTempFile::new().unwrap();
    let [zsh, fish] = ["zsh", "fish"].map(script);
    fs::write(&file, script("bash")).unwrap();
    output(Command::new("bash").arg("-n").arg(file.path()));
    let complete = r#"source "$0"; COMP_WORDS=(authkey "$@" ""); COMP_CWORD=$(($# + 1))
        _authkey authkey "" "${COMP_WORDS[-2]}"; printf '%s\n' "${COMPREPLY[@]}""#;
    for words in all_commands() {
        let (name, parent) = words.split_last().unwrap();
        let offered =
            output(Command::new("bash").args(["-c", complete]).arg(file.path()).args(parent));
        assert!(offered.lines().any(|word| word == name), "{words:?} is not in {offered}");
        assert!(zsh.contains(&format!("'{name}:")), "zsh lacks {words:?}");
        assert!(fish.contains(&format!("-a \"{name}\"")), "fish lacks {words:?}");
    }
}

#[test]
fn the_providers_page_names_exactly_its_variables() {
    let variables = |text: String| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("FI_AUTHKEY_")).map(Into::into).collect()
    };
    let plugins = Path::new(AUTHKEY).parent().unwrap();
    let defined =
        variables(output(Command::new("fi_info").arg("-e").env("FI_PROVIDER_PATH", plugins)));
    assert!(defined.contains("FI_AUTHKEY_CORE"), "the plugin is missing; run `make test`");

    let page = render(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../man/fi_authkey.7"));
    let section = page.lines().skip_while(|line| *line != "ENVIRONMENT").skip(1);
    let section: Vec<_> =
        section.take_while(|line| line.is_empty() || line.starts_with(' ')).collect();
    assert_eq!(variables(section.join("\n")), defined);
}
