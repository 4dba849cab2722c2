//! What the commit protocol needs of a table format.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use futures::stream::LocalBoxStream;

use super::{
    Edit, RowChange, Snapshot, Transaction, delta::Log, either::Either, iceberg::Iceberg,
    plain::PlainTable,
};
use crate::{
    Result,
    config::{Settings, TableFormat, Upstream},
    model::{Race, Time},
    ports::{Compute, FileIo},
};

/// A table's versions. `tests.rs` holds what every format must do.
#[async_trait(?Send)]
pub(crate) trait Table: Send + Sync {
    /// `None` if there is no table yet.
    async fn latest(&self) -> Result<Option<Arc<Snapshot>>>;

    /// The version that this process last read or wrote, without a request.
    fn cached(&self) -> Option<Arc<Snapshot>>;

    /// Has the next read start from nothing.
    fn forget(&self);

    /// The versions from `from` on, each with a number that tells it from the same version of a
    /// table that was made anew.
    async fn fingerprints(&self, from: u64) -> Result<Vec<(u64, u64)>>;

    /// What each version from `first` to `last` did, in order. One that has expired is `Missing`.
    fn changes(&self, first: u64, last: u64) -> LocalBoxStream<'_, Result<RowChange>>;

    /// Whether the files of `transaction` would be read rightly after it.
    fn accepts(&self, _base: Option<&Snapshot>, _transaction: &Transaction<'_>) -> bool {
        true
    }

    /// Writes the version after `base`. The race is lost if it exists, whoever wrote it.
    async fn commit(
        &self,
        base: Option<Arc<Snapshot>>,
        transaction: &Transaction<'_>,
    ) -> Result<Race>;

    /// Makes other engines see `edits`, which are committed. Anyone may, and more than once.
    async fn expose(&self, _edits: &[Edit<'_>]) -> Result<()> {
        Ok(())
    }

    /// Deletes what only [`Self::expose`] needed, once it has succeeded.
    async fn drop_staged(&self, _edits: &[Edit<'_>]) -> Result<()> {
        Ok(())
    }

    /// Lets readers start from `snapshot`, which [needs that](Snapshot::needs_checkpoint), and which
    /// forgets the files removed before `expiry`.
    async fn checkpoint(
        &self,
        _snapshot: Arc<Snapshot>,
        _expiry: Time,
        _compute: &Compute,
    ) -> Result<()> {
        Ok(())
    }

    /// When other engines removed the files at `locations`, where only earlier versions say so.
    async fn removals_by_others(
        &self,
        _locations: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, Time>> {
        Ok(BTreeMap::new())
    }

    /// Makes the versions before an [erasure](Transaction::erasure) unneeded, and returns the locations
    /// of their metadata, oldest first. No version before `first` is that erasure.
    async fn before_erasure(&self, first: u64, compute: &Compute) -> Result<Vec<String>>;

    /// The locations of the metadata that no reader has needed since `expiry`, oldest first.
    async fn expired(&self, expiry: Time) -> Result<Vec<String>>;
}

/// The table that a job writes.
pub(crate) fn of_job(io: &FileIo, settings: &Settings) -> Arc<dyn Table> {
    let store = io.store.clone();
    let log = Log::new(store.clone(), settings.log_root());
    match settings.table_format {
        TableFormat::Delta => Arc::new(log),
        TableFormat::Parquet => {
            let (staging, target) = (settings.staging_root(), settings.target.clone());
            Arc::new(PlainTable { log, store, staging, target })
        }
        TableFormat::Iceberg => Arc::new(Iceberg::of_job(io, settings)),
    }
}

/// Any table, to read from.
pub(crate) fn at(io: &FileIo, table: &Upstream) -> Arc<dyn Table> {
    let log = Log::new(io.store.clone(), table.log_root.clone());
    let iceberg = Iceberg::at(io, &table.log_root, &table.data_root);
    match table.format {
        Some(TableFormat::Delta | TableFormat::Parquet) => Arc::new(log),
        Some(TableFormat::Iceberg) => Arc::new(iceberg),
        None => Arc::new(Either::new([Box::new(log), Box::new(iceberg)])),
    }
}
