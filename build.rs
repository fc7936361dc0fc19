//! Link settings of the provider library.

fn main() {
    // libfabric calls dlclose on its plugins while a thread of ours may still be running.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
