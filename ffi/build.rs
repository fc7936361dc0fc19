//! Generates bindings from the installed libfabric headers.

use std::env;
use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    let library = pkg_config::Config::new()
        .atleast_version("1.17")
        .probe("libfabric")
        .inspect_err(|_| eprintln!("install libfabric-dev, or run `scripts/setup demo`"))?;

    bindgen::builder()
        .header("wrapper.h")
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_type("fi_.*|fid.*")
        .allowlist_var("FI_.*")
        // Only functions with a single symbol version. The linker would bind the others to the
        // version that it sees, whose structures are too small for a later libfabric.
        .allowlist_function("fi_(version|param_define|param_get|log|log_enabled)")
        .prepend_enum_name(false)
        .derive_default(true)
        .wrap_unsafe_ops(true)
        .generate_comments(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}
