//! Bindings to libfabric's public and provider headers.

#![allow(non_camel_case_types, non_upper_case_globals, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
