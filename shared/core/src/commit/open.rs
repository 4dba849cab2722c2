//! A batch in the hands of its owner, from opening to the seal.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::OnceCell;
use tracing::Instrument;

use super::Committer;
use crate::{
    Deadline, Error, ErrorKind, Result,
    ledger::{Batch, BatchKind, Head, Lease, Manifest, State, Stored},
    model::{
        BatchId, Race, RunId, WorkerId,
        deadline::{Backoff, with_heartbeat},
        error::warn_on_error,
    },
    table::{FieldIds, Home, partition::Partition},
};

/// How long cancelled work may take to reach its own end.
const CANCEL_GRACE: Duration = Duration::from_secs(2);
const RENEWALS_PER_LEASE: u32 = 3;

/// A batch that this worker owns, for as long as nobody takes it over.
pub(crate) struct OpenBatch<'a> {
    pub(crate) committer: &'a Committer,
    pub(crate) id: BatchId,
    pub(crate) owner: WorkerId,
    pub(crate) deadline: &'a Deadline,
    status: RefCell<Stored<Batch>>,
    /// The head, while this batch keeps others from publishing.
    held_head: RefCell<Option<Stored<Head>>>,
    /// The batch whose source checkpoint this one's continues.
    follows: RefCell<Option<BatchId>>,
    /// The locations of the files that this owner has begun.
    written: RefCell<Vec<String>>,
    /// The last write to the status found the batch void, or another's.
    is_lost: Cell<bool>,
    /// Read when the first file of a partition is begun.
    adopted_homes: OnceCell<BTreeMap<Partition, Home>>,
    /// For Iceberg, from its first data file on.
    field_ids: OnceCell<RefCell<FieldIds>>,
}

impl<'a> OpenBatch<'a> {
    pub(super) async fn open(
        committer: &'a Committer,
        head: &Head,
        kind: BatchKind,
        run: &RunId,
        deadline: &'a Deadline,
    ) -> Result<Self> {
        let id: BatchId = committer.runtime.new_id();
        let owner = committer.runtime.new_owner();
        let batch = Batch {
            state: State::Open,
            kind,
            run: run.to_owned(),
            owner: owner.clone(),
            generation: head.generation,
            time: committer.runtime.now() + committer.settings.lease,
            sequence: head.finished_sequence(),
            writes_table: false,
            swap: false,
            quarantines: false,
            exclusive_at: None,
            follows: None,
            saved_by: None,
            deaths: 0,
            options: match kind {
                BatchKind::Load | BatchKind::Replay => committer.settings.shaping_digest(),
                _ => String::new(),
            },
        };
        if committer.ledger.swap(committer.ledger.batch_key(&id), None, &batch).await? == Race::Lost
        {
            return Err(Error::conflict(format!("batch {id} exists already")));
        }
        Ok(Self::new(committer, id, owner, Stored { revision: 1, value: batch }, deadline))
    }

    /// Takes over an expired batch that has a saved position, unless another worker is quicker.
    pub(super) async fn take_over(
        committer: &'a Committer,
        id: &BatchId,
        deadline: &'a Deadline,
    ) -> Result<Self> {
        let owner = committer.runtime.new_owner();
        let now = committer.runtime.now();
        let known = committer
            .ledger
            .get(committer.ledger.batch_key(id))
            .await?
            .ok_or_else(|| committer.ledger.missing_batch(id))?;
        let take = |batch: &Batch| {
            if batch.state != State::Open || batch.time > now {
                return None;
            }
            // An owner that handed the batch over was the last to save it. Any other died.
            let saved_by = batch.saved_by.as_ref()?;
            let deaths = batch.deaths + u32::from(*saved_by != batch.owner);
            Some(Batch {
                owner: owner.clone(),
                time: now + committer.settings.lease,
                deaths,
                ..batch.clone()
            })
        };

        let status = committer.ledger.change_batch(id, known, take).await?;
        if status.value.owner != owner {
            return Err(Error::conflict(format!("another worker resumed batch {id}")));
        }
        Ok(Self::new(committer, id.to_owned(), owner, status, deadline))
    }

    fn new(
        committer: &'a Committer,
        id: BatchId,
        owner: WorkerId,
        status: Stored<Batch>,
        deadline: &'a Deadline,
    ) -> Self {
        Self {
            committer,
            id,
            owner,
            deadline,
            status: RefCell::new(status),
            held_head: RefCell::default(),
            follows: RefCell::default(),
            written: RefCell::default(),
            is_lost: Cell::new(false),
            adopted_homes: OnceCell::new(),
            field_ids: OnceCell::new(),
        }
    }

    pub(crate) fn status(&self) -> Batch {
        self.status.borrow().value.clone()
    }

    /// A location in `folder` that no other batch or owner uses. Clean-up finds the batch's id in
    /// the name.
    pub(crate) fn new_file(&self, folder: &str, extension: &str) -> String {
        let mut written = self.written.borrow_mut();
        let location =
            format!("{folder}part-{}-{}-{:05}.{extension}", self.id, self.owner, written.len());
        written.push(location.clone());
        location
    }

    fn progress_location(&self, owner: &WorkerId) -> String {
        self.committer.settings.work_file(&format!("progress/{}-{owner}.json", self.id))
    }

    /// Saves a struct for whoever takes the batch over.
    pub(crate) async fn save(&self, progress: &impl Serialize) -> Result<()> {
        if let Some(ids) = self.field_ids.get().map(|ids| ids.borrow().clone()) {
            self.committer
                .manifests
                .write_work_json(&self.field_ids_location(&self.owner), &ids)
                .await?;
        }
        self.committer
            .manifests
            .write_work_json(&self.progress_location(&self.owner), progress)
            .await
    }

    /// What an earlier owner saved last.
    pub(crate) async fn saved<T: DeserializeOwned>(&self) -> Result<T> {
        let (committer, owner) = (self.committer, self.status().saved_by.unwrap_or_default());
        let of_ids = self.field_ids_location(&owner);
        if committer.settings.is_iceberg() && committer.io.store.stat(&of_ids).await?.is_some() {
            let read = async || committer.manifests.read_work_json(&of_ids).await.map(RefCell::new);
            self.field_ids.get_or_try_init(read).await?;
        }
        committer.manifests.read_work_json(&self.progress_location(&owner)).await
    }

    fn field_ids_location(&self, owner: &WorkerId) -> String {
        self.committer.settings.work_file(&format!("progress/{}-{owner}.ids.json", self.id))
    }

    /// The ids for the fields of its data files, which all its owners must agree on.
    pub(crate) async fn field_ids(&self) -> Result<&RefCell<FieldIds>> {
        let table = &self.committer.table;
        let of_table = async || {
            let snapshot = match table.cached() {
                None => table.latest().await?,
                cached => cached,
            };
            Ok(RefCell::new(FieldIds::of(snapshot.as_deref())))
        };
        self.field_ids.get_or_try_init(of_table).await
    }

    /// Where the files of the partition go in which `columns` have these `values`.
    pub(crate) async fn home_of(
        &self,
        columns: &[String],
        values: &[Option<String>],
    ) -> Result<Home> {
        let own = Home::new(columns, values);
        if columns.is_empty() || !self.committer.settings.is_plain_parquet() {
            return Ok(own);
        }
        let homes = self.adopted_homes.get_or_try_init(|| self.committer.adopted_homes()).await?;
        // While the table is repartitioned, they are the homes of other columns' values.
        let is_of_columns = |home: &&Home| home.values.keys().eq(own.values.keys());
        Ok(homes.get(values).filter(is_of_columns).cloned().unwrap_or(own))
    }

    /// Deletes the files that this owner has begun in `folder`.
    pub(super) async fn delete_written_in(&self, folder: &str) -> Result<()> {
        let written: Vec<_> = self
            .written
            .borrow()
            .iter()
            .filter(|location| location.starts_with(folder))
            .cloned()
            .collect();
        if written.is_empty() { Ok(()) } else { self.committer.io.store.delete(&written).await }
    }

    /// Fails once there is no point in going on. The deadline is the caller's to weigh.
    pub(crate) fn check(&self) -> Result<()> {
        if self.deadline.is_cancelled() {
            self.deadline.check(&self.committer.runtime)?;
        }
        if self.is_lost.get() { Err(self.lost()) } else { Ok(()) }
    }

    pub(super) fn lost(&self) -> Error {
        Error::conflict(format!("batch {} was taken over or refused", self.id))
    }

    /// Changes the status only while the batch is open and this owner's.
    async fn change(&self, change: impl Fn(&Batch) -> Batch) -> Result<Batch> {
        let known = self.status.borrow().clone();
        let if_ours = |batch: &Batch| {
            (batch.state == State::Open && batch.owner == self.owner).then(|| change(batch))
        };
        let status = self.committer.ledger.change_batch(&self.id, known, if_ours).await?;
        self.is_lost.set(self.has_lost(&status.value));
        self.status.replace(status.clone());
        Ok(status.value)
    }

    /// Keeps others from publishing, so that the table stays as it is now. If they do anyway, this
    /// batch is refused.
    pub(crate) async fn hold_head(&self) -> Result<Head> {
        let committer = self.committer;
        let mut backoff = Backoff::new();
        loop {
            self.check()?;
            let head = committer.finished_head(&self.owner, self.deadline).await?;
            if head.value.generation != self.status().generation {
                return Err(Error::conflict("the job was rewound or retyped meanwhile"));
            }
            // What was read under an earlier hold would no longer be checked at the seal.
            if self
                .held_head
                .borrow()
                .as_ref()
                .is_some_and(|held| held.value.sequence != head.value.sequence)
            {
                return Err(Error::conflict("another worker published meanwhile"));
            }

            let predecessor = self.status().saved_by;
            let is_free_for = |worker| head.value.is_free_for(worker, committer.runtime.now());
            if is_free_for(&self.owner) || predecessor.as_ref().is_some_and(is_free_for) {
                let value = Head { lease: Some(self.head_lease()), ..head.value };
                // Noted first, so that a write of unknown outcome is released too.
                let earlier = self
                    .held_head
                    .replace(Some(Stored { revision: head.revision + 1, value: value.clone() }));
                if committer
                    .ledger
                    .swap(committer.ledger.head_key(), Some(head.revision), &value)
                    .await?
                    == Race::Won
                {
                    return Ok(value);
                }
                self.held_head.replace(earlier);
            }
            self.deadline.check_late(&committer.runtime)?;
            backoff.wait(&committer.runtime).await;
        }
    }

    /// Leaves the head's lease to whoever resumes the batch. Were it released, any commit before
    /// that would undo the work so far, and a busy job would never finish a long merge.
    pub(crate) fn pass_head_on(&self) {
        self.held_head.take();
    }

    fn head_lease(&self) -> Lease {
        Lease {
            holder: self.owner.clone(),
            until: self.committer.runtime.now() + self.committer.settings.lease,
        }
    }

    /// Says that the manifest's source checkpoint continues that of the batch `checkpointed_by`.
    /// The first call counts.
    pub(crate) fn follow(&self, checkpointed_by: &BatchId) {
        self.follows.borrow_mut().get_or_insert_with(|| checkpointed_by.to_owned());
    }

    async fn renew(&self) -> Result<()> {
        self.change(|batch| Batch {
            time: self.committer.runtime.now() + self.committer.settings.lease,
            ..batch.clone()
        })
        .await?;
        if self.held_head.borrow().is_some() {
            self.committer.replace_lease(&self.owner, Some(self.head_lease())).await?;
        }
        Ok(())
    }

    /// Runs `work` under the lease. If it fails, the batch is voided and its files are deleted.
    pub(super) async fn prepare<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let committer = self.committer;
        let renew = async || warn_on_error("renew a lease", self.renew().await);
        let point_and_work = async {
            // Not `try_join`: `work` must reach its own end, where it aborts its uploads.
            let (pointed, result) = futures::join!(
                committer.ledger.swap(committer.ledger.pending_key(&self.id), None, &()),
                self.deadline.limit(CANCEL_GRACE, work)
            );
            pointed.and(result)
        };

        let result =
            with_heartbeat(committer.settings.lease / RENEWALS_PER_LEASE, renew, point_and_work)
                .instrument(tracing::info_span!("batch", batch = &*self.id))
                .await;
        let Err(error) = result else { return result };
        let error = self.explain(error).await;
        self.abandon().await;
        Err(error)
    }

    /// A failure is only a lost race if the batch is no longer this owner's:
    ///
    /// 1. The owner writes files to the work folder, and stalls past its lease.
    /// 2. Another worker voids the batch, or resumes and commits it.
    /// 3. Clean-up deletes the batch's work files, since the batch is settled.
    /// 4. The owner wakes and finds them missing, though nothing is lost.
    async fn explain(&self, error: Error) -> Error {
        if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Transient | ErrorKind::Stopped) {
            return error;
        }
        match self.committer.ledger.get::<Batch>(self.committer.ledger.batch_key(&self.id)).await {
            Ok(Some(status)) if self.has_lost(&status.value) => self.lost(),
            Err(unknown) if unknown.is(ErrorKind::Transient) => unknown,
            _ => error,
        }
    }

    fn has_lost(&self, status: &Batch) -> bool {
        status.owner != self.owner || status.state == State::Void
    }

    /// Voids the batch, unless it is sealed already. Whatever fails here, the next worker does.
    pub(super) async fn abandon(&self) {
        let tidy = async {
            if self.held_head.take().is_some() {
                self.committer.replace_lease(&self.owner, None).await?;
            }
            let status = self.change(|batch| Batch { state: State::Void, ..batch.clone() }).await?;
            if status.state == State::Void {
                self.committer.io.store.delete(&self.written.take()).await?;
                self.committer.ledger.drop_pending([&self.id]).await?;
            }
            Ok(())
        };
        warn_on_error("void a batch", tidy.await);
    }

    /// Ends the lease at once, leaving the batch open for whoever takes it over.
    pub(super) async fn hand_over(&self) -> Result<()> {
        if self.held_head.take().is_some() {
            warn_on_error(
                "release the head",
                self.committer.replace_lease(&self.owner, None).await,
            );
        }
        let saved_by = Some(self.owner.clone());
        self.change(|batch| Batch {
            saved_by: saved_by.clone(),
            time: self.committer.runtime.now(),
            ..batch.clone()
        })
        .await?;
        self.check()
    }

    /// Seals the batch and sees it published. Fails as `Conflict` if it turns out void.
    pub(super) async fn commit(&self, manifest: Manifest) -> Result<()> {
        let sealed = self.sealed(&self.status(), &manifest);
        let sequence = sealed.exclusive_at.unwrap_or(sealed.sequence);
        let status = Batch { sequence, time: self.committer.runtime.now(), ..sealed };
        let manifest = Arc::new(Manifest { status: Some(status), ..manifest });
        let sealing = async {
            // The head is read before the seal, so no plan of it can name this batch.
            let (_, head) = futures::try_join!(
                self.write_manifest(&manifest),
                self.committer.head_if_alone(&self.id, &self.owner)
            )?;
            self.seal(&manifest).await.map(|()| head)
        };
        let sealed = sealing.await;
        if sealed.is_err() {
            self.abandon().await;
        }

        let status = self.status.borrow().clone();
        let published =
            self.committer.publish_own(&self.id, status, sealed?, self.deadline).await?;
        self.status.replace(published);
        if self.status().state.was_published() {
            return Ok(());
        }
        self.abandon().await;
        Err(self.lost())
    }

    async fn write_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        self.check()?;
        let location = self.committer.manifests.manifest_location(&self.id, &self.owner);
        self.written.borrow_mut().push(location.clone());
        self.committer.manifests.write_manifest(location, manifest).await
    }

    fn sealed(&self, open: &Batch, manifest: &Manifest) -> Batch {
        Batch {
            state: State::Sealed,
            writes_table: manifest.writes_table(),
            swap: manifest.is_swap(),
            quarantines: !manifest.quarantined.is_empty(),
            exclusive_at: self.held_head.borrow().as_ref().map(|head| head.value.sequence),
            follows: self.follows.borrow().clone().filter(|_| manifest.source_checkpoint.is_some()),
            ..open.clone()
        }
    }

    async fn seal(&self, manifest: &Manifest) -> Result<()> {
        self.change(|batch| self.sealed(batch, manifest)).await?;
        if self.is_lost.get() { Err(self.lost()) } else { Ok(()) }
    }
}
