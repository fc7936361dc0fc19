//! Every function that C can call runs under the panic guard, whose own test is beside it.
//! The macro `entry_points` defines most of them. This checks that macro, and the few that it doesn't.

use std::fs;
use std::path::Path;

/// The functions that don't begin with the guard, and what they have before it or in its place.
const EXCEPTIONS: [(&str, &str); 1] =
    [("fi_prov_ini", "unsafe { libfabric::provider::register::<")];

fn sources(folder: &Path) -> String {
    let read =
        |path: &Path| if path.is_dir() { sources(path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

/// The name of each `extern "C"` function that `source` defines, and whether it is guarded.
fn entries(source: &str) -> Vec<(String, bool)> {
    let lines = source.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let code = lines.collect::<Vec<_>>().join(" ");
    let judge = |definition: &str| {
        let name = definition.split(['(', '<']).next().unwrap();
        let body = definition.split_once('{').unwrap().1.trim_start();
        // A function that returns no status keeps its result in a variable.
        let body = match body.split_once("; ") {
            Some((first, rest)) if first.starts_with("let mut value = ") => rest,
            _ => body,
        };
        let excepted =
            EXCEPTIONS.iter().any(|(known, start)| *known == name && body.starts_with(start));
        (name.to_owned(), excepted || body.trim_start_matches("$crate::").starts_with("guard("))
    };
    code.split("extern \"C\" fn ").skip(1).map(judge).collect()
}

#[test]
fn every_entry_from_c_is_guarded() {
    let late = "extern \"C\" fn late() -> c_int {\n work();\n guard(|| Ok(()))\n}";
    assert_eq!(entries(late), [("late".into(), false)]);

    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut entries =
        entries(&(sources(&root.join("src")) + &sources(&root.join("crates/libfabric/src"))));
    assert!(entries.iter().any(|(name, _)| name.starts_with("$name")), "{entries:?}");
    entries.retain(|(_, guarded)| !guarded);
    assert_eq!(entries, []);
}
