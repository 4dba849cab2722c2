//! Whether a run would bring a file's rows back once they are taken out.

use std::collections::BTreeSet;

use super::Maintenance;
use crate::{
    Result,
    config::FileSource,
    ledger::{FileOutcome, FileRecord},
    model::digest::ContentHash,
    ports::{Object, fetch::Pinned, list_all},
};

/// The job's source as it is now.
pub(super) struct Reloadable<'a> {
    maintenance: &'a Maintenance,
    source: &'a FileSource,
    /// The locations of the files in complete deliveries, if the job waits for those.
    announced: Option<BTreeSet<String>>,
}

impl<'a> Reloadable<'a> {
    pub(super) async fn of(maintenance: &'a Maintenance) -> Result<Self> {
        let source = maintenance.settings.file_source()?;
        if source.delivery.is_none() {
            return Ok(Self { maintenance, source, announced: None });
        }

        let listed = list_all(maintenance.io.store.as_ref(), &source.root, None).await?;
        let (markers, mut files): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|object| source.is_marker(&object.location));
        files.retain(|file| source.admits_file(file));
        let (file_groups, _) = maintenance.loader.deliveries(markers, files).await?;
        let complete = file_groups.into_iter().filter(|file_group| file_group.fault.is_none());
        let announced = complete.flat_map(|file_group| file_group.files).map(|file| file.location);
        Ok(Self { maintenance, source, announced: Some(announced.collect()) })
    }

    /// Why no run would load again the version of `key` that `record` describes, if none would.
    pub(super) async fn obstacle(
        &self,
        key: &str,
        record: &FileRecord,
    ) -> Result<Option<&'static str>> {
        Ok(self.find(key, record).await?.err())
    }

    /// That version as the source has it now, or else the [obstacle](Self::obstacle).
    pub(super) async fn find(
        &self,
        key: &str,
        record: &FileRecord,
    ) -> Result<Result<Object, &'static str>> {
        let Self { maintenance, source, announced } = self;
        let store = maintenance.io.store.clone();
        let Some(location) = source
            .location(key)
            .filter(|location| source.admits(location) || source.is_marker(location))
        else {
            return Ok(Err("no longer among the job's files"));
        };
        let Some(object) = store.stat(&location).await? else { return Ok(Err("gone")) };
        if source.predates(&object) {
            return Ok(Err("older than `start_after`"));
        }
        if record.outcome == FileOutcome::Marker {
            return Ok(Ok(object));
        }
        if announced.as_ref().is_some_and(|announced| !announced.contains(&location)) {
            return Ok(Err("no longer part of a complete delivery"));
        }
        if object.fingerprint == record.fingerprint {
            return Ok(Ok(object));
        }

        // The same bytes may have been written again under a new fingerprint.
        let file = Pinned {
            store,
            location,
            fingerprint: Some(object.fingerprint.clone()),
            size: object.size,
            progress: None,
        };
        let is_same = file.size == record.size
            && Some(file.finish_hash(ContentHash::default()).await?) == record.hash;
        Ok(if is_same { Ok(object) } else { Err("changed") })
    }
}
