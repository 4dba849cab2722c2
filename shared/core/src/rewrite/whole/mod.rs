//! Going through every data file of a table for one commit: to widen or alter its columns, to
//! repartition it, or to erase rows.
//!
//! Files are rewritten in bins while others go on committing. Only the last ones are rewritten with
//! the head held. At a deadline the bins so far are saved for the next worker.

mod alter;
mod cast;
mod convert;
mod erase;
mod repartition;
mod widen;

use std::collections::BTreeSet;

use lakemark_formats::{Moved, Schema};
use serde::{Deserialize, Serialize};

use super::{Lineage, Rewriter};
use crate::{
    Deadline, Error, Result,
    commit::{Committer, OpenBatch, Prepared},
    ledger::{Head, Manifest},
    model::{BatchId, DataFile, RowCounts, bins, deadline::Backoff},
    table::Snapshot,
};
pub(crate) use alter::Alter;
pub(crate) use erase::Erase;
pub(crate) use repartition::Repartition;
pub(crate) use widen::Widen;

/// After this many rounds, others must wait, however much they have committed meanwhile.
const ROUNDS_UNHELD: u32 = 3;
const FILES_PER_BIN: usize = 1000;

/// What is done to the rows.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Recipe {
    Widen(Widen),
    Alter(Alter),
    Repartition(Repartition),
    Erase(Erase),
}

/// What a recipe makes of the table as it is now.
#[derive(PartialEq, Eq)]
enum Plan {
    /// There is nothing to commit.
    Nothing,
    /// No data file is concerned.
    SchemaOnly,
    GoOn,
    /// The bins so far were written for another schema.
    StartAgain,
}

/// Data files that have been dealt with together.
#[derive(Default, Serialize, Deserialize)]
struct Bin {
    /// They stay as they are.
    kept: Vec<DataFile>,
    removes: Vec<DataFile>,
    adds: Vec<DataFile>,
    removed_rows: RowCounts,
    counts: Counts,
}

/// What became of the rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) rows: u64,
    pub(crate) moved: Moved,
}

/// A rewrite, as it is saved in `progress/`.
#[derive(Serialize, Deserialize)]
pub(crate) struct TableRewrite {
    recipe: Recipe,
    bins: Vec<Bin>,
}

/// A rewrite that is ready to be committed.
pub(crate) struct Rewritten {
    pub(crate) recipe: Recipe,
    pub(crate) counts: Counts,

    pub(crate) removed_rows: RowCounts,
}

/// Whose turn it is once nobody is rewriting the table.
pub(crate) enum Turn {
    /// That of the rewrite which was saved in this batch.
    Saved(BatchId),
    Free {
        has_waited: bool,
    },
}

/// Why a round ended.
enum Round {
    Complete,
    /// The recipe has learnt something, and must plan again.
    Refuted,
    OutOfTime,
}

impl Turn {
    /// Two rewrites at once would each outdate the other.
    pub(crate) async fn next(committer: &Committer, deadline: &Deadline) -> Result<Self> {
        let (mut backoff, mut has_waited) = (Backoff::new(), false);
        loop {
            deadline.check_late(&committer.runtime)?;
            let now = committer.runtime.now();
            let others = committer.ledger.open_rewrites().await?;
            let Some((id, _)) = others.iter().find(|(_, other)| other.time > now) else {
                let saved = others.into_iter().find(|(_, other)| other.can_resume());
                return Ok(saved.map_or(Self::Free { has_waited }, |(id, _)| Self::Saved(id)));
            };
            deadline.check(&committer.runtime)?;
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for batch {id}, which is rewriting the table");
            }
            backoff.wait(&committer.runtime).await;
        }
    }
}

impl Recipe {
    /// Whether both would do the same.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Alter(ours), Self::Alter(theirs)) => ours.changes == theirs.changes,
            (Self::Repartition(ours), Self::Repartition(theirs)) => ours.columns == theirs.columns,
            (Self::Erase(ours), Self::Erase(theirs)) => ours.id == theirs.id,
            _ => false,
        }
    }

    fn plan(
        &mut self,
        committer: &Committer,
        schema: &Schema,
        table: Option<&Snapshot>,
    ) -> Result<Plan> {
        if !matches!(self, Self::Widen(_)) {
            table.map_or(Ok(()), Snapshot::check_removable)?;
        }
        match self {
            Self::Widen(widen) => widen.plan(schema, table),
            Self::Alter(alter) => alter.plan(schema),
            Self::Repartition(repartition) => repartition.plan(&committer.settings, schema),
            Self::Erase(_) => Ok(Plan::GoOn),
        }
    }

    /// `None` if the recipe must plan again.
    async fn rewrite(
        &mut self,
        rewriter: &Rewriter<'_>,
        schema: &Schema,
        files: Vec<DataFile>,
    ) -> Result<Option<Bin>> {
        match self {
            Self::Widen(widen) => widen.rewrite(rewriter, files).await,
            Self::Alter(alter) => alter.rewrite(rewriter, schema, files).await.map(Some),
            Self::Repartition(it) => it.rewrite(rewriter, schema, files).await.map(Some),
            Self::Erase(erase) => erase.rewrite(rewriter, schema, files).await.map(Some),
        }
    }
}

impl TableRewrite {
    pub(crate) fn new(recipe: Recipe) -> Self {
        Self { recipe, bins: Vec::new() }
    }

    /// Goes on with the rewrite that an earlier owner of `batch` saved.
    pub(crate) async fn resume(batch: &OpenBatch<'_>) -> Result<(Prepared, Option<Rewritten>)> {
        batch.saved::<Self>().await?.prepare(batch).await
    }

    /// Gives `None` if it is saved for the next worker.
    pub(crate) async fn prepare(
        mut self,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Option<Rewritten>)> {
        let committer = batch.committer;
        let mut rounds = 0;
        loop {
            let is_last = rounds >= ROUNDS_UNHELD;
            let head = match is_last {
                true => batch.hold_head().await?,
                false => committer.finished_head(&batch.owner, batch.deadline).await?.value,
            };
            if head.generation != batch.status().generation {
                return Err(Error::conflict("the job was rewound or retyped meanwhile"));
            }
            let schema = committer.followed_schema(&head).await?;
            let rewriter = Rewriter::new(batch, &head).await?;
            let table = rewriter.as_ref().map(|rewriter| &*rewriter.table);

            let plan = self.recipe.plan(committer, &schema, table)?;
            let table_with_files = table.filter(|_| plan != Plan::SchemaOnly);
            let bins =
                self.bins_to_do(&plan, table_with_files, committer.settings.target_file_size);
            if plan == Plan::Nothing {
                return Ok((Prepared::Empty, Some(self.into_parts().1)));
            }
            if bins.len() <= 1 && !is_last {
                rounds = ROUNDS_UNHELD;
                continue;
            }
            let round = match &rewriter {
                Some(rewriter) => self.rewrite(rewriter, &head, &schema, bins).await?,
                None => Round::Complete,
            };
            match round {
                Round::Complete if is_last => {
                    return self.finish(batch, &head, &schema, table).await;
                }
                Round::Complete => rounds += 1,
                Round::Refuted => {}
                Round::OutOfTime => {
                    batch.save(&self).await?;
                    return Ok((Prepared::HandOver, None));
                }
            }
        }
    }

    /// Forgets the bins that are outdated, and returns the files that no other has.
    fn bins_to_do(
        &mut self,
        plan: &Plan,
        table: Option<&Snapshot>,
        bin_bytes: u64,
    ) -> Vec<Vec<DataFile>> {
        let is_live = |file| table.is_some_and(|table| table.is_live(file));
        let done = std::mem::take(&mut self.bins);
        let is_current: Vec<_> =
            done.iter().map(|bin| *plan == Plan::GoOn && bin.files().all(is_live)).collect();
        self.bins
            .extend(done.into_iter().zip(is_current).filter_map(|(bin, is)| is.then_some(bin)));

        let done: BTreeSet<_> = self.bins.iter().flat_map(Bin::files).map(|it| &it.path).collect();
        let files = table.iter().flat_map(|table| table.files());
        let mut files: Vec<_> = files.filter(|file| !done.contains(&file.path)).collect();
        files.sort_by_key(|file| (&file.partition_values, file.modification_time, &file.path));
        bins(files.into_iter().cloned(), bin_bytes, FILES_PER_BIN, |file| file.size)
    }

    /// Rewrites at least one of `bins`, so that every invocation gets further.
    async fn rewrite(
        &mut self,
        rewriter: &Rewriter<'_>,
        head: &Head,
        schema: &Schema,
        bins: Vec<Vec<DataFile>>,
    ) -> Result<Round> {
        let (batch, committer) = (rewriter.batch, rewriter.batch.committer);
        for (index, files) in bins.into_iter().enumerate() {
            if index > 0 {
                if batch.deadline.is_reached(&committer.runtime) {
                    return Ok(Round::OutOfTime);
                }
                let others = committer.ledger.open_rewrites().await?;
                let now = committer.runtime.now();
                if others.iter().any(|(id, other)| *id < batch.id && other.time > now) {
                    return Err(Error::conflict("another worker began to rewrite the table first"));
                }
            }
            let written = Box::pin(self.recipe.rewrite(rewriter, schema, files)).await;
            match Lineage::of(committer).unless_moved_on(head, written).await? {
                Some(bin) => self.bins.push(bin),
                None => return Ok(Round::Refuted),
            }
        }
        Ok(Round::Complete)
    }

    async fn finish(
        self,
        batch: &OpenBatch<'_>,
        head: &Head,
        schema: &Schema,
        table: Option<&Snapshot>,
    ) -> Result<(Prepared, Option<Rewritten>)> {
        let (mut manifest, done) = self.into_parts();
        match &done.recipe {
            Recipe::Widen(widen) => widen.finish(batch, head, &mut manifest).await,
            Recipe::Alter(alter) => alter.finish(batch, head, schema, &mut manifest).await?,
            Recipe::Repartition(it) => {
                it.finish(&batch.committer.settings, schema, table, &done.counts, &mut manifest)
            }
            Recipe::Erase(erase) => erase.finish(batch, head, schema, table, &mut manifest).await?,
        }
        Ok((manifest.into(), Some(done)))
    }

    /// The swap that its bins add up to.
    fn into_parts(self) -> (Manifest, Rewritten) {
        let (mut manifest, mut counts) = (Manifest::default(), Counts::default());
        for bin in self.bins {
            manifest.removes.extend(bin.removes);
            manifest.adds.extend(bin.adds);
            manifest.count_removed(bin.removed_rows);
            counts.add(&bin.counts);
        }
        let removed_rows = manifest.removed_rows.clone();
        (manifest, Rewritten { recipe: self.recipe, counts, removed_rows })
    }
}

impl Bin {
    /// Those of the table that it rests on.
    fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.kept.iter().chain(&self.removes)
    }
}

impl Counts {
    pub(crate) fn add(&mut self, other: &Self) {
        self.rows += other.rows;
        self.moved.restored += other.moved.restored;
        self.moved.rescued += other.moved.rescued;
    }
}
