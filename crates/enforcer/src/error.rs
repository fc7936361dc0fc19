/// Why the enforcer could not start, or one of its commands failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("under [enforcer]: {0}")]
    Settings(String),
    #[error(transparent)]
    Filter(#[from] authkey_filter::Error),
    #[error(transparent)]
    Client(#[from] authkey_authority_client::Error),
    #[error(transparent)]
    Config(#[from] authkey_io::site::ConfigError),
}
