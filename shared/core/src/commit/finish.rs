//! Carrying out the head's plan. Any number of workers may do so at once, or again after a crash at
//! any step.

use std::{collections::BTreeMap, sync::Arc};

use super::{Committer, schema::following};
use crate::{
    Error, Result,
    ledger::{Batch, BatchKind, Head, Manifest, Rewound, SchemaOf, State, Stored},
    model::{BatchId, Race, Time, error::warn_on_error},
    table::{Edit, Operation, Snapshot, Transaction},
};

type Batches = BTreeMap<BatchId, Stored<Batch>>;

/// What a plan's transaction did to the table.
#[derive(PartialEq, Eq)]
enum TableOutcome {
    Applied,
    /// The table had changed under the plan, so only the transaction's number was committed.
    Refused,
}

impl Committer {
    /// `known` are statuses that need not be read again. Returns the plan's batches, settled.
    pub(super) async fn finish(&self, stored: Stored<Head>, mut known: Batches) -> Result<Batches> {
        let head = stored.value.clone();
        let plan = head.plan.clone().unwrap_or_default();
        let unknown: Vec<_> =
            plan.publish.iter().chain(&plan.refuse).filter(|id| !known.contains_key(*id)).collect();
        known.extend(self.ledger.batches(unknown).await?);
        let mut take = |ids: &[BatchId]| {
            ids.iter().filter_map(|id| known.remove_entry(id)).collect::<Batches>()
        };
        let batches = take(&plan.publish);
        let refused = take(&plan.refuse);

        // A void batch here is a refused swap, whose manifest clean-up may have taken.
        let manifests = self
            .manifests
            .manifests(batches.iter().filter(|(_, batch)| batch.value.state != State::Void))
            .await?;
        let work: Vec<_> = manifests
            .iter()
            .map(|(id, manifest)| (&batches[id].value, manifest.as_ref()))
            .collect();
        let applied = !work.is_empty()
            && (!plan.writes_table || self.apply(&head, &work).await? == TableOutcome::Applied);
        let edits = edits(&work);
        if applied {
            self.table.expose(&edits).await?;
        }

        let outcome = if applied { State::Published } else { State::Void };
        let now = self.runtime.now();
        let (mut settled, refused) = futures::try_join!(
            self.settle_sealed(batches.clone(), outcome, head.sequence, now),
            self.settle_sealed(refused, State::Void, head.sequence, now)
        )?;

        let mut finished = Head { plan: None, lease: None, ..head.clone() };
        for (id, batch) in settled.iter().filter(|(_, batch)| batch.value.state.was_published()) {
            let manifest =
                manifests.get(id).ok_or_else(|| Error::bug("a void batch was published"))?;
            self.follow_up(id, &batch.value, manifest, &mut finished).await?;
        }
        self.close_plan(stored, &finished).await?;

        settled.extend(refused);
        let (pointers, staged, checkpoint) = futures::join!(
            self.ledger.drop_pending(settled.keys()),
            self.table.drop_staged(&edits),
            self.checkpoint_if_due(plan.writes_table)
        );
        warn_on_error("delete pending pointers", pointers);
        warn_on_error("delete staged files", staged);
        warn_on_error("write a checkpoint", checkpoint);
        Ok(settled)
    }

    /// Moves those of `batches` that are still sealed to `state`.
    async fn settle_sealed(
        &self,
        batches: Batches,
        state: State,
        sequence: u64,
        time: Time,
    ) -> Result<Batches> {
        let settle = |batch: &Batch| {
            (batch.state == State::Sealed).then(|| Batch { state, sequence, time, ..batch.clone() })
        };
        self.ledger.change_batches(batches, settle).await
    }

    /// Replaces the head that has the plan with `finished`, unless another finisher has.
    async fn close_plan(&self, planned: Stored<Head>, finished: &Head) -> Result<()> {
        let sequence = planned.value.sequence;
        let repartitions = finished.partition_by != planned.value.partition_by;
        let generations_gained = finished.generation - planned.value.generation;
        let close = |found: Option<&Head>| {
            let found = found.filter(|found| found.sequence == sequence && found.plan.is_some())?;
            // The layout may change, and the generation with it, until the first table commit.
            Some(Head {
                generation: found.generation + generations_gained,
                format: found.format,
                partition_by: if repartitions { finished } else { found }.partition_by.clone(),
                ..finished.clone()
            })
        };
        self.ledger.update(self.ledger.head_key(), Some(planned), close).await.map(drop)
    }

    /// What a published batch changes in the ledger. It comes after the table commit: rows go
    /// before their bookmarks.
    async fn follow_up(
        &self,
        id: &BatchId,
        batch: &Batch,
        manifest: &Arc<Manifest>,
        head: &mut Head,
    ) -> Result<()> {
        if let Some(Rewound { batches, keeps_rows }) = &manifest.rewound {
            let state = if *keeps_rows { State::Unmarked } else { State::Rewound };
            let undo = |batch: &Batch| {
                let is_undone = batch.state == state || batch.state == State::Rewound;
                (!is_undone).then(|| Batch { state, ..batch.clone() })
            };
            self.ledger.change_batches(self.ledger.batches(batches).await?, undo).await?;
            head.generation += 1;
        }
        if manifest.changes_layout() {
            self.ledger.record_retype(head.sequence, manifest, &batch.run).await?;
            head.retyped = head.sequence;
            head.generation += 1;
        }
        if let Some(partitioning) = &manifest.partitioning {
            head.partition_by.clone_from(&partitioning.columns);
        }
        if let Some(erasure) = &manifest.erasure {
            head.erasures.clone_from(&erasure.file);
            // A load that began before it does not know what to leave out.
            head.generation += 1;
        }
        if manifest.source_checkpoint.is_some() {
            head.checkpointed_by = id.to_owned();
            // A file that another batch has taken for new may be one that no longer counts.
            head.generation += u64::from(manifest.replaces_all);
        }
        if manifest.files.values().any(|record| record.rows > 0) {
            head.loaded_at = Some(batch.time);
        }
        let counts_rows = !(head.rows_by_options.is_empty() && batch.options.is_empty());
        let earlier = manifest.removed_rows.keys().filter(|it| counts_rows && !it.is_empty());
        let earlier =
            self.ledger.find_batches(&earlier.map(String::as_str).collect::<Vec<_>>()).await?;
        head.count_rows(batch, manifest, |id| Some(&earlier.get(id)?.value.options));
        Ok(())
    }

    /// Commits the plan to the table, exactly once.
    async fn apply(&self, head: &Head, work: &[(&Batch, &Manifest)]) -> Result<TableOutcome> {
        let is_swap = work.iter().any(|(batch, _)| batch.swap);
        loop {
            let (snapshot, stored) =
                futures::try_join!(self.checked_table(head), self.ledger.stored_schema())?;
            let txn = |id: &str| snapshot.as_ref().map_or(0, |snapshot| snapshot.txn(id));
            if txn(&head.app_id()) > head.txn {
                return Err(Error::conflict("another worker finished this commit"));
            }
            if txn(&head.app_id()) == head.txn {
                let is_marked = |id: String| txn(&id) == head.txn;
                let was_applied = if is_swap {
                    is_marked(head.applied_id())
                } else {
                    !is_marked(head.refused_id())
                };
                return Ok(if was_applied { TableOutcome::Applied } else { TableOutcome::Refused });
            }

            let table = snapshot.as_deref();
            let schema = following(&stored, table)?;
            // Another engine may have typed or spelt a column otherwise since the rows were
            // written.
            let agreed_epoch = schema.covers(&stored.schema).then_some(stored.epoch);
            let can_apply =
                work.iter().all(|(batch, manifest)| allows(table, agreed_epoch, batch, manifest));
            let schema =
                work.iter().fold(schema, |schema, (_, manifest)| manifest.applied_to(schema));
            let edits = edits(work);
            let partitioning = work.iter().find_map(|(_, manifest)| manifest.partitioning.as_ref());
            let erasure = work.iter().find_map(|(_, manifest)| manifest.erasure.as_ref());
            let mut transaction = Transaction {
                job: &self.settings.ledger_name,
                table_id: &head.table_id,
                partition_by: partitioning.map_or(&head.partition_by, |it| &it.columns),
                repartition: partitioning.map(|it| &it.hidden[..]),
                erasure: erasure.map(|it| it.id.as_str()),
                app_id: head.app_id(),
                txn: head.txn,
                outcome_id: is_swap.then(|| head.applied_id()),
                plan_mark: (head.plan_id(), head.plan_mark()),
                is_blind_append: !is_swap,
                now: self.runtime.now(),
                runtime: &self.runtime,
                schema: Some((schema, stored.mark())),
                edits: &edits,
            };
            let can_apply = can_apply && self.table.accepts(table, &transaction);
            if !can_apply {
                (transaction.repartition, transaction.erasure) = (None, None);
                transaction.outcome_id = (!is_swap).then(|| head.refused_id());
                (transaction.is_blind_append, transaction.edits) = (true, &[]);
                // A table cannot begin without a schema.
                transaction.schema.take_if(|_| table.is_some());
            }
            if let Some((schema, mark)) = &transaction.schema {
                let grows = table.is_none_or(|table| table.txn(&table.schema_mark_id()) != *mark);
                let alters = work.iter().any(|(_, manifest)| manifest.changes_layout());
                if alters || (grows && schema.has_own_names()) {
                    self.manifests.copy_schema(SchemaOf::Table, head.txn, schema).await?;
                }
            }
            if self.table.commit(snapshot, &transaction).await? == Race::Won {
                // After a stall longer than the log's retention, the entry may have been free
                // because it expired.
                if (is_swap || !can_apply)
                    && self.ledger.head().await?.value.sequence != head.sequence
                {
                    self.table.forget();
                    return Err(Error::conflict("another worker finished this commit"));
                }
                return Ok(if can_apply { TableOutcome::Applied } else { TableOutcome::Refused });
            }
        }
    }

    async fn checkpoint_if_due(&self, wrote_table: bool) -> Result<()> {
        if !wrote_table {
            return Ok(());
        }
        let interval = self.io.tuning.checkpoint_interval;
        let Some(snapshot) = self.table.cached().filter(|table| table.needs_checkpoint(interval))
        else {
            return Ok(());
        };
        let expiry = self.removal_expiry(&snapshot).await?;
        self.table.checkpoint(snapshot, expiry, &self.io.compute).await
    }
}

fn edits<'a>(work: &[(&'a Batch, &'a Manifest)]) -> Vec<Edit<'a>> {
    let edit = |&(batch, manifest): &(&'a Batch, &'a Manifest)| Edit {
        operation: operation(batch.kind, manifest),
        run: &batch.run,
        adds: &manifest.adds,
        removes: &manifest.removes,
    };
    work.iter().map(edit).collect()
}

fn operation(kind: BatchKind, manifest: &Manifest) -> Operation {
    match kind {
        _ if manifest.erasure.is_some() => Operation::Delete,
        _ if manifest.partitioning.as_ref().is_some_and(|it| it.keeps_rows) => Operation::Optimize,
        BatchKind::Load | BatchKind::Replay | BatchKind::Skip => Operation::Write,
        BatchKind::Unload | BatchKind::Rewind => Operation::Delete,
        BatchKind::Adopt => Operation::Convert,
        BatchKind::Compact => Operation::Optimize,
        BatchKind::Rewrite => Operation::ChangeColumn,
    }
}

/// The publisher never rewrites. It only checks that the table is still as the batch found it.
///
/// `agreed_epoch` is that of the ledger's schema, unless the table contradicts that schema.
fn allows(
    table: Option<&Snapshot>,
    agreed_epoch: Option<u64>,
    batch: &Batch,
    manifest: &Manifest,
) -> bool {
    let Some(table) = table else { return manifest.removes.is_empty() };
    // A rewrite works under the table's own schema, and another schema would have other files.
    let is_load = matches!(batch.kind, BatchKind::Load | BatchKind::Replay);
    let has_right_types =
        !is_load || manifest.adds.is_empty() || agreed_epoch == Some(manifest.schema_epoch);
    let may_remove = batch.kind == BatchKind::Compact || !table.is_append_only();
    // A file that another engine appended during a retype has the old type.
    let has_old_type =
        manifest.widened.is_empty() || table.is_changed_by(&manifest.widened).unwrap_or(true);
    let leaves_old_type = manifest.changes_layout()
        && has_old_type
        && manifest.removes.len() != table.files().count();

    has_right_types
        && !leaves_old_type
        && (manifest.partitioning.is_some()
            || manifest.adds.iter().all(|file| table.has_layout_of(file)))
        && manifest.removes.iter().all(|file| may_remove && table.is_live(file))
}
