//! Keeping the latest version of each row. A deleted key leaves a tombstone, which outranks older
//! changes that come late.
//!
//! A round sorts the changes (`changes`), reads the stored keys to find which rows they displace
//! (`search`), and rewrites those rows' files with the changes that win (`winners`). Under a
//! deadline, the changes may take several rounds, and a round several invocations.

mod changes;
mod columns;
mod keys;
mod round;
mod search;
mod tombstones;
mod unchanged;
mod winners;

use std::{collections::BTreeMap, mem};

use columns::Columns;
use lakemark_formats::same_name;
use round::Upsert;
use serde::{Deserialize, Serialize};
pub(super) use tombstones::tombstones_without;
pub(crate) use unchanged::fill_unchanged;

use super::{Lineage, row_set::RowSet};
use crate::{
    Error, Result,
    commit::OpenBatch,
    ledger::{Manifest, SourceCheckpoint},
    model::{DataFile, Reached, RowCounts},
    table::Snapshot,
};

/// What a merge does when the deadline comes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtDeadline {
    /// Its caller cannot save it.
    GoOn,
    Stop,
    /// For an invocation that has done nothing else, and so must get further.
    StopAfterProgress,
}

/// The merge of one batch's changes into the table. It can be saved part way.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Merge {
    primary_key: Vec<String>,
    /// The head's sequence and the table's version, which all that follows rests on.
    basis: Option<(u64, Option<u64>)>,
    /// The number of files of changes that earlier rounds have merged.
    merged: usize,
    round: Round,
    /// By the path of a data file or a tombstone file: the rows that are yet to be taken out.
    displaced: BTreeMap<String, RowSet>,
    adds: Vec<DataFile>,
    removes: Vec<DataFile>,
    /// The rows that have left the table, and the changes that never reach it.
    removed_rows: RowCounts,
    /// Every tombstone file that is in use.
    tombstones: Vec<DataFile>,
    /// A change has displaced a row, or has not become one.
    has_outranked: bool,
}

/// How far a round has come. Its changes are known by their numbers in sorted order.
#[derive(Default, Serialize, Deserialize)]
struct Round {
    /// The number of its files of changes, once that is decided.
    files: Option<usize>,
    /// The number of stored files that have been searched, or `None` once all are.
    searched: Option<usize>,
    /// The changes that a stored version outranks.
    outranked: RowSet,
    /// The number of changes that have been written or dropped.
    written: u64,
}

impl Merge {
    pub(crate) fn new(primary_key: &[String]) -> Self {
        Self { primary_key: primary_key.to_vec(), ..Self::default() }
    }

    /// Turns the changes that `manifest` adds into a swap. If the deadline comes first, `manifest`
    /// is as it was.
    pub(crate) async fn run(
        &mut self,
        batch: &OpenBatch<'_>,
        manifest: &mut Manifest,
        at_deadline: AtDeadline,
    ) -> Result<Reached> {
        let committer = batch.committer;
        let retracted = manifest.replaced_keys();
        if manifest.adds.is_empty() && retracted.is_empty() {
            return Ok(Reached::End);
        }

        let head = batch.hold_head().await?;
        batch.follow(&head.checkpointed_by);
        // One schema serves the stored rows and the new, so it must have all of the table's.
        let (stored, table) = committer.followed_table(&head).await?;
        manifest.check_epoch(stored.epoch)?;
        if manifest.adds.is_empty() && stored.schema.columns.is_empty() {
            return Ok(Reached::End);
        }
        let mut checkpoint = committer.manifests.source_checkpoint(&head).await?;
        let basis = Some((head.sequence, table.as_ref().map(|table| table.version)));
        let table = table.filter(|_| !manifest.replaces_all);
        if manifest.replaces_all {
            checkpoint = SourceCheckpoint { cursor: checkpoint.cursor, ..Default::default() };
        }

        if let Some(table) = &table {
            check_key(table, &checkpoint.key, &self.primary_key)?;
        }
        let schema = manifest.schema.as_ref().unwrap_or(&stored.schema);
        let columns = Columns::new(committer, schema, &self.primary_key)?;
        let mut upsert = Upsert::new(batch, &columns, table, &manifest.adds, at_deadline);
        let work = async {
            if self.basis != basis {
                let tombstones = mem::take(&mut checkpoint.tombstones);
                *self = Self { basis, tombstones, ..Self::new(&self.primary_key) };
                upsert.retract(self, retracted).await?;
            }
            upsert.run(self).await
        };
        let outcome = Box::pin(work).await;
        if Lineage::of(committer).unless_moved_on(&head, outcome).await? == Reached::Deadline {
            return Ok(Reached::Deadline);
        }

        let done = mem::take(self);
        manifest.source_checkpoint = Some(SourceCheckpoint {
            cursor: manifest.source_checkpoint.take().map_or(checkpoint.cursor, |own| own.cursor),
            tombstones: done.tombstones,
            has_outranked: committer.settings.follows()
                && (checkpoint.has_outranked || done.has_outranked),
            key: columns.key_fields().iter().map(|field| field.name().clone()).collect(),
        });
        manifest.adds = done.adds;
        manifest.removes.extend(done.removes);
        manifest.count_removed(done.removed_rows);
        Ok(Reached::End)
    }
}

/// Without its key, no stored row would ever be found again. `last` is that of the last merge.
fn check_key(table: &Snapshot, last: &[String], wanted: &[String]) -> Result<()> {
    let columns = table.columns()?;
    let is_lost = |name: &&String| {
        wanted.iter().any(|it| same_name(it, name))
            && !columns.iter().any(|it| same_name(&it.name, name))
    };
    match last.iter().find(is_lost).filter(|_| table.files().next().is_some()) {
        Some(name) => Err(Error::blocked(format!(
            "another engine has renamed or dropped {name:?}, which is the table's key. Change it \
             back, or follow it with `rename` and `primary_key`"
        ))),
        None => Ok(()),
    }
}
