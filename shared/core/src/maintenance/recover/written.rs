//! The batches that have left a manifest in the work folder, whether or not they were published.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    Error, ErrorKind, Result,
    config::{BookmarkMode, Settings},
    ledger::{Batch, BatchKind, FileOutcome, Manifest, State},
    maintenance::{Maintenance, cleanup::maker},
    model::{BatchId, DataFile, Time, time_of_id},
    ports::{Object, list_all},
};

const CONCURRENT_READS: usize = 32;

/// A batch as its manifest tells it.
pub(super) struct Written {
    /// Its `sequence` is the last that it saw finished, or 0 if that is unknown.
    pub(super) status: Batch,
    /// Without the statistics of its data files.
    pub(super) manifest: Manifest,
}

/// The batch that wrote `file`, if its name gives one.
pub(super) fn maker_of(file: &DataFile) -> Option<BatchId> {
    maker(&file.path).filter(|(id, _)| time_of_id(id).is_some()).map(|(id, _)| id.into())
}

impl Written {
    /// The first release did not say what a batch was for, nor when it was sealed.
    pub(super) fn is_inferred(&self) -> bool {
        self.manifest.status.is_none()
    }

    /// The batches that it has seen published. `id` is its own.
    pub(super) fn predecessors(&self, id: &BatchId) -> BTreeSet<BatchId> {
        let manifest = &self.manifest;
        let tombstones = manifest.source_checkpoint.iter().flat_map(|it| &it.tombstones);
        let mut ids: BTreeSet<_> =
            manifest.removes.iter().chain(tombstones).filter_map(maker_of).collect();
        ids.extend(manifest.replayed.iter().filter_map(|path| Some(maker(path)?.0.into())));
        ids.extend(
            manifest
                .removed_rows
                .keys()
                .filter(|id| time_of_id(id).is_some())
                .map(|id| id.as_str().into()),
        );
        ids.extend(
            manifest.files.values().filter_map(|it| Some(it.superseded.as_ref()?.batch.clone())),
        );
        ids.extend(manifest.rewound.iter().flat_map(|rewound| rewound.batches.clone()));
        ids.extend(self.status.follows.clone().filter(|id| !id.is_empty()));
        ids.remove(id);
        ids
    }
}

fn kind_of(manifest: &Manifest, settings: &Settings) -> BatchKind {
    let has = |outcome| manifest.files.values().any(|record| record.outcome == outcome);
    match manifest {
        Manifest { rewound: Some(_), .. } => BatchKind::Rewind,
        _ if manifest.changes_layout() => BatchKind::Rewrite,
        _ if has(FileOutcome::Unloaded) => BatchKind::Unload,
        _ if manifest.files.contains_key("") => BatchKind::Adopt,
        _ if manifest.files.is_empty()
            && manifest.removed_rows.is_empty()
            && manifest.is_swap() =>
        {
            BatchKind::Compact
        }
        // A load records the hash of a skipped file that has been written again.
        _ if has(FileOutcome::Skipped) && !has(FileOutcome::Loaded) => BatchKind::Skip,
        _ if settings.bookmark != BookmarkMode::Enable => BatchKind::Replay,
        _ => BatchKind::Load,
    }
}

/// The status that a manifest of the first release must have had.
pub(super) fn inferred_status(
    (id, owner): (&str, &str),
    manifest: &Manifest,
    settings: &Settings,
) -> Batch {
    Batch {
        state: State::Sealed,
        kind: kind_of(manifest, settings),
        run: id.into(),
        owner: owner.into(),
        generation: 0,
        time: time_of_id(id).unwrap_or_default(),
        sequence: 0,
        writes_table: manifest.writes_table(),
        swap: manifest.is_swap(),
        quarantines: !manifest.quarantined.is_empty(),
        exclusive_at: None,
        follows: manifest.source_checkpoint.as_ref().map(|_| BatchId::default()),
        saved_by: None,
        deaths: 0,
        options: String::new(),
    }
}

impl Maintenance {
    pub(in crate::maintenance) async fn list_manifests(&self) -> Result<Vec<Object>> {
        let mut listed =
            list_all(self.io.store.as_ref(), &self.settings.work_file("manifests/"), None).await?;
        listed.retain(|file| file.location.ends_with(".json") && maker(&file.location).is_some());
        Ok(listed)
    }

    /// Stands in for lost manifests, so that the ledger knows those batches and `reset` finds their rows.
    pub(super) async fn write_blank_manifests(&self, ids: &BTreeSet<BatchId>) -> Result<()> {
        for id in ids {
            let blank = inferred_status(
                (id, &self.runtime.new_owner()),
                &Manifest::default(),
                &self.settings,
            );
            let status = Batch { kind: BatchKind::Load, writes_table: true, ..blank };
            let location = self.manifests.manifest_location(id, &status.owner);
            let manifest = Manifest { status: Some(status), ..Manifest::default() };
            self.manifests.write_manifest(location, &manifest.into()).await?;
        }
        Ok(())
    }

    /// `has` tells the data files that the table knows of. With `force`, a damaged manifest counts
    /// as missing.
    pub(super) async fn read_written(
        &self,
        has: impl Fn(&DataFile) -> bool,
        force: bool,
    ) -> Result<BTreeMap<BatchId, Written>> {
        let read = async |file: Object| {
            // A void batch's owner deletes its manifest.
            let manifest = match self.manifests.read_work_json::<Manifest>(&file.location).await {
                Err(error)
                    if error.is(ErrorKind::Blocked)
                        && (force || self.io.store.stat(&file.location).await?.is_none()) =>
                {
                    None
                }
                Err(error) if error.is(ErrorKind::Blocked) => {
                    return Err(error.and(", or go on without it with --force"));
                }
                read => Some(read?),
            };
            Ok::<_, Error>((file, manifest))
        };
        let mut reads =
            stream::iter(self.list_manifests().await?).map(read).buffered(CONCURRENT_READS);

        let mut all = BTreeMap::<BatchId, ((bool, Time), Written)>::new();
        while let Some((file, manifest)) = reads.try_next().await? {
            let Some((mut manifest, name)) = manifest.zip(maker(&file.location)) else { continue };
            for file in manifest.adds.iter_mut().chain(&mut manifest.removes) {
                *file = DataFile { path: std::mem::take(&mut file.path), ..DataFile::default() };
            }
            let status = manifest
                .status
                .clone()
                .unwrap_or_else(|| inferred_status(name, &manifest, &self.settings));
            // An owner that had lost its batch may have written a manifest too.
            let rank = (manifest.adds.iter().all(&has), file.modified);
            if all.get(name.0).is_none_or(|(other, _)| *other <= rank) {
                all.insert(name.0.into(), (rank, Written { status, manifest }));
            }
        }
        Ok(all.into_iter().map(|(id, (_, written))| (id, written)).collect())
    }
}
