//! Rebuilding a job's ledger from its table and its work folder.
//!
//! The head is deleted first and written last. In between, the job refuses to load, as it does for
//! any table that its ledger does not know, so a recovery that is killed is simply made again.

mod published;
mod replay;
mod unknown;
mod written;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Serialize;

use super::{Maintenance, Values, cleanup::maker};
use crate::{
    Deadline, Error, Result,
    ledger::{
        Batch, Found, Head, Manifest, Rebuilt, SchemaChange, SchemaOf, State, StoredSchema,
        flat_counts,
    },
    model::{
        BatchId, DataFile, Race,
        error::{some_of, warn_on_error},
        time_of_id,
    },
    ports::list_all,
    table::{self, Edit, Inventory, Operation, Snapshot, TableReader, Transaction},
};
use published::Evidence;
use written::{Written, inferred_status, maker_of};

/// The lineage of this many files is in memory at a time.
const FILES_PER_READ: usize = 256;

/// What a recovery did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Recovered {
    /// `false` if the ledger agrees with the table, and so is left as it is.
    pub rebuilds: bool,
    /// The commits that were found again.
    pub batches: usize,
    pub bookmarks: usize,
    /// The table's.
    pub rows: u64,
    /// What the table and the work folder do not tell, in sentences.
    pub unknown: Vec<String>,
}

/// A ledger, ready to be written.
struct Plan {
    head: Head,
    rebuilt: Rebuilt,
    /// The data files that the last swap removed.
    removed: Vec<DataFile>,
    /// The published batches that have no manifest.
    missing: BTreeSet<BatchId>,
    /// The last erasure is not among the table's commits, as after a restore.
    lacks_erasure: bool,
    summary: Recovered,
}

impl Maintenance {
    /// With `force`, it goes ahead although the work folder has lost manifests.
    pub(crate) async fn recover(
        &self,
        force: bool,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Recovered> {
        let attempt = async || Box::pin(self.try_recover(force, dry_run, deadline)).await;
        self.committer.until_committed(deadline, attempt).await
    }

    async fn try_recover(
        &self,
        force: bool,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Recovered> {
        // A batch has its status before its manifest, and the head is ahead of the table.
        let listed = self.list_manifests().await?;
        let [item] = self.ledger.get_raw([self.ledger.head_key()]).await?;
        let head =
            item.as_ref().map(|it| self.ledger.decode_if_sound::<Head>(it)).transpose()?.flatten();
        let found = self.ledger.find_rebuildable().await?;
        self.table.forget();
        let table = self.table.latest().await?;
        self.check_recoverable(head.as_ref(), table.as_deref(), listed.is_empty()).await?;

        let is_known =
            |location: &str| maker(location).is_some_and(|(id, _)| found.batches.contains_key(id));
        if let Some(head) = head.as_ref().filter(|_| !force)
            && self.committer.disagreement(head, table.as_deref()).await?.is_none()
            && !found.is_damaged
            && listed.iter().all(|file| is_known(&file.location))
        {
            return Ok(Recovered::default());
        }
        // If the table was restored, the ledger knows of commits that it no longer has.
        let is_behind =
            |head: &Head| table.as_ref().is_some_and(|it| it.txn(&head.app_id()) >= head.txn);
        let is_trusted = head.as_ref().is_some_and(is_behind);
        if dry_run || item.is_some() {
            // What is left of the ledger stays unless a new one can be made.
            let plan = self.plan(&found, is_trusted, table.as_deref(), force).await?;
            if dry_run {
                return Ok(plan.summary);
            }
        }

        self.ledger.delete(item.map(|item| (self.ledger.head_key(), item.revision))).await?;
        let found = self.ledger.find_rebuildable().await?;
        let table = self.fence().await?;
        if self.ledger.get_raw([self.ledger.head_key()]).await? != [None] {
            return Err(Error::conflict("another worker wrote to the ledger meanwhile"));
        }
        self.expose_staged(table.as_deref()).await?;
        let mut plan = self.plan(&found, is_trusted, table.as_deref(), force).await?;
        if !plan.missing.is_empty() {
            self.write_blank_manifests(&plan.missing).await?;
            let summary = plan.summary;
            plan =
                Plan { summary, ..self.plan(&found, is_trusted, table.as_deref(), force).await? };
        }
        self.table.expose(&[edit(&[], &plan.removed)]).await?;
        self.ledger.rebuild(found, &plan.rebuilt, &plan.head, deadline).await?;
        if plan.lacks_erasure {
            self.erase_again(deadline).await?;
        }
        warn_on_error("update the catalog", self.registrar.register_table().await);
        Ok(plan.summary)
    }

    async fn erase_again(&self, deadline: &Deadline) -> Result<()> {
        let rows = self.erase(&Values::new(), None, false, deadline).await?.rows;
        if rows > 0 {
            tracing::warn!(
                "the table had {rows} row(s) that were erased before, so they are erased again"
            );
        }
        self.purge(deadline).await?.iter().for_each(|left| tracing::warn!("{left}"));
        Ok(())
    }

    async fn check_recoverable(
        &self,
        head: Option<&Head>,
        table: Option<&Snapshot>,
        has_no_manifest: bool,
    ) -> Result<()> {
        let settings = &self.settings;
        match (table, head) {
            (_, Some(head)) if head.format != settings.table_format => {
                self.committer.check_config(head).await
            }
            (Some(table), _) if table.job().is_none() => Err(Error::blocked(format!(
                "the table at {} was not written by Lakemark. Check `target`",
                settings.log_root()
            ))),
            (Some(table), _) => table.check_writable(),
            (None, Some(head)) if head.txn > 1 || (head.txn == 1 && head.plan.is_none()) => {
                self.committer.checked_table(head).await.map(drop)
            }
            // They may be the only copy of a table that has lost its log, and would be taken for dead.
            (None, _)
                if let Some(file) =
                    table::first_file(self.io.store.as_ref(), &settings.target).await? =>
            {
                Err(Error::blocked(format!(
                    "there is no table at {}, but the target has files, such as {file}. Check \
                     `table_format` and `work_folder`, restore the table's log, or empty the \
                     target to load everything again",
                    settings.log_root()
                )))
            }
            (None, None) if has_no_manifest => Err(Error::blocked(format!(
                "there is no table at {}, and no manifest in {}, so there is nothing to recover \
                 from. Check `target`, `table_format` and `work_folder`",
                settings.log_root(),
                settings.work_folder
            ))),
            (None, _) => Ok(()),
        }
    }

    /// Makes two empty commits in a row, and returns the table.
    ///
    /// A worker of the old ledger may be about to make the table's next commit. The first takes its
    /// place. The second tells even a worker of the first release that its ledger is outdated.
    async fn fence(&self) -> Result<Option<Arc<Snapshot>>> {
        let mut made = 0;
        loop {
            let Some(table) = self.table.latest().await? else { return Ok(None) };
            if made == 2 {
                return Ok(Some(table));
            }
            let mut head = Head::new(table.id().to_owned(), &self.settings);
            head.txn = table.txn(&head.app_id()) + 1;
            let transaction = Transaction {
                job: &self.settings.ledger_name,
                table_id: &head.table_id,
                partition_by: &[],
                repartition: None,
                erasure: None,
                app_id: head.app_id(),
                txn: head.txn,
                plan_mark: (head.plan_id(), head.plan_mark()),
                outcome_id: Some(head.refused_id()),
                is_blind_append: true,
                now: self.runtime.now(),
                runtime: &self.runtime,
                schema: None,
                edits: &[],
            };
            let race = self.table.commit(Some(table), &transaction).await?;
            made = if race == Race::Won { made + 1 } else { 0 };
        }
    }

    /// The old ledger's last commit may have reached the log, and not yet the table's readers.
    async fn expose_staged(&self, table: Option<&Snapshot>) -> Result<()> {
        let Some(table) = table else { return Ok(()) };
        let staging = self.settings.work_file("staging/");
        let staged = list_all(self.io.store.as_ref(), &staging, None).await?.into_iter();
        let staged: BTreeSet<_> = staged.map(|file| file.location).collect();
        let adds: Vec<_> =
            table.files().filter(|it| staged.contains(&it.location(&staging))).cloned().collect();
        self.table.expose(&[edit(&adds, &[])]).await
    }

    async fn evidence(&self, table: Option<&Snapshot>) -> Result<Evidence> {
        let mut evidence = Evidence::default();
        let Some(table) = table else { return Ok(evidence) };
        let target = &self.settings.target;
        evidence.live = table.files().map(|file| file.name().into_owned()).collect();
        evidence.proved = table.files().filter_map(maker_of).collect();
        let removed = table.removals(target).into_keys();
        evidence
            .proved
            .extend(removed.filter_map(|path| maker_of(&DataFile { path, ..DataFile::default() })));

        // Lost data files are left to `repair`, which needs a ledger.
        let Inventory { present, unlisted, .. } =
            Inventory::take(self.io.store.as_ref(), target, table).await?;
        evidence.unlisted = unlisted;
        let reader = TableReader::of(&self.io, target, table)?;
        for some in present.chunks(FILES_PER_READ) {
            for (origin, rows) in reader.lineage(some).await?.iter().flat_map(flat_counts) {
                evidence.proved.extend(time_of_id(&origin.0).map(|_| origin.0.as_str().into()));
                *evidence.rows.entry(origin).or_default() += rows;
            }
        }
        Ok(evidence)
    }

    /// What was `found` of the ledger is believed only if it `is_trusted`.
    async fn plan(
        &self,
        found: &Found,
        is_trusted: bool,
        table: Option<&Snapshot>,
        force: bool,
    ) -> Result<Plan> {
        let mut evidence = self.evidence(table).await?;
        let mut all =
            self.read_written(|file| evidence.live.contains(&*file.name()), force).await?;
        for (id, batch) in &found.batches {
            if let Some(written) =
                all.get_mut(id).filter(|it| it.is_inferred() && it.status.owner == batch.owner)
            {
                written.status = Batch { sequence: 0, ..batch.clone() };
            }

            evidence.proved.extend((is_trusted && batch.state.was_published()).then(|| id.clone()));
        }
        let published = published::infer(&all, &evidence);
        if !published.missing.is_empty() && !force {
            return Err(Error::blocked(format!(
                "{} lacks the manifests of {} batch(es) that the table was made from, such as \
                 {}. Restore it, or set `work_folder` to where it is. With --force, their files \
                 count as new, and their rows would be loaded twice",
                self.settings.work_folder,
                published.missing.len(),
                some_of(published.missing.iter().take(1))
            )));
        }

        let id = table.map_or_else(|| self.committer.new_table_id(), |table| table.id().to_owned());
        let mut head = Head::new(id, &self.settings);
        let mut rebuilt = replay::replay(&all, &published, &mut head);
        for (id, batch) in &found.batches {
            rebuilt
                .batches
                .entry(id.clone())
                .or_insert_with(|| Batch { state: State::Void, ..batch.clone() });
        }
        // Clean-up deletes only the files of batches that the ledger knows.
        let in_work_folder =
            list_all(self.io.store.as_ref(), &self.settings.work_folder, None).await?;
        for location in in_work_folder.iter().map(|file| &file.location).chain(&evidence.unlisted) {
            let name = maker(location).filter(|(id, _)| time_of_id(id).is_some());
            if let Some(name) = name.filter(|(id, _)| !published.missing.contains(*id)) {
                let void = || Batch {
                    state: State::Void,
                    ..inferred_status(name, &Manifest::default(), &self.settings)
                };
                rebuilt.batches.entry(name.0.into()).or_insert_with(void);
            }
        }
        let batches = head.sequence as usize;
        self.complete_head(&mut head, &all, table).await?;
        let has_lost_erasures = head.erasures.is_empty()
            && published.order.iter().any(|id| all[id].manifest.erasure.is_some());
        if has_lost_erasures && !force {
            return Err(Error::blocked(format!(
                "rows were erased, and {} no longer says which. Restore it. With --force, they \
                 would come back with their files until you erase them again",
                self.committer.erasures_location("")
            )));
        }

        rebuilt.schema = self.recovered_schema(&head, table).await?;
        rebuilt.source_schema = self.manifests.copied_schema(SchemaOf::Source, u64::MAX).await?;

        let last_swap = published.order.iter().rfind(|id| all[*id].status.swap);
        let mut removed = last_swap.map_or(Vec::new(), |id| all[id].manifest.removes.clone());
        removed.retain(|file| !evidence.live.contains(&*file.name()));
        let mut unknown = unknown::sentences(&self.settings, &all, &rebuilt, &published.missing);
        if has_lost_erasures || (head.erasures.is_empty() && !published.missing.is_empty()) {
            unknown
                .push("which rows were erased. Repeat any erasure before the next run".to_owned());
        }
        let summary = Recovered {
            rebuilds: true,
            batches,
            bookmarks: rebuilt.bookmarks.len(),
            rows: evidence.rows.values().sum::<i64>().unsigned_abs(),
            unknown,
        };
        let mut erasures =
            published.order.iter().filter_map(|id| all[id].manifest.erasure.as_ref());
        let lacks_erasure = table.is_some()
            && !head.erasures.is_empty()
            && !erasures.any(|it| it.file == head.erasures);
        Ok(Plan { head, rebuilt, removed, missing: published.missing, lacks_erasure, summary })
    }

    async fn complete_head(
        &self,
        head: &mut Head,
        all: &BTreeMap<BatchId, Written>,
        table: Option<&Snapshot>,
    ) -> Result<()> {
        let now = self.runtime.now();
        // An upsert ranks its rows by the sequence, so that must pass any that the old ledger gave.
        // Where the manifests do not tell, there were fewer than there have been seconds.
        let passed = |written: &Written| match written.is_inferred() {
            true => now.timestamp().unsigned_abs(),
            false => written.status.sequence + 2,
        };
        head.sequence = all.values().map(passed).fold(head.sequence, u64::max);
        head.keep_erasures(self.committer.last_erasures_file().await?);
        head.retyped = head.sequence;
        // No batch that is still under way may be published.
        head.generation = now.timestamp_micros().unsigned_abs();
        if let Some(table) = table {
            (head.txn, head.partition_by) =
                (table.txn(&head.app_id()), table.partition_columns().to_vec());
        }
        Ok(())
    }

    async fn recovered_schema(
        &self,
        head: &Head,
        table: Option<&Snapshot>,
    ) -> Result<StoredSchema> {
        let Some(table) = table else {
            return Ok(StoredSchema { retyped: head.retyped, ..StoredSchema::default() });
        };
        let (copy, columns) =
            (self.manifests.copied_schema(SchemaOf::Table, head.txn).await?, table.user_columns()?);
        let change = "recovered from the table".to_owned();
        Ok(StoredSchema {
            schema: copy.unwrap_or_default().following(&columns).within(&columns),
            retyped: head.retyped,
            epoch: 0,
            growths: table.txn(&table.schema_mark_id()).saturating_sub(1),
            history: vec![SchemaChange { at: self.runtime.now(), run_id: String::new(), change }],
        })
    }
}

fn edit<'a>(adds: &'a [DataFile], removes: &'a [DataFile]) -> Edit<'a> {
    Edit { operation: Operation::Write, run: "", adds, removes }
}
