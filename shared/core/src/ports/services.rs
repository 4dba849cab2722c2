//! Handing work on, telling people, registering tables, and fetching secrets.

use std::time::Duration;

use async_trait::async_trait;
use lakemark_formats::Field;

use crate::{
    Error, Result,
    config::{Destination, SecretRef, TableFormat},
    model::{CatalogName, Creation, Message, Race},
};

/// Carries work to other workers, at least once and in any order.
#[async_trait]
pub trait Queue: Send + Sync {
    async fn send(&self, body: String, delay: Duration) -> Result<()>;
}

/// Carries a message to people, or to another system.
#[async_trait]
pub trait Notifier: Send + Sync {
    async fn send(&self, destination: &Destination, message: &Message) -> Result<(), Undelivered>;
}

/// Why a message did not arrive.
#[derive(Debug)]
pub struct Undelivered {
    pub error: Error,
    /// The pause that the receiver asked for.
    pub retry_after: Option<Duration>,
}

impl From<Error> for Undelivered {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

/// Looks up what a config only names.
#[async_trait]
pub trait Secrets: Send + Sync {
    async fn reveal(&self, secret: &SecretRef) -> Result<String>;
}

/// What a catalog should say of a table.
#[derive(Clone, Debug)]
pub struct CatalogTable {
    pub database: String,
    pub name: String,
    /// Marks the entry as this table's. An entry without the mark is refused.
    pub table_id: String,
    pub location: String,
    pub format: TableFormat,
    /// Partition columns too.
    pub columns: Vec<Field>,
    pub partition_by: Vec<String>,
    /// Those that the catalog may lack, or have with another location or other columns.
    pub partitions: Vec<Partition>,
    /// Those are all that the table has.
    pub drops_other_partitions: bool,
}

/// One folder of a plain Parquet table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    /// In the order of `partition_by`.
    pub values: Vec<String>,
    pub location: String,
}

/// A catalog's entry for an Iceberg table.
#[derive(Clone, Debug)]
pub struct Pointer {
    /// The current metadata file. A new table in a table bucket has none.
    pub metadata: Option<String>,
    /// What the catalog needs to swap this very entry.
    pub token: String,
}

/// What an Iceberg table's entry is to say next.
#[derive(Clone, Debug)]
pub struct NextMetadata {
    pub file: String,
    /// The table's location.
    pub table: String,
    pub columns: Vec<Field>,
}

/// Where query engines find tables.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// Creates the entry, or brings it up to date.
    async fn register(&self, table: &CatalogTable) -> Result<Creation>;

    async fn find(&self, name: &CatalogName) -> Result<Option<Pointer>>;

    /// Creates a table in a table bucket unless it exists, and returns where its files are to go.
    async fn reserve(&self, name: &CatalogName) -> Result<String>;

    /// Replaces the entry `from`, or creates one. The race can also seem lost to an earlier attempt's
    /// own success.
    async fn swap(
        &self,
        name: &CatalogName,
        from: Option<&Pointer>,
        to: &NextMetadata,
    ) -> Result<Race>;
}
