//! How an attempt ended, where no way of ending is an error.

/// The outcome of a compare-and-swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Race {
    Won,
    /// Another write came first, and nothing was changed.
    Lost,
}

/// The outcome of creating something unless it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Creation {
    Created,
    Existed,
}

/// Where work stopped that a later worker can continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reached {
    End,
    Deadline,
}
