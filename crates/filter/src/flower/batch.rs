//! Runs scripts for `tc`. A host can destroy its virtual function at any line, and that must not
//! keep the later lines from the other ports.

use std::iter;

use authkey_net::Interface;

use crate::links::{Indexes, Links};
use crate::{Error, tool};

/// Runs the commands in order, and stops at the first that fails. But if that names one of the
/// `known` devices, which has since vanished or been recreated, it skips that device's commands.
pub(super) fn batch(script: &str, known: &Indexes) -> Result<(), Error> {
    let mut lines = Vec::from_iter(script.lines());
    while lines.iter().any(|line| !line.is_empty()) {
        let Err(error) = tool::run("tc", &["-batch", "-"], &(lines.join("\n") + "\n")) else {
            break;
        };
        let Error::Refused(_, message) = &error else { return Err(error) };
        let Some(at) = failed_line(message).filter(|at| *at < lines.len()) else {
            return Err(error);
        };
        let now = Links::read()?.indexes();
        let is_gone =
            |name: &Interface| known.get(name).is_some_and(|index| now.get(name) != Some(index));
        let Some(gone) = devices(lines[at]).find(is_gone) else { return Err(error) };
        // Lines are only emptied, so that a later error has the script's own line number.
        for (number, line) in lines.iter_mut().enumerate() {
            if number < at || devices(line).any(|device| device == gone) {
                *line = "";
            }
        }
    }
    Ok(())
}

/// How many lines came before the one that `tc` failed on.
pub(super) fn failed_line(message: &str) -> Option<usize> {
    let (_, number) = message.rsplit_once("Command failed -:")?;
    number.split_whitespace().next()?.parse::<usize>().ok()?.checked_sub(1)
}

fn devices(line: &str) -> impl Iterator<Item = Interface> {
    let mut words = line.split_whitespace();
    iter::from_fn(move || {
        words.find(|word| ["dev", "indev"].contains(word))?;
        words.next()?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_line_and_the_devices_in_it() {
        let message = "Error: it failed here. Command failed -:12 (exit status: 1)";
        assert_eq!([failed_line(message), failed_line("failed")], [Some(11), None]);
        let line = "filter add dev dev ingress flower indev b action mirred egress redirect dev c";
        assert_eq!(Vec::from_iter(devices(line).map(String::from)), ["dev", "b", "c"]);
    }
}
