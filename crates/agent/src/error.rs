use std::io;
use std::path::PathBuf;

/// Why an agent could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot create the agent's socket {0:?}: {1}; \
         name a new file in a writable folder, in at most 107 bytes"
    )]
    Bind(PathBuf, #[source] io::Error),
    #[error("cannot start the agent: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
    #[error(transparent)]
    Trust(#[from] authkey_trust::Error),
}
