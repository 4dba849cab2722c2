//! Taking lost data files out of the table, so that the next run loads their source files again.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{FileRows, Maintenance, mark::claim, reloadable::Reloadable, rewind::lost_file};
use crate::{
    Deadline, Error, Failure, Result,
    commit::{Begin, Claim, FileStatus, OpenBatch},
    config::WriteMode,
    ledger::{BatchKind, FileOutcome, FileRecord, Manifest, Scope, SourceCheckpoint},
    model::{BatchId, RunId, error::some_of},
    rewrite::{Lineage, Loss, Origins, Rewriter},
};

/// The bookmark of a file that is to be loaded again has this fingerprint, which no version has.
const NO_VERSION: &str = "";

/// What a repair did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Repaired {
    /// The locations of the data files that are gone, or not of their recorded size.
    pub data_files: Vec<String>,
    /// The source files that the next run loads again, with the rows that each had lost.
    pub files: Vec<FileRows>,
    /// The sources of lost rows that no run would bring back.
    pub lost: Vec<Failure>,
}

/// What a repair is to do.
#[derive(Default)]
struct RepairPlan {
    loss: Loss,
    /// The batch and the key of each load whose other rows go too, so that it can be repeated
    /// whole.
    repeated: BTreeSet<(String, String)>,
    summary: Repaired,
}

impl Maintenance {
    /// Without `force`, it changes nothing if some of the lost rows could not be loaded again.
    pub(crate) async fn repair(
        &self,
        force: bool,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Repaired> {
        let run: RunId = self.runtime.new_id();
        let attempt = async || {
            let head = self.committer.finished_head(&run.as_worker(), deadline).await?.value;
            let table = self.committer.checked_table(&head).await?.unwrap_or_default();
            let plan =
                self.plan_repair(Lineage::of(&self.committer).find_loss(&table).await?).await?;
            if dry_run || plan.loss.files.is_empty() {
                return Ok(plan.summary);
            }
            if !force {
                plan.summary.check(&self.settings.name)?;
            }

            // Classifying may publish other batches, so it comes before the head is held.
            let claims = self.reload_claims(&plan, deadline).await?;
            let repair =
                async |batch: &OpenBatch<'_>| Ok((prepare(batch, claims, &plan).await?.into(), ()));
            let begin = Begin::New { head: &head, kind: BatchKind::Unload, run: &run };
            self.committer.transact(begin, deadline, repair).await?;
            Ok(plan.summary)
        };
        self.committer.until_committed(deadline, attempt).await
    }

    async fn plan_repair(&self, loss: Loss) -> Result<RepairPlan> {
        let mut plan = RepairPlan::default();
        // An earlier change that is loaded after later ones could outrank or replace them.
        let reloads_files =
            self.settings.files().is_some() && self.settings.write_mode == WriteMode::Append;
        let reloadable = if reloads_files { Some(Reloadable::of(self).await?) } else { None };
        for (id, files) in
            loss.rows.iter().filter(|(id, _)| id.is_empty() || !self.settings.can_recompute())
        {
            let batch = BatchId::from(id.as_str());
            let batches = self.ledger.batches(Some(&batch).filter(|id| !id.is_empty())).await?;
            let manifest = self.manifests.manifests(&batches).await?.remove(&batch);
            for (key, &rows) in files {
                let record = manifest.as_ref().and_then(|manifest| manifest.files.get(key));
                let obstacle = match (record, &reloadable) {
                    (None, _) => Some("adopted rows, which have no source"),
                    (_, None) => Some("only `lakemark reset` loads these rows again"),
                    (Some(record), Some(reloadable)) => reloadable.obstacle(key, record).await?,
                };
                if let Some(obstacle) = obstacle {
                    plan.summary.lost.push(lost_file(key, obstacle));
                } else {
                    plan.repeated.insert((id.clone(), key.clone()));
                    plan.summary.files.push(FileRows { file: key.clone(), rows });
                }
            }
        }
        if loss.foreign_rows > 0 {
            let reason = format!("{} row(s) that another engine added", loss.foreign_rows);
            plan.summary.lost.push(lost_file("", &reason));
        }
        plan.summary.data_files =
            loss.files.iter().map(|file| file.location(&self.settings.target)).collect();
        Ok(RepairPlan { loss, ..plan })
    }

    async fn reload_claims(&self, plan: &RepairPlan, deadline: &Deadline) -> Result<Vec<Claim>> {
        let keys: BTreeSet<_> = plan.repeated.iter().map(|(_, key)| key.as_str()).collect();
        let keys: Vec<_> = keys.into_iter().collect();
        let mut claims = Vec::new();
        for (key, bookmark_state) in
            keys.iter().zip(self.committer.classify(&Scope::Job, &keys, deadline).await?)
        {
            let file_status = bookmark_state.file_status(self.runtime.now(), NO_VERSION, |_| false);
            if matches!(file_status, FileStatus::Busy | FileStatus::Resume(_)) {
                let message = format!("{key} is being loaded; try again when that is done");
                return Err(Error::conflict(message));
            }
            claims.push(claim(key, NO_VERSION, 0, bookmark_state));
        }
        Ok(claims)
    }
}

async fn prepare(batch: &OpenBatch<'_>, claims: Vec<Claim>, plan: &RepairPlan) -> Result<Manifest> {
    let committer = batch.committer;
    let changed = || Error::conflict("the table or its bookmarks changed meanwhile");
    let count = claims.len();
    let won = batch.claim(&Scope::Job, claims).await?;
    if won.len() < count {
        return Err(changed());
    }

    let head = batch.hold_head().await?;
    let rewriter = Rewriter::new(batch, &head).await?.ok_or_else(changed)?;
    rewriter.table.check_removable()?;
    let unloaded = |claim: &Claim| {
        (claim.key.clone(), FileRecord { replaces: true, ..claim.record(FileOutcome::Unloaded) })
    };
    let mut manifest =
        Manifest { files: won.iter().map(unloaded).collect(), ..Manifest::default() };
    if committer.settings.can_recompute() {
        // Without a cursor, the next run computes the whole table anew.
        batch.follow(&head.checkpointed_by);
        manifest.source_checkpoint = Some(SourceCheckpoint::default());
    }

    let work = async {
        let loss = Lineage::of(committer).find_loss(&rewriter.table).await?;
        if loss.rows != plan.loss.rows {
            return Err(changed());
        }
        let (lost, readable) = loss.divide(rewriter.table.files().cloned().collect());
        let origins = Origins::Loads(plan.repeated.clone());
        let found =
            Lineage::of(committer).find_rows_in(&rewriter.table, readable, &origins).await?;
        rewriter.take_out(found, &origins, &mut manifest).await?;
        manifest.removes.extend(lost);
        manifest.count_removed(loss.rows);
        Ok(())
    };
    Lineage::of(committer).unless_moved_on(&head, work.await).await.map(|()| manifest)
}

impl Repaired {
    /// Fails if rows would be lost for good.
    pub fn check(&self, job: &str) -> Result<()> {
        if self.lost.is_empty() {
            return Ok(());
        }
        Err(Error::blocked(format!(
            "job {:?} was not repaired, as these could not be loaded again: {}. Restore the data \
             files, put back any source files that are gone or changed, or give the rows up with \
             --force",
            job,
            some_of(&self.lost)
        )))
    }
}
