//! Asking for a run.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Run, Scheduler, Task, Waiting};
use crate::{
    Error, Result,
    config::{BookmarkMode, Source, WriteMode},
    ingest::Loader,
    ledger::is_default,
};

/// What started a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    #[default]
    Manual,
    /// A file's event, which is loaded at once.
    Event,
    Schedule,
    /// Files arrived, and the job waits before it loads them.
    Arrival,
    TableUpdate,
    Continuous,
    Reconcile,
    /// A dead worker left a batch that can be continued.
    Recovery,
}

/// What a run is to do, where that differs from the job's config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub trigger: Trigger,
    /// The tries before this one.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u8,
    #[serde(skip_serializing_if = "is_default")]
    pub bookmark: Option<BookmarkMode>,
    #[serde(skip_serializing_if = "is_default")]
    pub write_mode: Option<WriteMode>,
    /// Below the source.
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: String,
    /// Lists everything, whatever `look_back` says.
    #[serde(skip_serializing_if = "is_default")]
    pub everything: bool,
    /// A replay of what was loaded after the run `from`, up to and with the run `to`.
    #[serde(skip_serializing_if = "is_default")]
    pub from: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub to: Option<String>,
    /// Another table, with bookmarks of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub target: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_files: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_bytes: Option<u64>,
    /// Its source is the job's quarantine.
    #[serde(skip_serializing_if = "is_default")]
    pub replays_quarantine: bool,
    /// A table that follows a database's log is copied anew.
    #[serde(skip_serializing_if = "is_default")]
    pub copies_again: bool,
}

impl Request {
    pub(crate) fn by(trigger: Trigger) -> Self {
        Self {
            trigger,
            everything: trigger == Trigger::Reconcile,
            // `pause` and `disable` apply to scans only.
            bookmark: (trigger == Trigger::Event).then_some(BookmarkMode::Enable),
            ..Self::default()
        }
    }

    /// Whatever the bookmark lacks, however much that is.
    pub(crate) fn unbounded() -> Self {
        Self {
            bookmark: Some(BookmarkMode::Enable),
            max_files: Some(u64::MAX),
            max_bytes: Some(u64::MAX),
            ..Self::default()
        }
    }

    pub(super) fn bookmark(&self, scheduler: &Scheduler) -> BookmarkMode {
        self.bookmark.unwrap_or(scheduler.settings.bookmark)
    }

    pub(super) fn write_mode(&self, scheduler: &Scheduler) -> WriteMode {
        self.write_mode.unwrap_or(scheduler.settings.write_mode)
    }

    /// The most files and bytes that the run may take on.
    pub(super) fn bounds(&self, scheduler: &Scheduler) -> (u64, u64) {
        let limits = &scheduler.settings.runs;
        let files = self.max_files.or(limits.max_files);
        let bytes = self.max_bytes.or(limits.max_bytes);
        (files.unwrap_or(u64::MAX), bytes.unwrap_or(u64::MAX))
    }

    /// The job that loads into this run's own target, if it has one.
    pub(super) fn redirected(&self, scheduler: &Scheduler) -> Result<Option<Loader>> {
        self.target.as_deref().map(|target| scheduler.loader.redirected(target)).transpose()
    }

    /// Refuses what `job` cannot do.
    pub(super) fn check(&self, scheduler: &Scheduler) -> Result<()> {
        let settings = &scheduler.settings;
        let mode = self.write_mode(scheduler);
        let has_files = settings.files().is_some();
        let is_replay = self.from.is_some() || self.to.is_some();
        let can_replay =
            self.bookmark(scheduler) == BookmarkMode::Pause && has_files && self.to.is_some();
        let changes_mode = mode != settings.write_mode;
        let has_cursor = matches!(settings.source, Source::Database(_)) && self.target.is_none();

        let is_unusual = changes_mode || self.bookmark(scheduler) != BookmarkMode::Enable;
        let fault = if settings.log().is_some() && (is_unusual || self.target.is_some()) {
            "a log is always read from its slot, into the job's own table, so it takes none of \
             --bookmark, --write-mode and --target; `lakemark recopy` copies a table anew"
        } else if settings.is_family()
            && (is_replay || self.target.is_some() || !self.prefix.is_empty())
        {
            "--from, --to, --target and --prefix are about one table; name a member, as FAMILY.TABLE"
        } else if is_replay && !can_replay {
            "--from and --to go with `--bookmark pause` and a source of files, \
             and --from needs --to"
        } else if !self.prefix.is_empty() && !has_files {
            "--prefix needs a source of files"
        } else if settings.can_recompute()
            && (changes_mode || self.bookmark(scheduler) == BookmarkMode::Pause)
        {
            "a derived or following table is always what its inputs make it, so it takes neither \
             --write-mode nor the bookmark \"pause\"; `--bookmark disable` computes it anew"
        } else if self.replays_quarantine && (settings.is_derived() || !settings.has_table()) {
            "only a job with a `source` replays its quarantine; `lakemark run` computes a derived \
             table again once its rules or its inputs have changed"
        } else if changes_mode && has_cursor {
            "--write-mode would leave the bookmark of a database behind; use `lakemark reset`, \
             or another --target"
        } else if mode.overwrites() && self.bounds(scheduler) != Self::unbounded().bounds(scheduler)
        {
            "an overwrite must read all its files in one run, so it cannot go with `max_files` \
             or `max_bytes`"
        } else if mode == WriteMode::OverwritePartitions && settings.partition_by.is_empty() {
            "overwriting partitions needs `partition_by`"
        } else if mode == WriteMode::Upsert && changes_mode {
            "an upsert needs `write_mode = \"upsert\"` in the config"
        } else {
            return Ok(());
        };
        Err(Error::config(fault))
    }
}

impl Scheduler {
    /// Queues a run for whoever ticks next. The record says whether it was queued or skipped.
    pub(crate) async fn request(&self, request: Request) -> Result<Run> {
        request.check(self)?;
        let waiting = Waiting::new(self, request);
        let outcome = self.change_control(|control| control.enqueue(self, waiting.clone())).await?;
        self.record_unstarted(&waiting, outcome).await
    }

    /// Queues a run, and has a deployed worker start it without waiting for a tick.
    pub(crate) async fn request_remotely(&self, request: Request) -> Result<Run> {
        // First, so that no run is queued by a command that then fails.
        self.queue()?;
        let run = self.request(request).await?;
        self.send(vec![self.new_work(Task::Wake, 0)], Duration::ZERO).await?;
        Ok(run)
    }
}
