//! Telling which data files are dead. A damaged log can hide a live file, so that the table does
//! not list one proves nothing. It is dead only if, besides:
//!
//! - its batch is void;
//! - its batch is published, with a manifest that does not add it; or
//! - the log or a published manifest removed it, longer ago than the retention.

use std::collections::{BTreeMap, BTreeSet};

use super::{Batches, file_name, maker};
use crate::{
    Result,
    ledger::{BatchKind, State},
    maintenance::Maintenance,
    model::{BatchId, DataFile, Time},
    ports::Object,
    table::{Removal, Snapshot},
};

/// Manifests are read this many at a time, which bounds memory.
const MANIFESTS_PER_READ: usize = 256;

/// The locations of the job's data files that the table does not list, but for those that readers
/// of its earlier versions may still need.
#[derive(Default)]
pub(super) struct Unlisted {
    pub(super) dead: Vec<String>,
    /// A published batch added them, and nothing shows that they were removed.
    pub(super) unexplained: Vec<String>,
}

/// The locations of some files, by the id of the batch that wrote or adopted them.
type ByBatch = BTreeMap<BatchId, BTreeSet<String>>;

/// When `removal` took `object` out of the table, unless it seems to have meant another file.
fn removed_at(removal: &Removal, object: &Object) -> Option<Time> {
    let is_same_file = removal.size.is_none_or(|size| size == object.size);
    removal.at.filter(|_| is_same_file)
}

impl Maintenance {
    /// Whether readers no longer need a file that was `removed` then. A plain folder's readers see
    /// every file in it, so none may stay.
    pub(super) fn has_expired(&self, removed: Time, expiry: Time) -> bool {
        removed <= expiry || self.settings.is_plain_parquet()
    }

    /// `batches` are those that the names of the `listed` files give, and those that adopted files.
    pub(super) async fn sort_data_files(
        &self,
        listed: Vec<Object>,
        batches: &Batches,
        table: &Snapshot,
        expiry: Time,
    ) -> Result<Unlisted> {
        let target = &self.settings.target;
        let adopted = self.adopted_files(batches).await?;
        let removals = table.removals(target);
        let has_expired = |removed: Time| self.has_expired(removed, expiry);
        let live = LiveFiles::of(table, target);

        let mut unlisted = Unlisted::default();
        let mut undecided = ByBatch::new();
        for object in listed.into_iter().filter(|object| !live.has(object)) {
            let location = &object.location;
            let id = adopted.get(location).map(|id| &**id).or(maker(location).map(|(id, _)| id));
            let Some((id, batch)) = id.and_then(|id| batches.get_key_value(id)) else { continue };
            let removed = removals.get(location).and_then(|removal| removed_at(removal, &object));
            match (batch.value.state, removed) {
                (State::Open | State::Sealed, _) => {}
                (State::Void, _) => unlisted.dead.push(object.location),
                (_, Some(time)) => {
                    unlisted.dead.extend(has_expired(time).then_some(object.location))
                }
                // Iceberg soon forgets a removal, and one of so young a file cannot have expired.
                (_, None) if self.settings.is_iceberg() && object.modified > expiry => {}
                (_, None) => drop(undecided.entry(id.clone()).or_default().insert(object.location)),
            }
        }

        let Some(first) = undecided.keys().map(|id| batches[id].value.sequence).min() else {
            return Ok(unlisted);
        };
        let (added, never_added) = self.split_by_manifests(undecided, batches).await?;
        unlisted.dead.extend(never_added);
        let mut removed = self.removed_by_manifests(&added, first).await?;
        let others: BTreeSet<_> =
            added.iter().filter(|it| !removed.contains_key(*it)).cloned().collect();
        if !others.is_empty() {
            removed.extend(self.table.removals_by_others(&others).await?);
        }
        for location in added {
            match removed.get(&location) {
                Some(&time) => unlisted.dead.extend(has_expired(time).then_some(location)),
                None => unlisted.unexplained.push(location),
            }
        }
        Ok(unlisted)
    }

    /// The id of the batch that adopted each file, since the names of those give none.
    async fn adopted_files(&self, batches: &Batches) -> Result<BTreeMap<String, BatchId>> {
        let adoptions = batches.iter().filter(|(_, batch)| {
            batch.value.kind == BatchKind::Adopt && batch.value.state.was_published()
        });
        let mut adopted = BTreeMap::new();
        for (id, manifest) in self.manifests.manifests(adoptions).await? {
            let locations = manifest.adds.iter().map(|file| file.location(&self.settings.target));
            adopted.extend(locations.map(|location| (location, id.clone())));
        }
        Ok(adopted)
    }

    /// Those of `files` that their batches' manifests add, and the others.
    async fn split_by_manifests(
        &self,
        mut files: ByBatch,
        batches: &Batches,
    ) -> Result<(BTreeSet<String>, Vec<String>)> {
        let makers: Vec<_> = batches.iter().filter(|(id, _)| files.contains_key(*id)).collect();
        let mut added = BTreeSet::new();
        for some in makers.chunks(MANIFESTS_PER_READ) {
            for (id, manifest) in self.manifests.manifests(some.iter().copied()).await? {
                let own = files.entry(id).or_default();
                let adds = manifest.adds.iter().map(|file| file.location(&self.settings.target));
                added.extend(adds.filter(|location| own.remove(location)));
            }
        }
        Ok((added, files.into_values().flatten().collect()))
    }

    /// When the batches after the sequence `after` last removed each of `files`. Delta needs this
    /// only where a checkpoint has dropped a removal before clean-up saw it.
    async fn removed_by_manifests(
        &self,
        files: &BTreeSet<String>,
        after: u64,
    ) -> Result<BTreeMap<String, Time>> {
        let mut removed = BTreeMap::new();
        if files.is_empty() {
            return Ok(removed);
        }
        let mut swaps = self.ledger.all_batches().await?;
        swaps.retain(|_, batch| {
            batch.value.swap && batch.value.state.was_published() && batch.value.sequence > after
        });
        for some in swaps.iter().collect::<Vec<_>>().chunks(MANIFESTS_PER_READ) {
            for (id, manifest) in self.manifests.manifests(some.iter().copied()).await? {
                let removes =
                    manifest.removes.iter().map(|file| file.location(&self.settings.target));
                let ours = removes.filter(|location| files.contains(location));
                removed.extend(ours.map(|location| (location, swaps[&id].value.time)));
            }
            if removed.len() == files.len() && self.settings.is_iceberg() {
                break;
            }
        }
        Ok(removed)
    }
}

/// The files that a table lists. An absolute path may reach a file by another way than the target,
/// as through a link, so for those the file's name is enough.
pub(super) struct LiveFiles(BTreeSet<String>);

impl LiveFiles {
    pub(super) fn of(table: &Snapshot, target: &str) -> Self {
        let identity = |file: &DataFile| {
            let location = file.location(target);
            if file.has_absolute_path() { file_name(&location).to_owned() } else { location }
        };
        Self(table.files().map(identity).collect())
    }

    pub(super) fn has(&self, object: &Object) -> bool {
        self.0.contains(&object.location) || self.0.contains(file_name(&object.location))
    }
}
