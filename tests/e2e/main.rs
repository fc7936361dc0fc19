//! Black-box tests: real processes, through libfabric's public API. `make test` builds what they
//! need and runs them on tcp; `rdma-core-ci` runs the same program on verbs.

mod clock;
mod denial;
mod departures;
mod doctor;
mod examples;
mod features;
mod forgery;
mod full_disk;
mod header;
mod hosts;
mod intruders;
mod key_commands;
mod key_files;
mod keys;
mod many_keys;
mod methods;
mod misuse;
mod mpi;
mod mpi_dynamic;
mod mpi_settings;
mod raw_tcp;
mod revocation;
mod run;
mod shared_keys;
mod shortages;
mod startup;
mod stopped;
mod support;
mod vendor;
mod verdict;
