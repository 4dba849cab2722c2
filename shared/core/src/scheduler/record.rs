//! The history of runs.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::{Scheduler, Trigger, Waiting, step::Done};
use crate::{
    Compacted, Deadline, Result, Tally,
    config::BookmarkMode,
    ledger::Stored,
    model::{EventKind, RunId, Time, error::some_of, id_prefix},
    ports::Span,
};

/// Expired runs are deleted this many at a time.
const RUNS_PER_CLEAN_UP: usize = 5000;

/// How a run ended, or how far it has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Queued,
    Running,
    Succeeded,
    /// A file failed, or the run could not finish.
    Failed,
    /// The limit on concurrent runs was reached, and the job does not queue.
    Skipped,
    /// It waited for too long.
    Expired,
    Cancelled,
    TimedOut,
    /// Its worker fell silent.
    Died,
}

impl Outcome {
    /// That of a run that has `done` this, and was stopped or left to finish.
    pub(super) fn of(done: &Done, stop: Option<Self>) -> Self {
        let has_failed = done.error.is_some() || done.tally.files.failed > 0;
        stop.unwrap_or(if has_failed { Self::Failed } else { Self::Succeeded })
    }

    /// A record only moves to a later stage, whichever write lands last. The worker of a run that
    /// was taken for expired or dead may be alive after all, and know better.
    fn stage(self) -> u8 {
        match self {
            Self::Queued => 0,
            Self::Expired => 1,
            Self::Running => 2,
            Self::Died => 3,
            Self::Succeeded | Self::Failed | Self::Skipped | Self::Cancelled | Self::TimedOut => 4,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
            Self::Expired => "expired",
            Self::Cancelled => "cancelled",
            Self::TimedOut => "timed out",
            Self::Died => "died",
        })
    }
}

/// One run, as the history has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub run_id: String,
    pub job: String,
    pub trigger: Trigger,
    /// 1 for a first try.
    pub attempt: u8,
    pub bookmark: BookmarkMode,
    pub outcome: Outcome,
    pub requested_at: Time,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    #[serde(flatten)]
    pub tally: Tally,
    /// Why it could not finish.
    pub error: Option<String>,
    /// That reason lies in the config.
    #[serde(skip)]
    pub is_misconfigured: bool,
}

impl Run {
    pub(super) fn new(scheduler: &Scheduler, waiting: &Waiting, outcome: Outcome) -> Self {
        Self {
            run_id: waiting.run.to_string(),
            job: scheduler.settings.name.clone(),
            trigger: waiting.request.trigger,
            attempt: waiting.request.attempt.saturating_add(1),
            bookmark: waiting.request.bookmark(scheduler),
            outcome,
            requested_at: waiting.since,
            started_at: None,
            finished_at: None,
            tally: Tally::default(),
            error: None,
            is_misconfigured: false,
        }
    }

    pub(super) fn started(scheduler: &Scheduler, waiting: &Waiting, time: Time) -> Self {
        Self { started_at: Some(time), ..Self::new(scheduler, waiting, Outcome::Running) }
    }

    fn id(&self) -> RunId {
        self.run_id.as_str().into()
    }

    /// One sentence on how it ended.
    pub fn summary(&self) -> String {
        let Self { run_id, outcome, tally: Tally { files, rows, .. }, .. } = self;
        let rules = self.broken_rules().map(|rules| format!("; {rules}")).unwrap_or_default();
        let widened = match &self.tally.widened[..] {
            [] => String::new(),
            changes => format!("; widened {}", some_of(changes)),
        };
        // A derived table has rows, and no files.
        let of_files = match files.listed == 0 && rows.written > 0 {
            true => String::new(),
            false => format!(
                "{} file(s) ingested, {} skipped, {} failed; ",
                files.ingested, files.skipped, files.failed
            ),
        };
        format!(
            "run {run_id} {outcome}: {of_files}{} row(s) written, {} rescued{rules}{widened}",
            rows.written, rows.rescued
        )
    }

    /// How many rows broke which rules, if any did.
    pub fn broken_rules(&self) -> Option<String> {
        let broken = self.tally.expectations.iter().filter(|(_, rows)| **rows > 0);
        let counts: Vec<_> =
            broken.map(|(rule, rows)| format!("{rule} by {rows} row(s)")).collect();
        (!counts.is_empty()).then(|| format!("rules broken: {}", counts.join(", ")))
    }

    /// The summary, and whatever went wrong.
    fn details(&self) -> impl Iterator<Item = String> {
        let failures = self
            .tally
            .failures
            .iter()
            .map(|failure| format!("{}: {}", failure.file, failure.reason));
        [self.summary()].into_iter().chain(self.error.clone()).chain(failures)
    }
}

impl Scheduler {
    pub(crate) async fn find_run(&self, run: &str) -> Result<Run> {
        self.ledger.read_run(run).await
    }

    pub(super) async fn outcome_of(&self, run: &RunId) -> Result<Option<Outcome>> {
        Ok(self.ledger.get::<Run>(self.ledger.run_key(run)).await?.map(|run| run.value.outcome))
    }

    /// The latest first.
    pub(crate) async fn runs(&self, limit: usize) -> Result<Vec<Run>> {
        let span = Span { descending: true, limit: Some(limit), ..self.ledger.span("run") };
        Ok(self.ledger.range(&span).await?.into_iter().map(|(_, run)| run.value).collect())
    }

    /// Writes `run` unless its record has moved past it, and returns the record.
    async fn record(&self, run: Run) -> Result<Run> {
        let advance = |found: Option<&Run>| {
            let is_news = found.is_none_or(|found| found.outcome.stage() < run.outcome.stage());
            is_news.then(|| run.clone())
        };
        let recorded = self.ledger.update(self.ledger.run_key(&run.run_id), None, advance).await?;
        Ok(recorded.map_or(run, |stored| stored.value))
    }

    pub(crate) async fn record_unstarted(
        &self,
        waiting: &Waiting,
        outcome: Outcome,
    ) -> Result<Run> {
        let finished_at = (outcome != Outcome::Queued).then(|| self.runtime.now());
        self.record(Run { finished_at, ..Run::new(self, waiting, outcome) }).await
    }

    pub(super) async fn notice_start(&self, run: &RunId) {
        self.outbox.notice(EventKind::Start, run, run, [format!("run {run} has started")]).await;
    }

    pub(super) async fn record_start(&self, waiting: &Waiting, time: Time) -> Result<()> {
        self.notice_start(&waiting.run).await;
        self.record(Run::started(self, waiting, time)).await.map(drop)
    }

    /// Ends every run that has started, whether it had a slot, was refused or died. It tells of the
    /// end and then records it, so that a crash between them loses no message.
    pub(super) async fn record_end(
        &self,
        run: Run,
        done: Done,
        stop: Option<Outcome>,
    ) -> Result<Run> {
        let outcome = Outcome::of(&done, stop);
        let mut run = Run { outcome, tally: done.tally, error: done.error, ..run };
        for rule in self.settings.rule_names() {
            run.tally.expectations.entry(rule.to_owned()).or_default();
        }
        let id = &run.run_id;
        match run.outcome {
            Outcome::Succeeded => {
                self.outbox.notice(EventKind::Success, id, id, [run.summary()]).await
            }
            Outcome::Cancelled => {}
            _ => self.outbox.notice(EventKind::Failure, id, id, run.details()).await,
        }
        tracing::debug!(
            job = self.settings.name,
            run_id = id,
            error = run.error,
            "{}",
            run.summary()
        );
        self.record(Run { finished_at: Some(self.runtime.now()), ..run }).await
    }

    /// The oldest runs that are past their retention, and neither running nor waiting.
    async fn expired_runs(&self) -> Result<Vec<Stored<Run>>> {
        let horizon = id_prefix(self.runtime.now() - self.settings.compaction.run_retention);
        let between = Some(("0".to_owned(), horizon));
        let old = Span { between, limit: Some(RUNS_PER_CLEAN_UP), ..self.ledger.span("run") };
        let found = self.ledger.range::<Run>(&old).await?;

        let control = self.control().await?;
        let running = control.running.iter().map(|slot| &slot.of);
        let current: BTreeSet<_> = running.chain(&control.waiting).map(|one| &one.run).collect();
        Ok(found
            .into_iter()
            .filter(|(id, _)| !current.contains(&RunId::from(id.as_str())))
            .map(|(_, run)| run)
            .collect())
    }

    /// Compacts and cleans up the job's own table, and then its history.
    pub(crate) async fn compact(&self, dry_run: bool, deadline: &Deadline) -> Result<Compacted> {
        let mut done = self.maintenance.compact(dry_run, deadline).await?;
        if done.has_cleaned || self.members.is_some() {
            done.cleaned.runs = self.expire_runs(dry_run).await?;
        }
        Ok(done)
    }

    /// Deletes the records of old runs, unless this is a `dry_run`, and returns their number.
    async fn expire_runs(&self, dry_run: bool) -> Result<usize> {
        let runs = self.expired_runs().await?;
        let count = runs.len();
        if !dry_run {
            self.drop_runs(runs).await?;
        }
        Ok(count)
    }

    async fn drop_runs(&self, runs: Vec<Stored<Run>>) -> Result<()> {
        for run in runs.iter().map(|run| &run.value) {
            if run.bookmark != BookmarkMode::Enable {
                self.ledger.drop_run_bookmarks(&run.id()).await?;
            }
            if run.outcome != Outcome::Succeeded {
                self.drop_steps(&run.id()).await?;
            }
        }
        self.ledger
            .delete(runs.iter().map(|run| (self.ledger.run_key(&run.value.run_id), run.revision)))
            .await
    }
}
