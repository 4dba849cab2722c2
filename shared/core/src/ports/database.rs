//! A table or query in a database. Only the server compares keys, so its collations and types
//! decide their order.

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use lakemark_formats::{ReadOptions, Type};

use super::{ChangeLog, TableName, Time};
use crate::{Result, config::DatabaseSource};

#[async_trait]
pub trait Database: Send + Sync {
    /// Starts a read-only snapshot. Its shape lacks the columns that `options` leave out, if the
    /// user may not read them.
    async fn open(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
        options: &ReadOptions,
    ) -> Result<Box<dyn Session>>;

    /// Every table that is neither the server's own nor a partition of another.
    async fn tables(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
    ) -> Result<Vec<TableName>>;

    /// Connects to the log of a `source` that is captured from it.
    async fn log(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
    ) -> Result<Box<dyn ChangeLog>>;
}

#[derive(Clone, Debug)]
pub struct SourceColumn {
    pub name: String,
    pub ty: Type,
    /// Whether its order can tell new rows from old, which that of a UUID or a document cannot.
    pub is_ordered: bool,
    /// The sequence that fills it, if each connection takes several of its numbers at a time.
    pub cached_sequence: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct TableShape {
    pub columns: Vec<SourceColumn>,
    /// Indices into `columns`; empty if there is none.
    pub primary_key: Vec<usize>,
}

/// What the server knew of open transactions as the snapshot began.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// By the server's clock, no earlier than the snapshot.
    pub now: Time,
    /// The start of the oldest other transaction, among those that the user may see.
    pub oldest_start: Option<Time>,
    /// Every transaction that had written by now has a lower id. Zero if ids are unknown.
    pub next_id: u64,
    /// Every transaction with a lower id had ended.
    pub oldest_id: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct SortKey {
    pub column: usize,
    pub descending: bool,
}

/// A key, as the server prints its columns.
pub type Bound = Vec<String>;

/// The rows whose key has no null and lies in a range of the order that `keys` give. With no keys,
/// every row.
#[derive(Clone, Debug, Default)]
pub struct RowRange {
    pub keys: Vec<SortKey>,
    /// Included.
    pub from: Option<Bound>,
    /// Excluded.
    pub before: Option<Bound>,
    /// Leaves out rows whose first key column, a time, is in the future.
    pub until_now: bool,
}

#[async_trait]
pub trait Session: Send + Sync {
    fn shape(&self) -> &TableShape;

    fn moment(&self) -> Moment;

    /// The key of the row that has `offset` others between it and the start, or with `from_end` the
    /// end, of `range`.
    async fn key_at(&self, range: &RowRange, offset: u64, from_end: bool) -> Result<Option<Bound>>;

    async fn count_null_keys(&self, keys: &[SortKey]) -> Result<u64>;

    /// Whole rows in any order, as [`lakemark_formats::Chunk::of_lines`] reads them.
    async fn read(&self, range: &RowRange) -> Result<BoxStream<'_, Result<Bytes>>>;
}
