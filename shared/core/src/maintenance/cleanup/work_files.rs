//! Deleting the work folder's files that are of no further use.
//!
//! Manifests and the quarantine are kept for ever, under names that sort by time. So a sweep passes
//! over those that an earlier one found settled, and its cost does not grow with the job's age.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    pin::pin,
    time::Duration,
};

use futures::TryStreamExt;

use super::{Batches, Cleaning, maker};
use crate::{
    Deadline, Result,
    config::TableFormat,
    ledger::{BatchKind, State, Stored},
    model::{BatchId, Reached},
    ports::{Object, list_pages_without},
    table::log_of,
};

/// What comes before a batch's id in the paths of the files that are kept.
const KEPT: [&str; 3] = ["manifests/", "quarantine/part-", "quarantine/rows/part-"];
/// A worker that has stalled may still write beside the latest files, so this many of each kind are
/// looked at again.
const LOOKED_AT_AGAIN: usize = 64;
/// One that stalled for longer leaves a file that only a sweep from the start finds.
const FULL_SWEEP_EVERY: Duration = Duration::from_secs(30 * 24 * 3600);
/// No run goes on with a listing that it saved this long ago.
const LISTING_LIFETIME: Duration = Duration::from_secs(2 * 24 * 3600);

/// The latest settled files of one kind, or `None` once an unsettled one has come.
type Latest = Option<VecDeque<String>>;

impl Cleaning<'_> {
    /// Looks at one page of files, and at further ones until `deadline`.
    pub(super) async fn sweep_work_folder(&mut self, deadline: &Deadline) -> Result<Reached> {
        let job = self.job;
        let folder = &job.settings.work_folder;
        if self.sweep.began_anew + FULL_SWEEP_EVERY <= job.runtime.now() {
            self.sweep.began_anew = job.runtime.now();
            self.sweep.settled_through.clear();
        }
        let settled = self.sweep.settled_through.iter();
        let mut skipped: Vec<_> = settled
            .map(|(kind, last)| format!("{folder}{kind}0")..=format!("{folder}{last}"))
            .collect();
        skipped.push(log_of(folder, TableFormat::Delta));

        // Such a batch may have written nothing yet.
        let first_pending = job.ledger.pending_ids().await?.into_iter().min();
        let mut latest = BTreeMap::from(KEPT.map(|kind| (kind, Some(VecDeque::new()))));
        let mut pages = pin!(list_pages_without(job.io.store.as_ref(), folder, None, &skipped));
        while let Some((listed, is_last)) = pages.try_next().await? {
            let batches = self.batches_of(&listed, []).await?;
            let spent = self.spent(&listed, &batches).await?;
            self.cleaned.work_files += spent.len();
            self.delete(&spent).await?;

            self.note_settled(&listed, &batches, first_pending.as_ref(), &mut latest);
            if !is_last && deadline.is_reached(&job.runtime) {
                return Ok(Reached::Deadline);
            }
        }
        Ok(Reached::End)
    }

    fn note_settled(
        &mut self,
        listed: &[Object],
        batches: &Batches,
        first_pending: Option<&BatchId>,
        latest: &mut BTreeMap<&str, Latest>,
    ) {
        let adoptions = batches.iter().filter(|(_, batch)| batch.value.kind == BatchKind::Adopt);
        self.sweep.adoptions.extend(adoptions.map(|(id, _)| id.clone()));

        for object in listed {
            let path = &object.location[self.job.settings.work_folder.len()..];
            let Some((id, _)) = maker(path) else { continue };
            let is_of =
                |kind: &str| path.strip_prefix(kind).is_some_and(|name| name.starts_with(id));
            let Some((kind, latest)) = latest.iter_mut().find(|(kind, _)| is_of(kind)) else {
                continue;
            };
            let is_unsettled = first_pending.is_some_and(|first| **first <= *id)
                || batches.get(id).is_some_and(|batch| !batch.value.state.is_settled());
            latest.take_if(|_| is_unsettled);
            let Some(paths) = latest else { continue };
            paths.push_back(path.to_owned());
            if paths.len() > LOOKED_AT_AGAIN {
                self.sweep
                    .settled_through
                    .extend(paths.pop_front().map(|path| (kind.to_string(), path)));
            }
        }
    }

    /// The locations of those of `listed` that are of no further use. Their `batches` must have been
    /// read first, or one could be published afterwards with tombstones that seem unused.
    async fn spent(&self, listed: &[Object], batches: &Batches) -> Result<Vec<String>> {
        let job = self.job;
        let spent = listed.iter().filter(|object| self.is_spent(object, batches));
        let mut spent: BTreeSet<_> = spent.map(|object| object.location.clone()).collect();
        let folder = job.settings.tombstone_root();
        if !spent.iter().any(|location| location.starts_with(&folder)) {
            return Ok(spent.into_iter().collect());
        }

        let head = job.committer.finished_head(&job.runtime.new_id(), self.deadline).await?.value;
        let in_use = job.manifests.source_checkpoint(&head).await?.tombstones;
        let mut unseen = Vec::new();
        for location in in_use.iter().map(|file| file.location(&folder)) {
            if !spent.remove(&location) {
                unseen.push(location);
            }
        }
        for location in unseen {
            // If the name is damaged, any of the folder's files may be the one that is meant.
            let is_at_stake = spent.iter().any(|location| location.starts_with(&folder));
            if is_at_stake && job.io.store.stat(&location).await?.is_none() {
                spent.retain(|location| !location.starts_with(&folder));
            }
        }
        Ok(spent.into_iter().collect())
    }

    /// For a tombstone file: whether it is spent unless the head's checkpoint has it.
    fn is_spent(&self, object: &Object, batches: &Batches) -> bool {
        let path = &object.location[self.job.settings.work_folder.len()..];
        let folder = path.split('/').next().unwrap_or_default();
        if folder == "listings" {
            return object.modified + LISTING_LIFETIME <= self.job.runtime.now();
        }
        let Some((id, owner)) = maker(path) else { return false };
        let Some(Stored { value: batch, .. }) = batches.get(id) else { return false };
        match folder {
            _ if !batch.state.is_settled() => false,
            "manifests" => batch.state == State::Void || *owner != *batch.owner,
            "quarantine" => batch.state == State::Void,
            "staging" | "changes" | "progress" | "tombstones" => true,
            _ => false,
        }
    }
}
