//! Reading and extending a `_delta_log`. What a read costs depends on the commits since the last
//! one, not on the table's age.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use futures::stream::LocalBoxStream;
use futures::{Stream, StreamExt, TryStreamExt, future::try_join_all, stream};
use serde::{Deserialize, Serialize};

use super::{
    action::{Action, Remove},
    change, checkpoint, entry,
};
use crate::{
    Error, ErrorKind, Result,
    model::{Creation, Race, Time, digest::short_hash, error::optional, lock},
    ports::{Compute, Object, Store, list_all, list_pages},
    table::{RowChange, Snapshot, Table, Transaction},
};

const CONCURRENT_READS: usize = 32;

/// A cached snapshot that is further behind the latest checkpoint than this is dropped for it.
const MAX_COMMITS_BEHIND: u64 = CONCURRENT_READS as u64;
/// Entries can expire between the listing and the read, so a gap is believed only at the last try.
const READ_ATTEMPTS: usize = 3;

/// One table's log, with the snapshot that was last read from it.
pub(in crate::table) struct Log {
    store: Arc<dyn Store>,
    root: String,
    folder: String,
    cache: Mutex<Option<Arc<Snapshot>>>,
}

/// What a listing of the log shows.
#[derive(Default)]
struct Listing {
    commits: BTreeMap<u64, Object>,
    /// The parts of each checkpoint that has them all.
    checkpoints: BTreeMap<u64, Vec<Object>>,
}

impl Listing {
    /// The latest version that it shows.
    fn latest(&self) -> Option<u64> {
        self.commits.keys().next_back().max(self.checkpoints.keys().next_back()).copied()
    }
}

/// `_last_checkpoint`. It may be stale, or name a checkpoint that is gone.
#[derive(Default, Serialize, Deserialize)]
struct Hint {
    version: u64,
    /// The number of the checkpoint's actions.
    size: Option<u64>,
}

impl Log {
    pub(in crate::table) fn new(store: Arc<dyn Store>, root: String) -> Self {
        Self { store, folder: format!("{root}_delta_log/"), root, cache: Mutex::default() }
    }

    fn entry(&self, version: u64, suffix: &str) -> String {
        format!("{}{version:020}{suffix}", self.folder)
    }

    fn hint_location(&self) -> String {
        format!("{}_last_checkpoint", self.folder)
    }

    fn blank(&self) -> Snapshot {
        Snapshot { root: self.root.clone(), ..Snapshot::default() }
    }

    fn keep(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        lock(&self.cache).insert(Arc::new(snapshot)).clone()
    }

    /// `snapshot` to build on. Taking it from the cache usually saves copying it.
    fn own(&self, snapshot: Arc<Snapshot>) -> Snapshot {
        self.forget();
        Arc::unwrap_or_clone(snapshot)
    }

    /// The entries from version `from` on.
    async fn list(&self, from: u64) -> Result<Listing> {
        let after = self.entry(from, "");
        Ok(self.sort_out(list_all(self.store.as_ref(), &self.folder, Some(&after)).await?))
    }

    /// The first entries, as far as the page that has one from `time` or later.
    async fn list_before(&self, time: Time) -> Result<Listing> {
        let (after, mut objects) = (self.entry(0, ""), Vec::<Object>::new());
        let mut pages = std::pin::pin!(list_pages(self.store.as_ref(), &self.folder, Some(&after)));
        while objects.last().is_none_or(|last| last.modified < time)
            && let Some(page) = pages.try_next().await?
        {
            objects.extend(page);
        }
        Ok(self.sort_out(objects))
    }

    fn sort_out(&self, objects: Vec<Object>) -> Listing {
        let mut listing = Listing::default();
        // By version, and by the number of parts that the checkpoint should have.
        let mut parts: BTreeMap<(u64, usize), Vec<Object>> = BTreeMap::new();
        for object in objects {
            let name: Vec<_> = object.location[self.folder.len()..].split('.').collect();
            let Ok(version) = name[0].parse() else { continue };
            match name[1..] {
                ["json"] => {
                    listing.commits.insert(version, object);
                }
                ["checkpoint", "parquet"] => parts.entry((version, 1)).or_default().push(object),
                ["checkpoint", _, count, "parquet"] => {
                    parts.entry((version, count.parse().unwrap_or(0))).or_default().push(object)
                }
                _ => {}
            }
        }

        listing.checkpoints = parts
            .into_iter()
            .filter(|((_, count), found)| found.len() == *count)
            .map(|((version, _), found)| (version, found))
            .collect();
        listing
    }

    async fn refresh(&self) -> Result<Option<Arc<Snapshot>>> {
        if let Some(cached) = self.cached() {
            let listing = self.list(cached.version).await?;
            // If its own entry is gone, the table was cleaned up or replaced, and the next
            // version's place proves nothing.
            let has_own_entry = listing.commits.contains_key(&cached.version);
            let checkpoint = listing.checkpoints.keys().next_back().copied();
            if has_own_entry && checkpoint.unwrap_or(0) <= cached.version + MAX_COMMITS_BEHIND {
                if listing.latest() == Some(cached.version) {
                    return Ok(Some(cached));
                }
                let mut known = self.own(cached);
                known.delta.has_bad_checkpoint &= checkpoint <= Some(known.version);
                known.delta.checkpoint = known.delta.checkpoint.max(checkpoint);
                return self.replay(Some(known), &listing).await;
            }
        }
        self.forget();
        self.read_afresh().await
    }

    /// Starts from the latest checkpoint that is sound, or else from the first commit.
    async fn read_afresh(&self) -> Result<Option<Arc<Snapshot>>> {
        let hint = self.hint().await?;
        let mut listing = self.list(hint.version).await?;
        let mut is_whole_log = hint.version == 0;
        // The latest version that has a damaged checkpoint comes first.
        let mut damaged: Vec<(u64, Error)> = Vec::new();
        let start = loop {
            let before = damaged.last().map_or(u64::MAX, |(version, _)| *version);
            match listing.checkpoints.range(..before).next_back() {
                Some((&version, parts)) => match self.checkpoint_at(version, parts, &hint).await? {
                    Ok(snapshot) => break Some(snapshot),
                    Err(damage) => damaged.push((version, damage)),
                },
                None if is_whole_log => break None,
                None => (listing, is_whole_log) = (self.list(0).await?, true),
            }
        };

        let Some((_, damage)) = damaged.into_iter().next() else {
            return self.replay(start, &listing).await;
        };
        let Some(Some(snapshot)) = optional(self.replay(start, &listing).await)? else {
            return Err(damage);
        };
        tracing::warn!("{damage}, or let the table's next commit write a new checkpoint");
        let mut snapshot = self.own(snapshot);
        snapshot.delta.has_bad_checkpoint = true;
        Ok(Some(self.keep(snapshot)))
    }

    /// Without a readable one, the whole log is listed.
    async fn hint(&self) -> Result<Hint> {
        let bytes = optional(self.store.read(&self.hint_location(), None, None).await)?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
    }

    /// Applies the commits after `start`, up to the latest in `listing`.
    async fn replay(
        &self,
        start: Option<Snapshot>,
        listing: &Listing,
    ) -> Result<Option<Arc<Snapshot>>> {
        let Some(latest) = listing.latest() else { return Ok(None) };
        let next = start.as_ref().map_or(0, |start| start.version + 1);
        let mut snapshot = start.unwrap_or_else(|| self.blank());
        let mut commits = std::pin::pin!(self.commits(next, latest));
        while let Some((version, actions)) = commits.try_next().await? {
            snapshot
                .check_next(&actions)
                .map_err(|cause| damaged(&self.entry(version, ".json"), cause))?;
            snapshot.apply(version, actions);
        }
        Ok(Some(self.keep(snapshot)))
    }

    /// The inner error says that the checkpoint is damaged, and the outer that it was not fetched.
    async fn checkpoint_at(
        &self,
        version: u64,
        parts: &[Object],
        hint: &Hint,
    ) -> Result<Result<Snapshot>> {
        let reads = parts.iter().map(|part| self.store.read(&part.location, None, None));
        let size = hint.size.filter(|_| hint.version == version);
        let read = checkpoint::read(self.blank(), version, try_join_all(reads).await?, size);
        let location = parts.first().map_or(&self.folder, |part| &part.location);
        Ok(read.map_err(|cause| damaged(location, cause)))
    }

    /// One that is there already stays, unless this one `replaces` it.
    async fn write_checkpoint(
        &self,
        snapshot: Arc<Snapshot>,
        expiry: Time,
        compute: &Compute,
        replaces: bool,
    ) -> Result<()> {
        let mut snapshot = self.own(snapshot);
        snapshot.delta.tombstones.retain(|_, remove| {
            remove.deletion_timestamp.unwrap_or(0) >= expiry.timestamp_millis()
        });
        snapshot.delta.checkpoint = Some(snapshot.version);
        snapshot.delta.has_bad_checkpoint = false;
        let snapshot = self.keep(snapshot);

        let version = snapshot.version;
        let (bytes, size) = compute.run(move || checkpoint::write(&snapshot)).await?;
        let location = self.entry(version, ".checkpoint.parquet");
        let creation = match replaces {
            true => self.store.put(&location, bytes).await.map(|()| Creation::Created)?,
            false => self.store.create(&location, bytes).await?,
        };
        if creation == Creation::Created {
            let hint = Hint { version, size: Some(size as u64) };
            let hint = serde_json::to_vec(&hint).map_err(Error::bug)?;
            self.store.put(&self.hint_location(), hint.into()).await?;
        }
        Ok(())
    }

    /// The commits from `first` to `last`, in order. They are read by name, since a listing is no
    /// snapshot.
    fn commits(
        &self,
        first: u64,
        last: u64,
    ) -> impl Stream<Item = Result<(u64, Vec<Action>)>> + '_ {
        let read = move |version| async move {
            let location = self.entry(version, ".json");
            let bytes = self.store.read(&location, None, None).await?;
            Ok((version, entry::read(&bytes).map_err(|cause| damaged(&location, cause))?))
        };
        stream::iter(first..=last).map(read).buffered(CONCURRENT_READS)
    }
}

#[async_trait(?Send)]
impl Table for Log {
    fn cached(&self) -> Option<Arc<Snapshot>> {
        lock(&self.cache).clone()
    }

    fn forget(&self) {
        lock(&self.cache).take();
    }

    async fn fingerprints(&self, from: u64) -> Result<Vec<(u64, u64)>> {
        let commits = self.list(from).await?.commits.into_iter();
        Ok(commits
            .map(|(version, entry)| (version, short_hash(entry.fingerprint.as_bytes())))
            .collect())
    }

    async fn latest(&self) -> Result<Option<Arc<Snapshot>>> {
        for _ in 1..READ_ATTEMPTS {
            match self.refresh().await {
                Err(error) if error.is(ErrorKind::Missing) => self.forget(),
                other => return other,
            }
        }
        self.refresh().await.map_err(|error| match error.kind() {
            ErrorKind::Missing => Error::blocked(format!(
                "the Delta log has a gap: {error}. Restore it from a backup"
            )),
            _ => error,
        })
    }

    fn changes(&self, first: u64, last: u64) -> LocalBoxStream<'_, Result<RowChange>> {
        let change = |(version, actions): (u64, Vec<Action>)| {
            let removes = actions.iter().filter_map(|action| action.remove.as_ref());
            let removed = removes.filter(|file| file.data_change).map(Remove::file).collect();
            let changes_schema = actions.iter().any(|action| action.meta_data.is_some());
            let info = actions.iter().find_map(|action| action.commit_info.as_ref());
            let keeps_values = info.is_some_and(change::keeps_values);
            let erasure = info.and_then(|info| info[change::ERASURE].as_str()).map(str::to_owned);
            let adds = actions.into_iter().filter_map(|action| action.add);
            RowChange {
                version,
                added: adds.filter(|file| file.data_change).collect(),
                removed,
                changes_schema,
                renames_columns: false,
                keeps_values,
                erasure,
            }
        };
        self.commits(first, last).map_ok(change).boxed_local()
    }

    async fn commit(
        &self,
        base: Option<Arc<Snapshot>>,
        transaction: &Transaction<'_>,
    ) -> Result<Race> {
        let version = base.as_ref().map_or(0, |base| base.version + 1);
        let actions = change::actions(transaction, base.as_deref())?;
        let bytes = entry::write(&actions)?;
        if self.store.create(&self.entry(version, ".json"), bytes).await? == Creation::Existed {
            return Ok(Race::Lost);
        }

        let mut snapshot = base.map_or_else(|| self.blank(), |base| self.own(base));
        snapshot.apply(version, actions);
        self.keep(snapshot);
        Ok(Race::Won)
    }

    async fn checkpoint(
        &self,
        snapshot: Arc<Snapshot>,
        expiry: Time,
        compute: &Compute,
    ) -> Result<()> {
        self.write_checkpoint(snapshot, expiry, compute, false).await
    }

    /// The entries from `first` on stay for followers, although readers start from a later checkpoint.
    async fn before_erasure(&self, first: u64, compute: &Compute) -> Result<Vec<String>> {
        let Some(latest) = self.latest().await? else { return Ok(Vec::new()) };
        let version = latest.version;
        let read = async |parts: &[Object]| {
            let read = optional(self.checkpoint_at(version, parts, &Hint::default()).await)?;
            read.ok_or_else(|| Error::conflict("a later erasure has deleted this checkpoint"))
        };
        // A damaged one is replaced in one step. If it were deleted first, a stalled worker could
        // delete the sound one that another has written, after the entries before it have gone.
        let found = self.store.stat(&self.entry(version, ".checkpoint.parquet")).await?;
        let is_damaged = match found {
            Some(file) => read(&[file]).await?.is_err(),
            None => false,
        };
        self.write_checkpoint(latest, Time::MAX_UTC, compute, is_damaged).await?;
        let objects = list_all(self.store.as_ref(), &self.folder, Some(&self.entry(0, ""))).await?;
        let earlier = objects.iter().map(|object| object.location.clone());
        let earlier =
            earlier.filter(|location| *location < self.entry(first.min(version), "")).collect();

        // Whoever wrote the checkpoint, everything now rests on it.
        let parts = self.sort_out(objects).checkpoints.remove(&version).unwrap_or_default();
        read(&parts).await?.map(|_| earlier)
    }

    async fn expired(&self, expiry: Time) -> Result<Vec<String>> {
        let Listing { commits, checkpoints } = self.list_before(expiry).await?;
        let first = commits.keys().chain(checkpoints.keys()).min().copied().unwrap_or(0);
        let is_old = |parts: &[Object]| parts.iter().all(|part| part.modified < expiry);
        let mut floor = 0;
        for (&version, parts) in checkpoints.range(first + 1..).rev().filter(|(_, all)| is_old(all))
        {
            // One that is gone was expired by another clean-up meanwhile.
            let checkpoint = self.checkpoint_at(version, parts, &self.hint().await?).await;
            if optional(checkpoint)?.is_some_and(|read| read.is_ok()) {
                floor = version;
                break;
            }
        }

        let entries = commits.into_iter().chain(
            checkpoints
                .into_iter()
                .flat_map(|(version, parts)| parts.into_iter().map(move |part| (version, part))),
        );
        let mut expired: Vec<_> = entries
            .filter(|(version, _)| *version < floor)
            .map(|(_, object)| object.location)
            .collect();
        expired.sort();
        Ok(expired)
    }
}

fn damaged(location: &str, cause: impl std::fmt::Display) -> Error {
    Error::blocked(format!(
        "the Delta log entry {location} is damaged ({cause}). Restore it from a backup"
    ))
}
