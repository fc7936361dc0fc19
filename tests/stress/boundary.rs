//! Every function that C can call runs under the panic guard, whose own test is beside it.

use std::fs;
use std::path::Path;

/// The functions that don't begin with the guard, and what they have before it or in its place.
const EXCEPTIONS: [(&str, &str); 6] = [
    ("domain", "unsafe { domain2("),
    ("endpoint", "unsafe { endpoint2("),
    ("insertsvc", "unsafe { insertsym("),
    ("no_scalable_endpoint", "-Errno::NOSYS.0"),
    ("read_nothing", "-Errno::AGAIN.0"),
    // A queue's, where it only hands a lower provider's call back to that provider.
    ("$read", "if let Some(Ok((ops, home))) = unsafe { INSIDE.get()"),
];

fn sources(folder: &Path) -> String {
    let read = |path: &Path| match path.is_dir() {
        true => sources(path),
        false => fs::read_to_string(path).unwrap(),
    };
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
            _ => body.trim_start_matches("let status = ").trim_start_matches("super::"),
        };
        let excepted = EXCEPTIONS.iter().any(|(it, start)| *it == name && body.starts_with(start));
        (
            name.to_owned(),
            excepted || body.starts_with("guard(") || body.starts_with("guard_count("),
        )
    };
    code.split("extern \"C\" fn ").skip(1).map(judge).collect()
}

#[test]
fn every_entry_from_c_is_guarded() {
    let late = "extern \"C\" fn late() -> c_int {\n work();\n guard(|| Ok(()))\n}";
    assert_eq!(entries(late), [("late".into(), false)]);

    let mut entries = entries(&sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")));
    assert!(entries.len() > 50, "{entries:?}");
    entries.retain(|(_, guarded)| !guarded);
    assert_eq!(entries, []);
}
