//! How a job is doing.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Inspector;
use crate::{
    Error, HeldFile, Outcome, Result, Run, SchemaChange,
    config::{Source, Upstream},
    ingest::check_listing,
    ledger::{Head, Stored},
    model::{Column, Time, columns},
    ports::list_all,
    table,
};

/// Queued and skipped runs may be newer than the last that ended, so the search for that starts
/// with this many.
const RUNS_SEARCHED: usize = 20;

/// A job's runs, and what needs attention.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub job: String,
    pub suspended: bool,
    /// The last that started and ended.
    pub last_run: Option<Run>,
    /// The schedule's next slot.
    pub next_run: Option<Time>,
    /// When the table last gained rows.
    pub loaded_at: Option<Time>,
    /// That is longer ago than `stale_after`.
    pub stale: bool,
    /// Run ids.
    pub running: Vec<String>,
    pub queued: Vec<String>,
    pub held: Vec<HeldFile>,
    /// Counts those that `held` leaves out too.
    pub held_count: usize,
    /// The rows that were loaded under other options than the job has now.
    pub outdated_rows: u64,
}

/// Which held files a [`Status`] lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldList {
    All,
    /// A hundred at most, which costs the same however many there are.
    First,
}

/// A job's columns, and how they came to be.
#[derive(Clone, Debug, Serialize)]
pub struct SchemaReport {
    pub columns: Vec<Column>,
    pub partition_by: Vec<String>,
    /// The latest last.
    pub history: Vec<SchemaChange>,
}

impl Inspector {
    pub(crate) async fn status(&self, list: HeldList) -> Result<Status> {
        let held = async {
            match list {
                HeldList::First => self.ledger.first_held().await,
                HeldList::All => {
                    let held = self.ledger.held_files().await?;
                    let count = held.len();
                    Ok((held, count))
                }
            }
        };
        let (control, head, (held, held_count)) =
            futures::try_join!(self.scheduler.control(), self.ledger.find_head(), held)?;
        let now = self.runtime.now();
        let loaded_at = head.as_ref().and_then(|head| head.value.loaded_at);
        let options = self.settings.shaping_digest();
        let counts = head.iter().flat_map(|head| &head.value.rows_by_options);
        let outdated =
            counts.filter(|(theirs, _)| **theirs != options && self.settings.can_reload());
        let outdated_rows = outdated.map(|(_, rows)| rows.unsigned_abs()).sum();
        let stale_after = self.settings.triggers.stale_after;
        let last_run = self.last_ended_run().await?;

        Ok(Status {
            job: self.settings.name.clone(),
            suspended: control.suspended,
            last_run,
            next_run: if control.suspended { None } else { self.scheduler.next_slots(1).pop() },
            loaded_at,
            stale: loaded_at.zip(stale_after).is_some_and(|(time, limit)| time + limit <= now),
            running: control
                .running
                .into_iter()
                .filter(|slot| slot.until > now)
                .map(|slot| slot.of.run.to_string())
                .collect(),
            queued: control.waiting.into_iter().map(|waiting| waiting.run.to_string()).collect(),
            held,
            held_count,
            outdated_rows,
        })
    }

    async fn last_ended_run(&self) -> Result<Option<Run>> {
        let has_ended = |run: &&Run| run.started_at.is_some() && run.outcome != Outcome::Running;
        let mut limit = RUNS_SEARCHED;
        loop {
            let runs = self.scheduler.runs(limit).await?;
            match runs.iter().find(has_ended) {
                None if runs.len() == limit => limit *= 10,
                found => return Ok(found.cloned()),
            }
        }
    }

    pub(crate) async fn schema(&self) -> Result<SchemaReport> {
        // The ledger's columns are still worth showing if the table is lost or damaged.
        let stored = match self.committer.current_schema().await {
            Err(error) => {
                tracing::warn!(
                    "these are the ledger's columns, which may lack the table's: {error}"
                );
                self.ledger.stored_schema().await?
            }
            Ok(current) => current,
        };
        Ok(SchemaReport {
            columns: columns(&stored.schema.columns),
            partition_by: self.settings.partition_by.clone(),
            history: stored.history,
        })
    }

    /// The sizes of the table's data files.
    pub(crate) async fn file_sizes(&self) -> Result<Vec<u64>> {
        let table = if self.settings.has_table() { self.table.latest().await? } else { None };
        Ok(table.iter().flat_map(|table| table.files()).map(|file| file.size).collect())
    }

    /// Tries each thing that a run depends on, changing nothing. Returns what was tried, with its
    /// outcome.
    pub(crate) async fn checks(&self) -> Vec<(&'static str, Result<()>)> {
        let mut checks = Vec::new();
        let head = self.ledger.find_head().await;
        checks.push(("ledger", head.clone().map(drop)));

        match &self.settings.source {
            Source::Files(source) => checks.push(("source", self.check_files(&source.root).await)),
            Source::Table(upstream, _) => checks.push(("source", self.check_input(upstream).await)),
            Source::Database(_) => checks.push(("source", self.check_database().await)),
            Source::Query | Source::Family(_) | Source::Nothing => {}
        }
        for table in self.settings.shaping.sql.iter().flat_map(|sql| &sql.tables) {
            checks.push(("input", self.check_input(table).await));
        }

        match head {
            Ok(Some(Stored { value: head, .. })) => {
                let target = async {
                    self.committer.checked_table(&head).await?;
                    self.committer.check_config(&head).await
                };
                // Under another format, the log would be looked for in the wrong folder.
                let is_same_format = head.format == self.settings.table_format;
                let target = if is_same_format {
                    target.await
                } else {
                    self.committer.check_config(&head).await
                };
                checks.push(("target", target));
                checks.push(("work folder", self.check_work_folder(&head).await));
            }
            Ok(None) if self.settings.has_table() => {
                let vacant = match self.committer.occupied_target(false).await {
                    Ok(None) => Ok(()),
                    Ok(Some(error)) | Err(error) => Err(error),
                };
                checks.push(("target", vacant));
            }
            _ => {}
        }

        for secret in self.settings.secrets() {
            checks.push(("secret", self.loader.secrets.reveal(secret).await.map(drop)));
        }
        checks
    }

    async fn check_input(&self, input: &Upstream) -> Result<()> {
        table::at(&self.io, input).latest().await?.map_or(Ok(()), |table| table.check_readable())
    }

    pub(super) async fn check_database(&self) -> Result<()> {
        let Some(source) = self.settings.database() else { return Ok(()) };
        let password = self.loader.password(source).await?;
        self.loader.database.open(source, password, &self.settings.read).await.map(drop)
    }

    /// Every published batch must have its manifest, and the one with the cursor must be sound.
    async fn check_work_folder(&self, head: &Head) -> Result<()> {
        // Statuses come first, since a batch is published only after its manifest is written.
        let batches = self.ledger.all_batches().await?;
        let listed =
            list_all(self.io.store.as_ref(), &self.settings.work_file("manifests/"), None).await?;
        let listed: BTreeSet<_> = listed.into_iter().map(|object| object.location).collect();
        let missing: Vec<_> = batches
            .iter()
            .filter(|(_, batch)| batch.value.state.was_published())
            .map(|(id, batch)| self.manifests.manifest_location(id, &batch.value.owner))
            .filter(|location| !listed.contains(location))
            .collect();
        if let Some(first) = missing.first() {
            return Err(Error::blocked(format!(
                "the work folder lacks {} of the job's manifests, such as {first}. Restore it from \
                 a backup, or set `work_folder` to where it has moved",
                missing.len()
            )));
        }
        self.manifests.source_checkpoint(head).await.map(drop)
    }

    /// Listing and reading are separate permissions, so it reads one byte too.
    async fn check_files(&self, root: &str) -> Result<()> {
        self.loader.check_source().await?;
        let page = self.io.store.list(root, None, None).await?;
        check_listing(self.settings.file_source()?, &page.objects)?;
        match page.objects.iter().find(|object| object.size > 0 && self.admits(&object.location)) {
            Some(object) => self.io.store.read(&object.location, None, Some(0..1)).await.map(drop),
            None => Ok(()),
        }
    }
}
