//! Loading: from files, a database or an upstream table to a committed batch.

mod account;
mod content;
mod convert;
mod corrections;
mod database;
mod delivery;
mod derived;
mod dms;
mod files;
mod holds;
mod inputs;
mod moved;
mod period;
mod progress;
mod quarantine;
mod reread;
mod select;
mod sink;
mod source;
mod stream;
mod tables;
mod tally;
#[cfg(test)]
mod tests;
mod upstream;
mod whole;
mod widen;

use std::{
    cell::Cell,
    collections::BTreeSet,
    mem,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

pub(crate) use database::{Capture, Update};
pub use database::{Comparison, DifferingRange, SlotReport};
pub(crate) use files::FileGroup;

use inputs::Inputs;
use lakemark_formats::{Schema, is_at_or_below, same_name};
pub(crate) use select::is_hidden_file;
pub(crate) use sink::Output;
pub(crate) use tables::check_listing;
pub use tally::{Failure, FileCounts, RowTotals, Tally};

use crate::{
    Deadline, Error, Result,
    commit::{Begin, Committer, OpenBatch, Prepared},
    config::{DatabaseSource, Settings, WriteMode, check_apart, check_folder, default_work_folder},
    ledger::{BatchKind, Head, JobLedger, Manifest, Scope},
    model::{Reached, RunId, Runtime, digest::digest, lock, sql::Environment},
    ports::{Database, FileIo, Secrets},
    rewrite::{self, AtDeadline, Merge, Replaced},
    shape::{Erasures, QueryStep, Room, Shaper},
    table::View,
};

/// Loads one job's source into its table.
#[derive(Clone)]
pub(crate) struct Loader {
    pub(crate) settings: Arc<Settings>,
    pub(crate) runtime: Runtime,
    pub(crate) io: FileIo,
    pub(crate) ledger: JobLedger,
    pub(crate) committer: Committer,
    pub(crate) secrets: Arc<dyn Secrets>,
    pub(crate) database: Arc<dyn Database>,
    /// `None` unless the job has a query.
    inputs: Option<Arc<Inputs>>,
    /// The paths that this process has tried to widen, and could not.
    never_widened: Arc<Mutex<BTreeSet<String>>>,
    /// The job that it loads for, if its own table is another.
    redirected_from: Option<Committer>,
    /// `moved_from` is known to name where the job's files were.
    has_checked_move: Arc<AtomicBool>,
}

impl Loader {
    pub(crate) fn new(
        committer: Committer,
        secrets: Arc<dyn Secrets>,
        database: Arc<dyn Database>,
    ) -> Self {
        let Committer { settings, runtime, io, ledger, .. } = committer.clone();
        let inputs = Inputs::of(&settings, &io).map(Arc::new);
        let (never_widened, redirected_from, has_checked_move) = Default::default();
        Self {
            settings,
            runtime,
            io,
            ledger,
            committer,
            secrets,
            database,
            inputs,
            never_widened,
            redirected_from,
            has_checked_move,
        }
    }

    /// A loader for another table, which has its own bookmarks and history.
    pub(crate) fn redirected(&self, target: &str) -> Result<Self> {
        check_folder(target).map_err(Error::config)?;
        let named = |job: &str| format!("{job}@{}", &digest(target.as_bytes())[..12]);
        let settings = Settings {
            name: named(&self.settings.name),
            ledger_name: named(&self.settings.ledger_name),
            target: target.to_owned(),
            work_folder: default_work_folder(target),
            glue_table: None,
            ..Settings::clone(&self.settings)
        };
        check_apart(&settings).map_err(Error::config)?;
        let loader = Self::new(
            self.committer.for_job(settings),
            self.secrets.clone(),
            self.database.clone(),
        );
        Ok(Self { redirected_from: Some(self.committer.clone()), ..loader })
    }

    pub(crate) async fn check_source(&self) -> Result<()> {
        match self.settings.source_folder() {
            Some(folder) => self.io.store.check(folder).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn password(&self, source: &DatabaseSource) -> Result<Option<String>> {
        futures::future::OptionFuture::from(
            source.password.as_ref().map(|secret| self.secrets.reveal(secret)),
        )
        .await
        .transpose()
    }

    fn environment(&self) -> Environment {
        self.settings.sql_environment(self.runtime.now(), self.io.compute.parallelism())
    }

    /// The lookups for a new batch, whose `manifest` gains their versions.
    pub(crate) async fn latest_lookups(&self, manifest: &mut Manifest) -> Result<Vec<View>> {
        let Some(inputs) = &self.inputs else { return Ok(Vec::new()) };
        let views = inputs.latest_lookups().await?;
        manifest.inputs = views.iter().map(|view| (view.name.clone(), view.version)).collect();
        Ok(views)
    }

    /// Fails if the config leaves out a column by which rows are erased, as they would all return.
    async fn erasures(&self, head: Option<&Head>) -> Result<Arc<Erasures>> {
        let mut erasures = match (&self.redirected_from, head) {
            (Some(job), _) => match job.ledger.find_head().await? {
                // The other table knows nothing of this one's renames.
                Some(head) => Arc::new(
                    job.erasures(&head.value)
                        .await?
                        .under_every_name(&job.current_schema().await?.schema),
                ),
                None => Arc::default(),
            },
            (None, Some(head)) => self.committer.erasures(head).await?,
            (None, None) => Arc::default(),
        };
        let read = &self.settings.read;
        for (from, to) in &read.rename {
            let renamed = erasures.paths().find(|path| same_name(path, from)).cloned();
            if let Some(path) = renamed {
                Arc::make_mut(&mut erasures).add_alias(&path, to);
            }
        }
        let is_left_out = |path: &&String| {
            let is_unselected = self.settings.shaping.sql.is_none()
                && !path.contains(['.', '['])
                && read.column_for(path).is_none();
            is_unselected
                || read.drop.iter().any(|dropped| is_at_or_below(&path.replace("[]", ""), dropped))
        };
        let left_out = erasures.paths().find(is_left_out).cloned();
        match left_out {
            Some(path) => Err(Error::config(format!(
                "rows are erased by {path:?}, and would be loaded again without it. Let it \
                 through `select` and `drop`; `hash` hides its values"
            ))),
            None => Ok(erasures),
        }
    }

    /// What shapes the rows of the batch with this id, for a table with this schema.
    pub(crate) async fn shaper(
        &self,
        batch: &str,
        head: Option<&Head>,
        table: &Arc<Schema>,
        lookups: &[View],
    ) -> Result<Shaper> {
        let (settings, environment) = (&self.settings, self.environment());
        let mut shaper = Shaper::new(settings, self.secrets.as_ref(), environment, batch).await?;
        shaper.erasures = self.erasures(head).await?;
        shaper.room.never_widened.clone_from(&lock(&self.never_widened));
        if let Some((sql, inputs)) = settings.shaping.sql.as_ref().zip(self.inputs.as_ref())
            && !settings.is_derived()
        {
            let lookups = inputs.load(lookups).await?;
            let of_source = Room { is_of_source: true, ..Room::default() };
            let room = mem::replace(&mut shaper.room, of_source);
            shaper.query =
                Some(QueryStep::new(settings, sql, lookups, (table.clone(), room), environment));
        }
        Ok(shaper)
    }
}

/// One run's way of loading.
pub(crate) struct Load<'a> {
    pub(crate) loader: &'a Loader,
    pub(crate) run: &'a RunId,
    pub(crate) scope: Scope,
    pub(crate) mode: WriteMode,
    pub(crate) deadline: &'a Deadline,
    /// It has had a batch of its own, and has not only waited for others'.
    pub(crate) has_begun: Cell<bool>,
    /// The deadline came while columns were being widened, by it or by another worker.
    pub(crate) is_widening: Cell<bool>,
}

impl<'a> Load<'a> {
    /// Under the job's own bookmarks and write mode.
    pub(crate) fn new(loader: &'a Loader, run: &'a RunId, deadline: &'a Deadline) -> Self {
        let mode = loader.settings.write_mode;
        let (has_begun, is_widening) = Default::default();
        Self { loader, run, scope: Scope::Job, mode, deadline, has_begun, is_widening }
    }

    /// Takes a new batch of this run to its commit.
    async fn transact<T>(
        &self,
        head: &Head,
        prepare: impl AsyncFnOnce(&OpenBatch<'_>) -> Result<(Prepared, T)>,
    ) -> Result<T> {
        self.has_begun.set(true);
        let kind = if self.scope == Scope::Job { BatchKind::Load } else { BatchKind::Replay };
        let begin = Begin::New { head, kind, run: self.run };
        self.loader.committer.transact(begin, self.deadline, prepare).await
    }
}

/// Where a load writes its rows. An upsert's are only its input.
fn output_root(settings: &Settings, mode: WriteMode) -> String {
    if mode == WriteMode::Upsert { settings.upsert_input_root() } else { settings.staging_root() }
}

/// What an upsert's `_sequence` starts with: rows sort by the head's `sequence`, then by file.
fn sequence_prefix(sequence: u64, part: usize) -> String {
    format!("{sequence:010}.{part:06}.")
}

/// Turns a manifest of new rows into the swap that the write mode asks for, if it asks for one.
/// Only an upsert stops at the deadline, and then leaves in `merge` what must be saved.
async fn apply_write_mode(
    batch: &OpenBatch<'_>,
    mode: WriteMode,
    primary_key: &[String],
    manifest: &mut Manifest,
    merge: &mut Option<Merge>,
    at_deadline: AtDeadline,
) -> Result<Reached> {
    let applied = match mode {
        WriteMode::Append => rewrite::replace(batch, manifest).await,
        WriteMode::Upsert => {
            let merge = merge.get_or_insert_with(|| Merge::new(primary_key));
            if merge.run(batch, manifest, at_deadline).await? == Reached::Deadline {
                batch.pass_head_on();
                return Ok(Reached::Deadline);
            }
            if manifest.replaces_all {
                rewrite::overwrite(batch, &Replaced::All, manifest).await?;
            }
            Ok(())
        }
        WriteMode::Overwrite => rewrite::overwrite(batch, &Replaced::All, manifest).await,
        WriteMode::OverwritePartitions => {
            rewrite::overwrite(batch, &Replaced::Touched, manifest).await
        }
    };
    applied.map(|()| Reached::End)
}
