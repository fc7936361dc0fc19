//! What the fuzz targets ask of each parser. `fuzz/README.md` says how to run them.

pub mod audit;
pub mod credentials;
pub mod enrolment;
mod member;
pub mod messages;
mod samples;
pub mod text;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

/// Gives `Some` for an input that the parser accepts, and panics if the result is wrong.
type Check = fn(&[u8]) -> Option<()>;
/// Makes inputs that the parser must accept.
type Seeds = fn() -> Vec<Vec<u8>>;

/// Parsers that share a corpus. An input's first byte picks one, so add new ones at the end.
pub struct Target(&'static [(Check, Seeds)]);

impl Target {
    /// Passes `input` to its parser.
    pub fn run(&self, input: &[u8]) {
        if let Some((&which, bytes)) = input.split_first()
            && let Some((check, _)) = self.0.get(usize::from(which))
        {
            check(bytes);
        }
    }

    /// Checks that every seed is accepted, and writes it to the folder `FUZZ_CORPUS`, if set.
    pub fn write_seeds(&self) {
        for (which, (check, seeds)) in (0..).zip(self.0) {
            for (number, seed) in seeds().iter().enumerate() {
                assert!(check(seed).is_some(), "parser {which} refuses its seed {number}");
                if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
                    let path = Path::new(&corpus).join(format!("seed-{which}-{number}"));
                    fs::write(path, [&[which], &seed[..]].concat()).unwrap();
                }
            }
        }
    }
}

/// Writes a file below this process's own folder, for a parser that takes only a path.
fn scratch_file(name: &str, contents: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    let path = FOLDER.path().join(name);
    fs::write(&path, contents)
        .or_else(|_| fs::create_dir_all(folder_of(&path)).and_then(|()| fs::write(&path, contents)))
        .unwrap();
    path
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

fn texts<T: AsRef<[u8]>>(all: &[T]) -> Vec<Vec<u8>> {
    all.iter().map(|text| text.as_ref().to_vec()).collect()
}
