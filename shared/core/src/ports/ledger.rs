//! Small items with conditional writes.

use async_trait::async_trait;

use crate::Result;

/// An item's place: DynamoDB's `pk` and `sk`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub partition: String,
    pub sort: String,
}

/// What is stored under a [`Key`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// Rises by one with each write.
    pub revision: u64,
    /// Unique to the write, so that a retry can recognise its own success.
    pub writer: String,
    /// The version of the stored format.
    pub format: u32,
    /// JSON.
    pub body: String,
}

/// A put or a delete that happens only if the item is as expected.
#[derive(Clone, Debug)]
pub struct Write {
    pub key: Key,
    /// The revision that the item must have, or `None` if there must be no item.
    pub expected: Option<u64>,
    /// `None` deletes.
    pub item: Option<Item>,
}

/// The known outcome of a [`Write`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Written {
    Done,
    /// The condition failed against this item.
    Refused(Option<Item>),
}

/// Part of a partition, in the byte order of its sort keys.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub partition: String,
    /// The first and last sort key, both included.
    pub between: Option<(String, String)>,
    pub descending: bool,
    pub limit: Option<usize>,
}

/// Every read is strongly consistent. Nothing is atomic beyond one item.
#[async_trait]
pub trait Ledger: Send + Sync {
    /// One answer per key, in order. Keys may repeat.
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>>;

    /// Sort keys with their items.
    async fn range(&self, span: &Span) -> Result<Vec<(String, Item)>>;

    /// Independent writes to distinct keys, with one outcome each. After an error, any of them may
    /// have landed.
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>>;

    /// Destroys what its storage still has of items that were replaced or deleted.
    async fn purge(&self) -> Result<()> {
        Ok(())
    }
}
