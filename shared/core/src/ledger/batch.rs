//! A batch's status. One write to it commits, or voids, any number of files.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{JobLedger, SHARDS, Stored, shard_kind};
use crate::{
    Error, Result,
    model::{BatchId, RunId, Time, WorkerId, error::shell_word},
    ports::Key,
};

pub(super) const CONCURRENT_WRITES: usize = 32;
const BATCHES_PER_PAGE: usize = 2000;

/// Where a batch is in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// Its owner is at work.
    Open,
    /// Its files are written, and anyone may publish it.
    Sealed,
    Published,
    /// It never reached the table, and never will.
    Void,
    /// It was published, and a rewind took its rows out.
    Rewound,
    /// It was published, and a rewind that kept the output took back only its bookmarks.
    Unmarked,
}

impl State {
    /// Whether it is decided if the batch reaches the table.
    pub(crate) fn is_settled(self) -> bool {
        !matches!(self, Self::Open | Self::Sealed)
    }

    /// Whether it reached the table, even if a rewind has undone it since.
    pub(crate) fn was_published(self) -> bool {
        matches!(self, Self::Published | Self::Rewound | Self::Unmarked)
    }
}

/// What a batch was opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BatchKind {
    Load,
    /// A load that leaves the bookmark alone.
    Replay,
    Skip,
    Unload,
    Adopt,
    Compact,
    Rewind,
    /// It changes the table's columns or partitions, or erases rows.
    #[serde(rename = "retype")]
    Rewrite,
}

/// Never deleted. Scans read these by the thousand, so what is usual is left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) state: State,
    pub(crate) kind: BatchKind,
    pub(crate) run: RunId,
    pub(crate) owner: WorkerId,
    /// The head's generation as read before classifying.
    pub(crate) generation: u64,
    /// The end of the lease while it is open; later, when it was published.
    pub(crate) time: Time,
    /// The head's sequence at which it was published. Until then, the last that it has seen finished.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sequence: u64,
    /// It adds or removes data files, or changes the schema.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) writes_table: bool,
    /// It removes data files, so it is a commit by itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) swap: bool,
    /// It has rows in the quarantine.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) quarantines: bool,
    /// It was prepared at this sequence, and is refused if anything was published since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) exclusive_at: Option<u64>,
    /// It has a source checkpoint that continues this batch's (empty for the first), and is refused
    /// unless that is the head's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) follows: Option<BatchId>,
    /// The owner that last saved a position in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) saved_by: Option<WorkerId>,
    /// How many of its owners let their lease run out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) deaths: u32,
    /// For a load: the digest of the options that shaped its rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) options: String,
}

impl Batch {
    /// Whether another worker may go on with it, once its lease has run out.
    pub(crate) fn can_resume(&self) -> bool {
        /// A batch that has killed this many owners since it was saved starts again from nothing.
        const DEATHS_BEFORE_VOID: u32 = 3;
        self.saved_by.is_some() && self.deaths < DEATHS_BEFORE_VOID
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl JobLedger {
    pub(crate) fn batch_key(&self, id: &BatchId) -> Key {
        self.sharded_key("batch", id)
    }

    /// Exists from just after a batch opens until someone has seen it settled. Its revision is
    /// always 1.
    pub(crate) fn pending_key(&self, id: &BatchId) -> Key {
        self.key("pending", id)
    }

    pub(crate) async fn pending_ids(&self) -> Result<Vec<BatchId>> {
        Ok(self
            .range::<()>(&self.span("pending"))
            .await?
            .into_iter()
            .map(|(id, _)| id.into())
            .collect())
    }

    /// The batches that are rewriting the table now, or were until their leases ran out.
    pub(crate) async fn open_rewrites(&self) -> Result<Vec<(BatchId, Batch)>> {
        let pending = self.batches(&self.pending_ids().await?).await?.into_iter();
        let is_one = |batch: &Batch| batch.kind == BatchKind::Rewrite && batch.state == State::Open;
        Ok(pending
            .map(|(id, batch)| (id, batch.value))
            .filter(|(_, batch)| is_one(batch))
            .collect())
    }

    pub(crate) async fn drop_pending(
        &self,
        settled: impl IntoIterator<Item = &BatchId>,
    ) -> Result<()> {
        self.delete(settled.into_iter().map(|id| (self.pending_key(id), 1))).await
    }

    pub(crate) fn missing_batch(&self, id: &BatchId) -> Error {
        Error::blocked(format!(
            "the ledger of job {:?} has lost batch {id}. Rebuild it with `lakemark recover {}`",
            self.job,
            shell_word(&self.job)
        ))
    }

    /// The statuses that exist, by id.
    pub(crate) async fn find_batches(
        &self,
        ids: &[&str],
    ) -> Result<BTreeMap<BatchId, Stored<Batch>>> {
        let found = self.get_sharded("batch", ids).await?;
        Ok(ids.iter().zip(found).filter_map(|(id, batch)| Some(((*id).into(), batch?))).collect())
    }

    /// The statuses of batches that the ledger itself has named.
    pub(crate) async fn batches(
        &self,
        ids: impl IntoIterator<Item = &BatchId>,
    ) -> Result<BTreeMap<BatchId, Stored<Batch>>> {
        let ids: Vec<_> = ids.into_iter().map(|id| &**id).collect();
        let found = self.find_batches(&ids).await?;
        match ids.iter().find(|id| !found.contains_key(**id)) {
            Some(id) => Err(self.missing_batch(&(*id).into())),
            None => Ok(found),
        }
    }

    pub(crate) async fn all_batches(&self) -> Result<BTreeMap<BatchId, Stored<Batch>>> {
        let batches = self.range_sharded("batch").await?;
        Ok(batches.into_iter().map(|(id, batch)| (id.into(), batch)).collect())
    }

    /// Every batch, in no order, and a few at a time.
    pub(crate) fn batch_pages(&self) -> impl Stream<Item = Result<Vec<(BatchId, Batch)>>> {
        let of_shard = move |shard| {
            stream::try_unfold(Some(None), move |after| async move {
                let Some(after) = after else { return Ok(None) };
                let kind = shard_kind("batch", shard);
                let (found, next) = self.page::<Batch>(&kind, after, BATCHES_PER_PAGE).await?;
                let batches = found.into_iter().map(|(id, batch)| (id.into(), batch.value));
                Ok(Some((batches.collect(), next.map(Some))))
            })
        };
        stream::iter(0..SHARDS).flat_map(of_shard)
    }

    /// Changes a batch for as long as `change` finds it in a state that it applies to, and returns
    /// it as it then is.
    pub(crate) async fn change_batch(
        &self,
        id: &BatchId,
        known: Stored<Batch>,
        change: impl Fn(&Batch) -> Option<Batch>,
    ) -> Result<Stored<Batch>> {
        self.update(self.batch_key(id), Some(known), |batch| change(batch?))
            .await?
            .ok_or_else(|| self.missing_batch(id))
    }

    pub(crate) async fn change_batches(
        &self,
        batches: BTreeMap<BatchId, Stored<Batch>>,
        change: impl Fn(&Batch) -> Option<Batch>,
    ) -> Result<BTreeMap<BatchId, Stored<Batch>>> {
        let change = &change;
        let changes = batches.into_iter().map(|(id, known)| async move {
            let batch = self.change_batch(&id, known, change).await?;
            Ok((id, batch))
        });
        stream::iter(changes).buffered(CONCURRENT_WRITES).try_collect().await
    }
}
