//! DMS loading a table again. It writes new full-load files over the old ones, and they stand for
//! everything that it wrote before them, the change files included.
//!
//! The batch that first meets such a file reads every file since that load began, and replaces the
//! table. Its checkpoint then tells later batches which files count.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{FileGroup, Load};
use crate::{
    Result,
    commit::{BookmarkState, FileStatus},
    config::{OnOverwrite, WriteMode, is_dms_full_load},
    ledger::{Entry, Scope},
    model::{BatchId, Time, digest::ContentHash, id_prefix},
    ports::{Object, fetch::Pinned, list_all},
};

/// The last reload, as the source checkpoint stores it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Reload {
    /// When its first file was written.
    pub(super) since: Time,
    /// The batch that replaced the table.
    pub(super) by: BatchId,
    /// Its place in the order of commits, which it cannot know itself.
    #[serde(skip)]
    pub(super) sequence: u64,
}

impl Reload {
    /// A file from before it is passed over. One since is loaded, even if the same bytes were
    /// before, as their rows are gone.
    pub(super) fn adjust(
        &self,
        object: &Object,
        state: &mut BookmarkState,
        status: &mut FileStatus,
    ) {
        let was_replaced = state.counted.is_some() && state.sequence < self.sequence;
        // S3 dates a file by the start of its upload, and only to the second.
        let is_earlier = match is_dms_full_load(&object.location) {
            true => object.modified < self.since && *status == FileStatus::Loaded,
            false => {
                object.modified < self.since || (object.modified == self.since && was_replaced)
            }
        };
        match status {
            FileStatus::Load { .. } | FileStatus::Held if is_earlier => {
                *status = FileStatus::Loaded
            }
            FileStatus::Loaded if was_replaced && !is_earlier => {
                *status = FileStatus::Load { deaths: 0 }
            }
            _ => {}
        }
        state.counted.take_if(|_| was_replaced);
    }
}

/// What the full-load files of one segment share: their location up to their number.
fn series(file: &Object) -> &str {
    file.location.rsplit_once("LOAD").map_or("", |(start, _)| start)
}

impl Load<'_> {
    fn follows_reloads(&self) -> bool {
        let settings = &self.loader.settings;
        settings.changes.dms_full_load.is_some()
            && (self.mode == WriteMode::Upsert && self.scope == Scope::Job)
            && settings.on_overwrite != OnOverwrite::Ignore
    }

    pub(super) async fn last_reload(&self) -> Result<Option<Reload>> {
        let head =
            if self.follows_reloads() { self.loader.ledger.find_head().await? } else { None };
        let Some(head) = head else { return Ok(None) };
        let checkpoint = self.loader.committer.manifests.source_checkpoint(&head.value).await?;
        let Some(reload) = checkpoint.cursor::<Reload>()? else { return Ok(None) };
        let sequence = self.loader.ledger.batches([&reload.by]).await?[&reload.by].value.sequence;
        Ok(Some(Reload { sequence, ..reload }))
    }

    /// The new full load that DMS has begun, if one of `objects` shows that it has.
    pub(super) async fn new_reload(
        &self,
        objects: &[Object],
        states: &[BookmarkState],
        statuses: &[FileStatus],
    ) -> Result<Option<Reload>> {
        let mut first_sign = None;
        for ((object, state), status) in objects.iter().zip(states).zip(statuses) {
            if let (Some(entry), FileStatus::Load { .. }) = (&state.counted, status)
                && first_sign.is_none()
                && self.follows_reloads()
                && is_dms_full_load(&object.location)
                && self.has_other_bytes(object, entry).await?
            {
                first_sign = Some(object);
            }
        }
        let Some(sign) = first_sign else { return Ok(None) };

        let (loader, source) = (self.loader, self.loader.settings.file_source()?);
        let files = self.all_files().await?;
        let mut firsts: Vec<_> = files.iter().filter(|it| is_dms_full_load(&it.location)).collect();
        firsts.dedup_by(|later, first| series(later) == series(first));
        let keys: Vec<_> = firsts.iter().map(|file| source.key(&file.location)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        let states = loader.committer.look_up(&Scope::Job, &keys).await?;
        let is_new = |(file, state): &(&Object, BookmarkState)| {
            let is_rewritten = |entry: &Entry| {
                entry.fingerprint != file.fingerprint || *id_prefix(file.modified) > *entry.batch
            };
            series(file) == series(sign) || state.counted.as_ref().is_some_and(is_rewritten)
        };
        let starts = firsts.into_iter().zip(states).filter(is_new).map(|(file, _)| file.modified);
        let since = starts.fold(sign.modified, Time::min);
        Ok(Some(Reload { since, by: BatchId::default(), sequence: u64::MAX }))
    }

    async fn all_files(&self) -> Result<Vec<Object>> {
        let source = self.loader.settings.file_source()?;
        let mut files = list_all(self.loader.io.store.as_ref(), &source.root, None).await?;
        files.retain(|file| source.admits_file(file));
        Ok(files)
    }

    /// Adds to `file_group` the source's other files that are to be loaded after `reload`.
    pub(super) async fn gather_after(
        &self,
        reload: &Reload,
        file_group: &mut FileGroup,
    ) -> Result<()> {
        let own: BTreeSet<_> = file_group.files.iter().map(|file| file.location.clone()).collect();
        let mut files = self.all_files().await?;
        files.retain(|file| !own.contains(&file.location));
        let statuses =
            self.statuses_after(Some(reload), &files, &mut self.classify(&files).await?)?;
        let is_wanted = |(_, status): &(_, FileStatus)| {
            !matches!(status, FileStatus::Loaded | FileStatus::Held)
        };
        file_group
            .files
            .extend(files.into_iter().zip(statuses).filter(is_wanted).map(|(file, _)| file));
        Ok(())
    }

    /// A file that was only touched, or copied again, is no sign of a reload.
    async fn has_other_bytes(&self, object: &Object, loaded: &Entry) -> Result<bool> {
        let key = self.loader.settings.file_source()?.key(&object.location);
        let Some(counted) = self.loader.committer.records(&[(&key, loaded)]).await?.remove(&key)
        else {
            return Ok(true);
        };
        if counted.record.size != object.size {
            return Ok(true);
        }
        let pinned = Pinned {
            store: self.loader.io.store.clone(),
            location: object.location.clone(),
            fingerprint: None,
            size: object.size,
            progress: None,
        };
        Ok(counted.record.hash != Some(pinned.finish_hash(ContentHash::default()).await?))
    }
}
