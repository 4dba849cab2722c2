//! A database's log of changes, as a replication slot gives it.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use lakemark_formats::ReadOptions;
use serde::{Deserialize, Serialize};

use super::{Session, TableName, TableShape, Time};
use crate::{Result, config::DatabaseSource};

/// A position in the log. A transaction is *before* it if its commit record starts before it.
pub type Lsn = u64;

/// What the server allows.
#[derive(Clone, Debug, Deserialize)]
pub struct LogSetup {
    pub is_logical: bool,
    pub may_replicate: bool,
    pub has_free_slot: bool,
    /// The server gives a slot up before that fills its disk.
    pub limits_slots: bool,
    /// Whether the publication has every kind of change, or `None` if there is no publication.
    pub publishes_all: Option<bool>,
    /// As SQL spells them.
    pub user: String,
    pub publication: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// The transactions before this are no longer to be had.
    pub confirmed: Lsn,
    /// The log that the server keeps for its sake.
    pub held_bytes: u64,
    /// The server has removed log that it needs.
    pub is_lost: bool,
    /// It is of another database or another plugin.
    pub is_foreign: bool,
}

/// What the catalog says of a table whose changes are wanted.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct LoggedTable {
    pub name: TableName,
    /// As SQL spells it.
    pub sql_name: String,
    pub is_partitioned: bool,
    /// It is a table, and its changes are written to the log.
    pub is_logged: bool,
    pub is_published: bool,
    pub has_row_filter: bool,
    pub is_readable: bool,
    /// Its schema as SQL spells it, if the user may not use that.
    pub closed_schema: Option<String>,
    /// It and each of its partitions has a key that the log gives for updates and deletes.
    pub is_keyed: bool,
    /// Its size, roughly.
    pub pages: u64,
    /// The columns that the log leaves out.
    pub unlogged_columns: Vec<String>,
    pub layout: Layout,
}

/// What can change about a table, and its rows with it, without a trace in the log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Differs once the table is made anew, or has been out of the publication.
    pub identity: String,
    /// Empty if it has none.
    pub key: Vec<String>,
    pub columns: Vec<LoggedColumn>,
    /// Of the table, and then of each of its partitions.
    pub storage: Vec<Storage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedColumn {
    pub name: String,
    /// Differs once it has another type, or is made anew.
    pub definition: String,
    /// The rows that were there when it was added got a value for it.
    pub is_filled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    pub relation: u32,
    /// Differs once its rows are rewritten or truncated.
    pub file: String,
    /// Known only for a partition.
    pub is_empty: bool,
}

/// Which transactions a snapshot sees.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visibility {
    /// It sees none with this id or a later one.
    pub next: u32,
    /// Nor these.
    pub running: Vec<u32>,
    /// All that it sees are before this.
    pub end: Lsn,
}

impl Visibility {
    pub fn sees(&self, commit: &Commit) -> bool {
        // Ids wrap around.
        let is_earlier = commit.transaction.wrapping_sub(self.next).cast_signed() < 0;
        commit.lsn < self.end && is_earlier && !self.running.contains(&commit.transaction)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Commit {
    pub lsn: Lsn,
    pub transaction: u32,
    pub time: Time,
}

/// A table or a partition, as it was at the time of some changes.
#[derive(Debug)]
pub struct Relation {
    pub id: u32,
    pub columns: Vec<String>,
    /// The columns whose old values come with an update that changes one, and with a delete.
    pub identity: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cell {
    Null,
    /// A long value that an update did not touch, which the log leaves out.
    Unchanged,
    /// As [`Session::read`] gives it, but without escapes.
    Text(Bytes),
}

/// With a new row only, an insert; with an old one only, a delete.
#[derive(Debug)]
pub struct RowChange {
    pub relation: Arc<Relation>,
    pub is_update: bool,
    pub old: Option<Vec<Cell>>,
    pub new: Option<Vec<Cell>>,
}

#[derive(Debug)]
pub enum Change {
    /// What follows, up to the next of these, is one committed transaction.
    Begin(Commit),
    Row(RowChange),
    Truncate(Vec<u32>),
}

#[async_trait]
pub trait ChangeLog: Send + Sync {
    async fn setup(&self) -> Result<LogSetup>;

    /// One answer for each of `names`: `None` if there is no such table.
    async fn tables(&self, names: &[TableName]) -> Result<Vec<Option<LoggedTable>>>;

    async fn shape(&self, table: &LoggedTable, options: &ReadOptions) -> Result<TableShape>;

    /// The open transactions that may have written to `table`, each in words that stay the same.
    async fn writers(&self, table: &LoggedTable) -> Result<Vec<String>>;

    /// A snapshot of the rows and columns of `table` that the log is about.
    async fn snapshot(
        &self,
        table: &LoggedTable,
        source: &DatabaseSource,
        options: &ReadOptions,
    ) -> Result<(Box<dyn Session>, Visibility)>;

    /// How far the log can be read.
    async fn end(&self) -> Result<Lsn>;

    async fn slot(&self, name: &str) -> Result<Option<Slot>>;

    /// Waits for the transactions that have written by now.
    async fn create_slot(&self, name: &str) -> Result<()>;

    /// The transactions from the slot's position on, in the order of their commits: all that are
    /// before `upto`, and perhaps more. The slot stays where it is.
    async fn peek(&self, slot: &str, upto: Lsn) -> Result<BoxStream<'_, Result<Change>>>;

    /// Gives up the transactions before `to`. A slot that is further on stays where it is.
    async fn advance(&self, slot: &str, to: Lsn) -> Result<()>;

    async fn drop_slot(&self, name: &str) -> Result<()>;
}
