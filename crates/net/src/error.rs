/// A value that can't be used. The text has the cause and a remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

/// Refuses a `count` of `what` that is over `limit`.
pub fn at_most(limit: usize, count: usize, what: &str) -> Result<(), Error> {
    if count > limit {
        return Err(Error(format!("there are {count} {what}; use at most {limit}")));
    }
    Ok(())
}
