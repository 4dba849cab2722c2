//! Deciding, from bookmarks and statuses, what is to be done with a file.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use super::Committer;
use crate::{
    Deadline, Result,
    ledger::{Batch, Bookmark, Entry, FileRecord, Hold, Scope, State, Stored},
    model::{BatchId, Time},
};

/// What the ledger says of one key.
#[derive(Clone, Debug, Default)]
pub(crate) struct BookmarkState {
    /// The bookmark's revision, on which a claim is conditional.
    pub(crate) revision: Option<u64>,
    /// The latest entry whose batch is published, and which is not held.
    pub(crate) counted: Option<Entry>,
    /// The place of that batch in the order of commits.
    pub(crate) sequence: u64,
    /// The bookmark's own entry and its batch, if that is not `counted`.
    latest: Option<(Entry, Batch)>,
}

/// An entry that counts, with what its batch recorded.
pub(crate) struct Counted {
    pub(crate) batch: Batch,
    pub(crate) record: FileRecord,
}

/// What is to be done with one version of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FileStatus {
    Loaded,
    Held,
    /// A live worker has claimed it.
    Busy,
    /// It is in this batch, which was saved part way and waits for a new owner.
    Resume(BatchId),
    /// It is new or has changed. So many workers have died with this version.
    Load {
        deaths: u32,
    },
}

impl BookmarkState {
    /// What the bookmark and its own batch show. If that leaves open what counts, also the entry to
    /// look at next.
    fn of(
        stored: Option<Stored<Bookmark>>,
        batches: &BTreeMap<BatchId, Stored<Batch>>,
    ) -> (Self, Option<Entry>) {
        let mut bookmark_state = Self { revision: Stored::revision_of(&stored), ..Self::default() };
        let Bookmark { entry, previous } = stored.map(|stored| stored.value).unwrap_or_default();
        let Some(entry) = entry else { return (bookmark_state, previous) };

        let batch = &batches[&entry.batch].value;
        let has_record = batch.state.was_published() && entry.held.is_none();
        if has_record && batch.state == State::Published {
            bookmark_state.counted = Some(entry);
            bookmark_state.sequence = batch.sequence;
            return (bookmark_state, None);
        }

        // An entry that was undone leads on through its record, which knows if it replaced rows.
        let earlier = if has_record { Some(entry.clone()) } else { previous };
        bookmark_state.latest = Some((entry, batch.clone()));
        (bookmark_state, earlier)
    }

    /// `still_held` says whether a hold binds the caller.
    pub(crate) fn file_status(
        &self,
        now: Time,
        fingerprint: &str,
        still_held: impl Fn(&Hold) -> bool,
    ) -> FileStatus {
        let is_loaded = self.counted.as_ref().is_some_and(|entry| entry.fingerprint == fingerprint);
        match &self.latest {
            Some((entry, batch)) if batch.state == State::Open && batch.time <= now => {
                FileStatus::Resume(entry.batch.clone())
            }
            Some((_, batch)) if !batch.state.is_settled() => FileStatus::Busy,
            _ if is_loaded => FileStatus::Loaded,
            Some((entry, batch)) if entry.fingerprint == fingerprint => {
                match (batch.state, &entry.held) {
                    (State::Published, Some(hold)) if still_held(hold) => FileStatus::Held,
                    (State::Void, None) => FileStatus::Load { deaths: entry.deaths + batch.deaths },
                    _ => FileStatus::Load { deaths: 0 },
                }
            }
            _ => FileStatus::Load { deaths: 0 },
        }
    }
}

impl Committer {
    /// The state of each key's bookmark, after publishing what is sealed and voiding what has
    /// expired among their batches.
    pub(crate) async fn classify(
        &self,
        scope: &Scope,
        keys: &[&str],
        deadline: &Deadline,
    ) -> Result<Vec<BookmarkState>> {
        self.bookmark_states(scope, keys, Some(deadline)).await
    }

    /// As [`Self::classify`], but changes nothing.
    pub(crate) async fn look_up(&self, scope: &Scope, keys: &[&str]) -> Result<Vec<BookmarkState>> {
        self.bookmark_states(scope, keys, None).await
    }

    async fn bookmark_states(
        &self,
        scope: &Scope,
        keys: &[&str],
        settle: Option<&Deadline>,
    ) -> Result<Vec<BookmarkState>> {
        let bookmarks = self.ledger.bookmarks(scope, keys).await?;
        let entries =
            || bookmarks.iter().flatten().filter_map(|bookmark| bookmark.value.entry.as_ref());
        let mut batches = self
            .ledger
            .batches(entries().map(|entry| &entry.batch).collect::<BTreeSet<_>>())
            .await?;
        if let Some(deadline) = settle {
            for (id, batch) in
                batches.iter_mut().filter(|(_, batch)| !batch.value.state.is_settled())
            {
                *batch = self.settle_batch(id, batch.clone(), deadline).await?;
            }
        }

        let mut bookmark_states = Vec::with_capacity(keys.len());
        let mut earlier = Vec::new();
        for (index, stored) in bookmarks.into_iter().enumerate() {
            let (bookmark_state, entry) = BookmarkState::of(stored, &batches);
            bookmark_states.push(bookmark_state);
            if let Some(entry) = entry {
                earlier.push((index, entry));
            }
        }
        for (index, entry) in self.walk_back(keys, earlier, &mut batches).await? {
            bookmark_states[index].sequence = batches[&entry.batch].value.sequence;
            bookmark_states[index].counted = Some(entry);
        }
        Ok(bookmark_states)
    }

    /// Follows each of `earlier` through the manifests to the entry that counts, where one does.
    ///
    /// Entries go with the index of their key. `batches` are the statuses that are known already.
    async fn walk_back(
        &self,
        keys: &[&str],
        mut earlier: Vec<(usize, Entry)>,
        batches: &mut BTreeMap<BatchId, Stored<Batch>>,
    ) -> Result<Vec<(usize, Entry)>> {
        let mut counted = Vec::new();
        while !earlier.is_empty() {
            let unknown: BTreeSet<_> = earlier
                .iter()
                .map(|(_, entry)| &entry.batch)
                .filter(|id| !batches.contains_key(*id))
                .collect();
            batches.extend(self.ledger.batches(unknown).await?);

            let is_undone = |entry: &Entry| batches[&entry.batch].value.state != State::Published;
            let undone: BTreeSet<_> = earlier
                .iter()
                .filter(|(_, entry)| is_undone(entry))
                .map(|(_, entry)| &entry.batch)
                .collect();
            let manifests =
                self.manifests.manifests(undone.into_iter().map(|id| (id, &batches[id]))).await?;

            for (index, entry) in mem::take(&mut earlier) {
                let Some(manifest) = manifests.get(&entry.batch) else {
                    counted.push((index, entry));
                    continue;
                };
                // An entry whose rows were replaced never counts again.
                if let Some(record) = manifest.files.get(keys[index])
                    && !record.replaces
                    && let Some(superseded) = &record.superseded
                {
                    earlier.push((index, superseded.clone()));
                }
            }
        }
        Ok(counted)
    }

    /// Publishes a sealed batch, and voids an expired one unless it can be resumed.
    pub(crate) async fn settle_batch(
        &self,
        id: &BatchId,
        batch: Stored<Batch>,
        deadline: &Deadline,
    ) -> Result<Stored<Batch>> {
        let now = self.runtime.now();
        let void_if_dead = |batch: &Batch| {
            let is_dead = batch.state == State::Open && batch.time <= now && !batch.can_resume();
            is_dead.then(|| Batch { state: State::Void, deaths: batch.deaths + 1, ..batch.clone() })
        };
        let batch = self.ledger.change_batch(id, batch, void_if_dead).await?;
        if batch.value.state == State::Sealed {
            self.publish(id, &self.runtime.new_id(), deadline).await
        } else {
            Ok(batch)
        }
    }

    /// What was recorded for these counted entries, by key.
    pub(crate) async fn records(
        &self,
        entries: &[(&str, &Entry)],
    ) -> Result<BTreeMap<String, Counted>> {
        let batches = self
            .ledger
            .batches(entries.iter().map(|(_, entry)| &entry.batch).collect::<BTreeSet<_>>())
            .await?;
        let manifests = self.manifests.manifests(&batches).await?;
        let counted = |(key, entry): &(&str, &Entry)| {
            let record = manifests[&entry.batch].files.get(*key)?.clone();
            Some((
                (*key).to_owned(),
                Counted { batch: batches[&entry.batch].value.clone(), record },
            ))
        };
        Ok(entries.iter().filter_map(counted).collect())
    }
}
