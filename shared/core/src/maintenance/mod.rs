//! What is done to a table besides loading: compaction, clean-up, and the repairs that a user asks
//! for.

mod adopt;
mod alter;
mod cleanup;
mod compact;
mod erase;
mod mark;
mod mend;
mod recover;
mod reload;
mod reloadable;
mod repair;
mod repartition;
mod rewind;
#[cfg(test)]
mod tests;
mod unload;

use std::sync::Arc;

pub use adopt::Adopted;
pub use alter::{Altered, ChangedColumn};
pub use cleanup::Cleaned;
pub use compact::Compacted;
pub use erase::ErasedTable;
pub(crate) use erase::Values;
pub use mark::{Marked, SkipRequest};
pub use recover::Recovered;
pub use reload::{ReloadRequest, Reloaded};
pub use repair::Repaired;
pub use repartition::Repartitioned;
pub use rewind::{FileRows, RewindRequest, RewindTo, Rewinding};

use crate::{
    Deadline, Error, ErrorKind, Result,
    commit::{Begin, Committer, OpenBatch, Registrar},
    config::Settings,
    ingest::Loader,
    ledger::{BatchKind, Head, JobLedger, Manifest, Manifests},
    model::Runtime,
    ports::FileIo,
    rewrite::{Recipe, Rewritten, TableRewrite, Turn},
    table::Table,
};

/// Keeps up and repairs one job's table.
#[derive(Clone)]
pub(crate) struct Maintenance {
    settings: Arc<Settings>,
    runtime: Runtime,
    io: FileIo,
    ledger: JobLedger,
    manifests: Manifests,
    table: Arc<dyn Table>,
    committer: Committer,
    registrar: Registrar,
    /// Tells which files could be loaded again.
    loader: Loader,
}

impl Maintenance {
    pub(crate) fn new(loader: Loader, registrar: Registrar) -> Self {
        let committer = loader.committer.clone();
        let Committer { settings, runtime, io, ledger, manifests, table, .. } = committer.clone();
        Self { settings, runtime, io, ledger, manifests, table, committer, registrar, loader }
    }

    /// Commits the rewrite that `recipe` makes for a head. One that was saved part way is finished first,
    /// and if it is the same, nothing is left to do.
    async fn rewrite_table(
        &self,
        recipe: impl AsyncFn(&Head) -> Result<Recipe>,
        deadline: &Deadline,
    ) -> Result<Rewritten> {
        let (committer, run) = (&self.committer, self.runtime.new_id());
        let attempt = async || loop {
            let turn = Turn::next(committer, deadline).await?;
            let head = committer.finished_head(&self.runtime.new_id(), deadline).await?.value;
            let wanted = recipe(&head).await?;
            let rewritten = match &turn {
                Turn::Saved(id) => {
                    committer.transact(Begin::Resume(id), deadline, TableRewrite::resume).await?
                }
                Turn::Free { .. } => {
                    let begin = Begin::New { head: &head, kind: BatchKind::Rewrite, run: &run };
                    let rewrite = TableRewrite::new(wanted.clone());
                    committer
                        .transact(begin, deadline, async |batch| rewrite.prepare(batch).await)
                        .await?
                }
            };
            match rewritten {
                Some(done) if done.recipe.is_same(&wanted) => return Ok(done),
                Some(_) => {}
                None => return Err(out_of_time()),
            }
        };
        Box::pin(committer.until_committed(deadline, attempt)).await
    }

    /// Prepares a batch of `kind` that keeps others from publishing, and commits it, again if need
    /// be.
    async fn exclusively<T>(
        &self,
        kind: BatchKind,
        deadline: &Deadline,
        prepare: impl AsyncFn(&OpenBatch<'_>, &Head) -> Result<(Manifest, T)>,
    ) -> Result<T> {
        let run = self.runtime.new_id();
        let attempt = async || {
            let head = self.committer.claimed_head().await?;
            let exclusive = async |batch: &OpenBatch<'_>| {
                let (manifest, outcome) = prepare(batch, &batch.hold_head().await?).await?;
                Ok((manifest.into(), outcome))
            };
            self.committer
                .transact(Begin::New { head: &head, kind, run: &run }, deadline, exclusive)
                .await
        };
        self.committer.until_committed(deadline, attempt).await
    }
}

fn out_of_time() -> Error {
    Error::new(
        ErrorKind::Stopped,
        "the time ran out. The work so far is saved, and the next tick or the same command goes \
         on with it",
    )
}
