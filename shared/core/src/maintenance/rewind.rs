//! Moving the bookmark back, and taking out exactly the rows that were loaded since.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Maintenance, reloadable::Reloadable};
use crate::{
    Deadline, Error, Failure, Result,
    commit::OpenBatch,
    config::BookmarkMode,
    ledger::{
        Batch, BatchKind, FileOutcome, Head, Manifest, Rewound, Scope, SourceCheckpoint, State,
        Stored,
    },
    model::{BatchId, Time, error::some_of},
    rewrite::{Found, Lineage, Origins, Rewriter},
    table::Snapshot,
};

const CONCURRENT_CHECKS: usize = 32;

/// The point that a rewind goes back to.
#[derive(Clone, Debug)]
pub enum RewindTo {
    /// The run stays loaded.
    Run(String),
    Time(Time),
    Start,
}

/// How far to rewind, and what to take back.
#[derive(Clone, Debug)]
pub struct RewindRequest {
    pub to: RewindTo,
    /// Moves only the bookmark.
    pub keep_output: bool,
    /// Goes ahead although rows could not be loaded again.
    pub force: bool,
    /// Also takes back `skip` and `unload`.
    pub include_skipped: bool,
    /// Also takes out adopted rows.
    pub include_adopted: bool,
    pub dry_run: bool,
}

impl RewindRequest {
    /// Whether `batch` still has something that this rewind could take back.
    fn is_in_force(&self, batch: &Batch) -> bool {
        batch.state == State::Published || (batch.state == State::Unmarked && !self.keep_output)
    }

    fn takes_back(&self, kind: BatchKind) -> bool {
        match kind {
            BatchKind::Load | BatchKind::Replay => true,
            BatchKind::Skip | BatchKind::Unload => self.include_skipped,
            BatchKind::Adopt => self.include_adopted && !self.keep_output,
            BatchKind::Compact | BatchKind::Rewind | BatchKind::Rewrite => false,
        }
    }
}

/// What a rewind did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rewinding {
    pub runs: BTreeSet<String>,
    /// The files whose bookmarks go, with the rows that go with each.
    pub files: Vec<FileRows>,
    pub rows: u64,
    /// What could not be loaded again.
    pub lost: Vec<Failure>,
}

/// A source file, and how many of its rows leave the table.
#[derive(Clone, Debug, Serialize)]
pub struct FileRows {
    pub file: String,
    pub rows: u64,
}

pub(super) fn lost_file(key: &str, reason: &str) -> Failure {
    Failure { file: key.to_owned(), reason: reason.to_owned() }
}

type Batches = BTreeMap<BatchId, Stored<Batch>>;
type Manifests = BTreeMap<BatchId, Arc<Manifest>>;

/// What a rewind is to do.
struct RewindPlan {
    /// The ids of the batches that it takes back.
    undone: Vec<BatchId>,
    origins: Origins,
    found: Found,
    source_checkpoint: Option<SourceCheckpoint>,
    summary: Rewinding,
}

/// What a rewind needs of a run's record.
#[derive(Deserialize)]
struct RunEnd {
    finished_at: Option<Time>,
}

impl Maintenance {
    /// Takes back what was loaded after `request.to`, so that the next run loads it again.
    pub(crate) async fn rewind(
        &self,
        request: &RewindRequest,
        deadline: &Deadline,
    ) -> Result<Rewinding> {
        let head = self.ledger.head().await?.value;
        if request.dry_run {
            let table = self.committer.checked_table(&head).await?;
            let plan = self.plan_rewind(request, &head, table.as_deref()).await;
            return Ok(Lineage::of(&self.committer).unless_moved_on(&head, plan).await?.summary);
        }

        self.exclusively(BatchKind::Rewind, deadline, async |batch, head| {
            let prepared = self.prepare_rewind(request, batch, head).await;
            Lineage::of(&self.committer).unless_moved_on(head, prepared).await
        })
        .await
    }

    async fn prepare_rewind(
        &self,
        request: &RewindRequest,
        batch: &OpenBatch<'_>,
        head: &Head,
    ) -> Result<(Manifest, Rewinding)> {
        let rewriter = Rewriter::new(batch, head).await?;
        let table = rewriter.as_ref().map(|rewriter| &*rewriter.table);
        let plan = self.plan_rewind(request, head, table).await?;
        if !request.force {
            plan.summary.check(&self.settings.name)?;
        }

        batch.follow(&head.checkpointed_by);
        let mut manifest = Manifest {
            source_checkpoint: plan.source_checkpoint,
            rewound: Some(Rewound { batches: plan.undone, keeps_rows: request.keep_output }),
            ..Manifest::default()
        };
        if let Some(rewriter) = rewriter {
            rewriter.take_out(plan.found, &plan.origins, &mut manifest).await?;
        }
        Ok((manifest, plan.summary))
    }

    /// The last commit that stays: its place in the head's order.
    pub(crate) async fn rewind_point(&self, to: &RewindTo, batches: &Batches) -> Result<u64> {
        let published = || {
            batches.values().map(|batch| &batch.value).filter(|batch| batch.state.was_published())
        };
        let until = |time: Time| {
            published()
                .filter(|batch| batch.time <= time)
                .map(|batch| batch.sequence)
                .max()
                .unwrap_or(0)
        };

        match to {
            RewindTo::Start => Ok(0),
            RewindTo::Time(time) => Ok(until(*time)),
            RewindTo::Run(run) => {
                let of_run = published().filter(|batch| *batch.run == **run);
                if let Some(last) = of_run.map(|batch| batch.sequence).max() {
                    return Ok(last);
                }
                // A run that published nothing stands for the time at which it ended.
                match self.ledger.read_run::<RunEnd>(run).await?.finished_at {
                    Some(time) => Ok(until(time)),
                    None => Err(Error::config(format!(
                        "run {run} has not ended. Wait for it, or name an earlier one"
                    ))),
                }
            }
        }
    }

    async fn plan_rewind(
        &self,
        request: &RewindRequest,
        head: &Head,
        table: Option<&Snapshot>,
    ) -> Result<RewindPlan> {
        let batches = self.ledger.all_batches().await?;
        let point = self.rewind_point(&request.to, &batches).await?;
        let (undone, kept): (Batches, Batches) =
            batches.into_iter().filter(|(_, batch)| request.is_in_force(&batch.value)).partition(
                |(_, batch)| batch.value.sequence > point && request.takes_back(batch.value.kind),
            );
        let manifests = self.manifests.manifests(&undone).await?;

        let lineage_name = |(id, batch): (&BatchId, &Stored<Batch>)| {
            if batch.value.kind == BatchKind::Adopt { String::new() } else { id.to_string() }
        };
        let origins = Origins::Batches(if request.keep_output {
            BTreeSet::new()
        } else {
            undone.iter().map(lineage_name).collect()
        });
        let found = match table {
            Some(table) => Lineage::of(&self.committer).find_rows(table, &origins).await?,
            None => Found::default(),
        };

        let mut summary = Rewinding::of(&undone, &manifests, &found);
        // The next run computes such a table anew, so it needs no earlier cursor and loses no row.
        let recomputes = self.settings.can_recompute() && !found.rows.contains_key("");
        if !request.keep_output && !recomputes {
            summary.lost = self.beyond_recall(&undone, &manifests, &found).await?;
            summary.lost.extend(self.kept_out_by_skips(&kept, &found).await?);
        }
        let source_checkpoint = if head.checkpointed_by.is_empty() {
            None
        } else if self.settings.can_recompute() && !undone.is_empty() {
            Some(SourceCheckpoint::default())
        } else if self.settings.can_recompute() {
            None
        } else {
            Some(self.checkpoint_after(head, &kept).await?)
        };
        Ok(RewindPlan {
            undone: undone.into_keys().collect(),
            origins,
            found,
            source_checkpoint,
            summary,
        })
    }

    /// The source checkpoint of the last load that stays. If its tombstones have been merged since,
    /// the current ones stand in.
    async fn checkpoint_after(&self, head: &Head, kept: &Batches) -> Result<SourceCheckpoint> {
        let loads = kept.iter().filter(|(_, batch)| {
            batch.value.kind == BatchKind::Load
                && batch.value.state == State::Published
                && batch.value.follows.is_some()
        });
        let last =
            self.manifests.manifests(loads.max_by_key(|(_, batch)| batch.value.sequence)).await?;
        let mut source_checkpoint = last
            .into_values()
            .find_map(|manifest| manifest.source_checkpoint.clone())
            .unwrap_or_default();

        let SourceCheckpoint { tombstones: current, cursor, .. } =
            self.manifests.source_checkpoint(head).await?;
        // No rewind takes back that DMS has loaded its table again.
        if self.settings.changes.dms_full_load.is_some() {
            source_checkpoint.cursor = cursor;
        }
        let is_intact = source_checkpoint
            .tombstones
            .iter()
            .all(|file| current.iter().any(|live| live.path == file.path));
        Ok(if is_intact {
            source_checkpoint
        } else {
            SourceCheckpoint { tombstones: current, ..source_checkpoint }
        })
    }

    /// The rows that no run would bring back after the rewind.
    async fn beyond_recall(
        &self,
        undone: &Batches,
        manifests: &Manifests,
        found: &Found,
    ) -> Result<Vec<Failure>> {
        let loads = manifests.iter().filter(|(id, _)| undone[*id].value.kind != BatchKind::Unload);
        let displaced = loads
            .flat_map(|(_, manifest)| &manifest.removed_rows)
            .filter(|(batch, _)| !undone.contains_key(batch.as_str()));
        let mut lost: BTreeSet<_> = displaced
            .flat_map(|(_, files)| files.keys())
            .map(|key| lost_file(key, "earlier rows that a later run replaced"))
            .collect();
        if found.rows.contains_key("") {
            lost.insert(lost_file("", "adopted rows, which have no source"));
        }
        for (batch, files) in &found.rows {
            let is_blank = manifests
                .get(batch.as_str())
                .is_some_and(|it| it.files.is_empty() && it.replayed.is_empty());
            let reason = "its manifest was lost, so it is unknown whether the source still has it";
            lost.extend(files.keys().filter(|_| is_blank).map(|key| lost_file(key, reason)));
        }
        if self.settings.files().is_some() {
            lost.extend(self.not_reloadable(manifests, found).await?);
        }
        Ok(lost.into_iter().collect())
    }

    /// The files with `found` rows, as from a replay, that a `skip` among the `kept` batches has
    /// marked since.
    async fn kept_out_by_skips(&self, kept: &Batches, found: &Found) -> Result<Vec<Failure>> {
        let is_skip = |batch: &Stored<Batch>| batch.value.kind == BatchKind::Skip;
        if !kept.values().any(is_skip) || self.settings.bookmark == BookmarkMode::Disable {
            return Ok(Vec::new());
        }
        let keys: BTreeSet<_> = found.rows.values().flat_map(|files| files.keys()).collect();
        let keys: Vec<_> = keys.into_iter().map(String::as_str).collect();
        let mut lost = Vec::new();
        for (key, bookmark_state) in
            keys.iter().zip(self.committer.look_up(&Scope::Job, &keys).await?)
        {
            if bookmark_state.counted.and_then(|entry| kept.get(&entry.batch)).is_some_and(is_skip)
            {
                lost.push(lost_file(key, "skipped since; --include-skipped takes that back"));
            }
        }
        Ok(lost)
    }

    /// The source files and markers behind the `found` rows that no run would load again, each with
    /// the reason.
    async fn not_reloadable(&self, manifests: &Manifests, found: &Found) -> Result<Vec<Failure>> {
        // Rows that came from the quarantine go back to it.
        let of_source =
            |batch: &str| manifests.get(batch).filter(|manifest| manifest.replayed.is_empty());
        let with_rows = found.rows.iter().flat_map(|(batch, files)| {
            files.keys().filter_map(move |key| Some((key, of_source(batch)?.files.get(key)?)))
        });
        let markers = manifests
            .iter()
            .filter(|(id, _)| found.rows.contains_key(&***id))
            .flat_map(|(_, manifest)| &manifest.files)
            .filter(|(_, record)| record.outcome == FileOutcome::Marker);

        let reloadable = Reloadable::of(self).await?;
        let checks = stream::iter(with_rows.chain(markers)).map(async |(key, record)| {
            let why = reloadable.obstacle(key, record).await?;
            Ok::<_, Error>(why.map(|why| lost_file(key, why)))
        });
        let answers: Vec<_> = checks.buffered(CONCURRENT_CHECKS).try_collect().await?;
        Ok(answers.into_iter().flatten().collect())
    }
}

impl Rewinding {
    fn of(undone: &Batches, manifests: &Manifests, found: &Found) -> Self {
        let keys = manifests.values().flat_map(|manifest| manifest.files.keys());
        let mut files: BTreeMap<String, u64> = keys.map(|key| (key.clone(), 0)).collect();
        for (key, rows) in found.rows.values().flatten() {
            *files.entry(key.clone()).or_default() += rows;
        }
        let files = files.into_iter().map(|(file, rows)| FileRows { file, rows }).collect();
        let runs = undone.values().map(|batch| batch.value.run.to_string()).collect();
        Self { runs, files, rows: found.total_rows(), lost: Vec::new() }
    }

    /// Fails if rows would be lost for good.
    pub fn check(&self, job: &str) -> Result<()> {
        if self.lost.is_empty() {
            return Ok(());
        }
        Err(Error::blocked(format!(
            "job {:?} was not rewound, as these could not be loaded again: {}. Put back any files \
             that are gone or changed, rewind to before the rows that were replaced, keep the rows \
             with --keep-output, or give them up with --force",
            job,
            some_of(&self.lost)
        )))
    }
}
