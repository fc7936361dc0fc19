//! Open MPI's parameter files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Each parameter's value, by its name.
pub type Parameters = BTreeMap<String, String>;

/// What the user's own files set.
pub fn user_parameters() -> Parameters {
    let home = env::var_os("HOME").map(PathBuf::from).unwrap_or_default();
    read([".prte", ".openmpi"].map(|folder| home.join(folder).join("mca-params.conf")))
}

/// What the site's files set, for the installation that `program` is part of.
pub fn site_parameters(program: &Path) -> Parameters {
    let folder = match program.ancestors().nth(2) {
        Some(prefix) if prefix != Path::new("/usr") => prefix.join("etc"),
        _ => PathBuf::from("/etc/openmpi"),
    };
    read(["prte-mca-params.conf", "openmpi-mca-params.conf"].map(|name| folder.join(name)))
}

/// Of two values for one name, the later wins.
fn read(files: impl IntoIterator<Item = PathBuf>) -> Parameters {
    let texts = files.into_iter().filter_map(|file| fs::read(file).ok());
    texts.flat_map(|text| parse(&String::from_utf8_lossy(&text))).collect()
}

fn parse(text: &str) -> Parameters {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.trim().into(), value.trim().trim_matches('"').into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_blanks_are_no_part_of_a_value() {
        let parameters = parse("# pml = cm\npml=ucx\r\n\n  btl = \"self,tcp\" \npml = ob1\n");
        let expected = [("btl", "self,tcp"), ("pml", "ob1")];
        assert_eq!(parameters, expected.map(|(name, value)| (name.into(), value.into())).into());
    }
}
