//! Someone else's table, of which only the folder is known.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use async_trait::async_trait;
use futures::stream::LocalBoxStream;

use super::{RowChange, Snapshot, Table, Transaction};
use crate::{
    Error, Result,
    model::{Race, Time},
    ports::Compute,
};

/// Reads as whichever of two formats finds a table.
pub(super) struct Either {
    formats: [Box<dyn Table>; 2],
    /// The index of the one that last did.
    found: AtomicUsize,
}

impl Either {
    pub(super) fn new(formats: [Box<dyn Table>; 2]) -> Self {
        Self { formats, found: AtomicUsize::new(0) }
    }

    fn found(&self) -> &dyn Table {
        self.formats[self.found.load(Relaxed)].as_ref()
    }

    async fn first<T>(
        &self,
        look: impl AsyncFn(&dyn Table) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let last = self.found.load(Relaxed);
        for index in [last, 1 - last] {
            if let Some(answer) = look(self.formats[index].as_ref()).await? {
                self.found.store(index, Relaxed);
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }
}

#[async_trait(?Send)]
impl Table for Either {
    async fn latest(&self) -> Result<Option<Arc<Snapshot>>> {
        self.first(async |table| table.latest().await).await
    }

    fn cached(&self) -> Option<Arc<Snapshot>> {
        self.found().cached()
    }

    fn forget(&self) {
        self.found().forget();
    }

    async fn fingerprints(&self, from: u64) -> Result<Vec<(u64, u64)>> {
        let look = async |table: &dyn Table| {
            Ok(Some(table.fingerprints(from).await?).filter(|found| !found.is_empty()))
        };
        Ok(self.first(look).await?.unwrap_or_default())
    }

    fn changes(&self, first: u64, last: u64) -> LocalBoxStream<'_, Result<RowChange>> {
        self.found().changes(first, last)
    }

    async fn commit(&self, _: Option<Arc<Snapshot>>, _: &Transaction<'_>) -> Result<Race> {
        Err(Error::bug("a table of no known format was written to"))
    }

    async fn before_erasure(&self, first: u64, compute: &Compute) -> Result<Vec<String>> {
        self.found().before_erasure(first, compute).await
    }

    async fn expired(&self, _: Time) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
