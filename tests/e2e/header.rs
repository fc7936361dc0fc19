//! The C header is what its source generates. `make header` writes it.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, mut generated) = (root.join("include/rdma/fi_ext_authkey.h"), Vec::new());
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/extension/header.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if env::var_os("AUTHKEY_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read(&path).unwrap() == generated, "{path:?} is stale; run `make header`");
}
