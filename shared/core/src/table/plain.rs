//! A plain Parquet table: a folder that follows a private Delta log in the work folder.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};

use super::{Edit, Operation, RowChange, Snapshot, Table, Transaction, delta::Log};
use crate::{
    ErrorKind, Result,
    model::{DataFile, Race, Time},
    ports::{Compute, Store},
};

const CONCURRENT_COPIES: usize = 16;

pub(super) struct PlainTable {
    pub(super) log: Log,
    pub(super) store: Arc<dyn Store>,
    /// Where new files wait until they are committed, since a glob over `target` would read them.
    pub(super) staging: String,
    pub(super) target: String,
}

/// Adopted files are in place already.
fn staged<'a>(edits: &'a [Edit]) -> impl Iterator<Item = &'a DataFile> {
    edits.iter().filter(|edit| edit.operation != Operation::Convert).flat_map(|edit| edit.adds)
}

#[async_trait(?Send)]
impl Table for PlainTable {
    /// Copies before it deletes, so that a reader in between sees rows twice rather than not at
    /// all.
    async fn expose(&self, edits: &[Edit<'_>]) -> Result<()> {
        let Self { store, staging, target, .. } = self;
        let copy = async |file: &DataFile| {
            let to = file.location(target);
            match store.copy(&file.location(staging), &to).await {
                // Another finisher has copied it, and dropped the staged file.
                Err(error) if error.is(ErrorKind::Missing) && store.stat(&to).await?.is_some() => {
                    Ok(())
                }
                other => other,
            }
        };
        stream::iter(staged(edits))
            .map(copy)
            .buffer_unordered(CONCURRENT_COPIES)
            .try_collect::<()>()
            .await?;

        let removes = edits.iter().flat_map(|edit| edit.removes);
        store.delete(&removes.map(|file| file.location(target)).collect::<Vec<_>>()).await
    }

    async fn drop_staged(&self, edits: &[Edit<'_>]) -> Result<()> {
        let locations: Vec<_> = staged(edits).map(|file| file.location(&self.staging)).collect();
        self.store.delete(&locations).await
    }

    async fn latest(&self) -> Result<Option<Arc<Snapshot>>> {
        self.log.latest().await
    }

    fn cached(&self) -> Option<Arc<Snapshot>> {
        self.log.cached()
    }

    fn forget(&self) {
        self.log.forget();
    }

    async fn fingerprints(&self, from: u64) -> Result<Vec<(u64, u64)>> {
        self.log.fingerprints(from).await
    }

    fn changes(&self, first: u64, last: u64) -> LocalBoxStream<'_, Result<RowChange>> {
        self.log.changes(first, last)
    }

    async fn commit(
        &self,
        base: Option<Arc<Snapshot>>,
        transaction: &Transaction<'_>,
    ) -> Result<Race> {
        self.log.commit(base, transaction).await
    }

    async fn checkpoint(
        &self,
        snapshot: Arc<Snapshot>,
        expiry: Time,
        compute: &Compute,
    ) -> Result<()> {
        self.log.checkpoint(snapshot, expiry, compute).await
    }

    async fn before_erasure(&self, first: u64, compute: &Compute) -> Result<Vec<String>> {
        self.log.before_erasure(first, compute).await
    }

    async fn expired(&self, expiry: Time) -> Result<Vec<String>> {
        self.log.expired(expiry).await
    }
}
