//! Destroying the traces of erased rows. It needs only the hashes and may be repeated, so a
//! compaction finishes what a killed `erase` has left.

use std::{collections::BTreeSet, pin::pin};

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    Deadline, Result,
    ledger::{Batch, Head, Manifest, State},
    maintenance::{Maintenance, cleanup::maker},
    model::{
        BatchId, DataFile,
        error::{optional, some_of},
    },
    ports::list_all,
    shape::REDACTED,
    table::{Inventory, Snapshot},
};

const CONCURRENT_MANIFESTS: usize = 16;
/// A load that has just read the head may still ask for the file before the current one.
const ERASURE_FILES_KEPT: usize = 2;
/// Beside them: the name of the last one whose traces are gone. It outlives the ledger.
const PURGED: &str = "purged";

impl Maintenance {
    /// Whether an erasure has been committed, and its traces are still there.
    pub(crate) async fn must_purge(&self, head: &Head) -> Result<bool> {
        if head.erasures.is_empty() {
            return Ok(false);
        }
        let purged =
            self.io.store.read(&self.committer.erasures_location(PURGED), None, None).await;
        Ok(optional(purged)?.is_none_or(|name| name != head.erasures))
    }

    /// Returns sentences on what it has had to leave.
    pub(crate) async fn purge(&self, deadline: &Deadline) -> Result<Vec<String>> {
        let head = self.committer.finished_head(&self.runtime.new_id(), deadline).await?.value;
        if !self.must_purge(&head).await? {
            return Ok(Vec::new());
        }
        let erasures = self.committer.erasures(&head).await?;
        self.void_earlier_batches(&head, deadline).await?;
        // The log and the manifests prove which files are dead, so they are changed afterwards.
        self.clean_up_everything(deadline).await?;
        let table = self.committer.checked_table(&head).await?.unwrap_or_default();
        let left = self.delete_others_dead_files(&head, &table).await?;

        let earlier = self.table.before_erasure(erasures.version, &self.io.compute).await?;
        self.io.store.delete(&earlier).await?;
        self.delete_unused_manifests().await?;
        self.trim_manifests(&head, &table, &left, deadline).await?;
        self.erase_from_quarantine(&head, &erasures, None, false).await?;
        let redact = |text: &mut String, file: Option<&str>| {
            // A message about one of the rows' files may quote their other values.
            let is_about =
                |key: &String| Some(key.as_str()) == file || text.starts_with(&format!("{key}: "));
            if erasures.last.1.keys().any(is_about) {
                REDACTED.clone_into(text);
            }
            erasures.redact(text)
        };
        self.ledger.redact_messages(&redact).await?;
        if !table.partition_columns().is_empty() {
            self.registrar.register_anew().await?;
        }

        self.delete_earlier_erasures(&head).await?;
        self.io
            .store
            .put(&self.committer.erasures_location(PURGED), head.erasures.clone().into())
            .await?;
        let words = format!(
            "the target has files that the table does not list, and that nothing shows to be \
             dead: {}. Delete them if no other engine is writing them",
            some_of(&left)
        );
        Ok(Vec::from_iter((!left.is_empty()).then_some(words)))
    }

    /// They would be refused anyway, and until then their files are kept.
    async fn void_earlier_batches(&self, head: &Head, deadline: &Deadline) -> Result<()> {
        let mut pending = self.ledger.batches(&self.ledger.pending_ids().await?).await?;
        pending.retain(|_, batch| batch.value.generation < head.generation);
        let void = |batch: &Batch| {
            (batch.state == State::Open).then(|| Batch { state: State::Void, ..batch.clone() })
        };
        for (id, batch) in self.ledger.change_batches(pending, void).await? {
            self.committer.settle_batch(&id, batch, deadline).await?;
        }
        Ok(())
    }

    /// Clean-up leaves the files that other engines wrote. Returns the locations of those that the
    /// table has no record of.
    async fn delete_others_dead_files(
        &self,
        head: &Head,
        table: &Snapshot,
    ) -> Result<BTreeSet<String>> {
        let (store, target) = (self.io.store.as_ref(), &self.settings.target);
        let mut unlisted = Inventory::take(store, target, table).await?.unlisted;
        let ids: BTreeSet<_> = unlisted.iter().filter_map(|it| Some(maker(it)?.0)).collect();
        let batches = self.ledger.find_batches(&Vec::from_iter(ids)).await?;
        let is_later = |location: &String| {
            let batch = maker(location).and_then(|(id, _)| batches.get(id));
            batch.is_some_and(|batch| batch.value.generation >= head.generation)
        };
        unlisted.retain(|location| location.ends_with(".parquet") && !is_later(location));

        let mut removed =
            self.table.removals_by_others(&unlisted.iter().cloned().collect()).await?;
        removed.extend(
            table.removals(target).into_iter().filter_map(|(it, removal)| Some((it, removal.at?))),
        );
        let (dead, left): (Vec<_>, Vec<_>) =
            unlisted.into_iter().partition(|it| removed.contains_key(it));
        store.delete(&dead).await?;
        Ok(left.into_iter().collect())
    }

    /// Those of void batches, and of owners that had lost their batch.
    async fn delete_unused_manifests(&self) -> Result<()> {
        let listed = self.list_manifests().await?;
        let ids: BTreeSet<_> =
            listed.iter().filter_map(|it| Some(maker(&it.location)?.0)).collect();
        let batches = self.ledger.find_batches(&Vec::from_iter(ids)).await?;
        let is_unused = |location: &String| {
            let found =
                maker(location).and_then(|(id, owner)| Some((&batches.get(id)?.value, owner)));
            found.is_some_and(|(batch, owner)| {
                batch.state == State::Void
                    || (batch.state.was_published() && *batch.owner != *owner)
            })
        };
        let unused: Vec<_> = listed.into_iter().map(|it| it.location).filter(is_unused).collect();
        self.io.store.delete(&unused).await
    }

    /// A manifest has the bounds and the path of each of its files. Those that are gone leave it.
    async fn trim_manifests(
        &self,
        head: &Head,
        table: &Snapshot,
        left: &BTreeSet<String>,
        deadline: &Deadline,
    ) -> Result<()> {
        let tombstones = self.manifests.source_checkpoint(head).await?.tombstones;
        let live: BTreeSet<_> = table.files().map(DataFile::name).collect();
        let exists = |file: &DataFile| {
            live.contains(&file.name()) || left.contains(&file.location(&self.settings.target))
        };
        let trim = async |(id, batch): (BatchId, Batch)| {
            deadline.check_cancelled()?;
            let mut manifest = Manifest::clone(&*self.manifests.manifest(&id, &batch).await?);
            let count = manifest.adds.len() + manifest.removes.len();
            manifest.adds.retain(exists);
            manifest.removes.retain(exists);
            let earlier = manifest.source_checkpoint.iter_mut().flat_map(|it| &mut it.tombstones);
            let earlier =
                earlier.filter(|file| tombstones.iter().all(|live| live.path != file.path));
            let bounded =
                earlier.chain(&mut manifest.quarantined).filter_map(|it| it.stats.take()).count();
            if bounded == 0 && manifest.adds.len() + manifest.removes.len() == count {
                return Ok(());
            }
            let location = self.manifests.manifest_location(&id, &batch.owner);
            self.manifests.write_manifest(location, &manifest.into()).await
        };
        let mut pages = pin!(self.ledger.batch_pages());
        while let Some(mut batches) = pages.try_next().await? {
            batches.retain(|(_, batch)| {
                batch.state.was_published() && batch.sequence <= head.sequence
            });
            stream::iter(batches)
                .map(trim)
                .buffer_unordered(CONCURRENT_MANIFESTS)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }

    async fn delete_earlier_erasures(&self, head: &Head) -> Result<()> {
        let (store, current) =
            (self.io.store.as_ref(), self.committer.erasures_location(&head.erasures));
        let files = list_all(store, &self.committer.erasures_location(""), None).await?.into_iter();
        let up_to_current = files.map(|file| file.location).filter(|location| *location <= current);
        store.delete(&up_to_current.rev().skip(ERASURE_FILES_KEPT).collect::<Vec<_>>()).await
    }
}
