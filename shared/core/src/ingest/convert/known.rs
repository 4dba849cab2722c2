//! Files that need no converting: ignored overwrites, and content that is loaded already.

use bytes::Bytes;

use super::{Conversion, Fate};
use crate::{
    Result,
    config::{OnDuplicate, OnOverwrite},
    ingest::{
        content::{self, Twin},
        progress::{Part, Rejection},
    },
    ledger::{FileOutcome, FileRecord, Scope},
    model::{
        EventKind,
        digest::{ContentHash, digest},
    },
};

impl Conversion<'_> {
    /// Whether an earlier version of the file counts, and was not empty, unloaded or another's
    /// twin.
    pub(super) fn is_overwritten(&self, part: &Part) -> bool {
        self.earlier.get(&part.claim.key).is_some_and(|counted| {
            let FileRecord { outcome, size, .. } = counted.record;
            size > 0 && !matches!(outcome, FileOutcome::Unloaded | FileOutcome::Duplicate)
        })
    }

    pub(super) fn is_ignored(&self, part: &Part) -> bool {
        self.batch.committer.settings.on_overwrite == OnOverwrite::Ignore
            && !self.progress.rereads
            && self.is_overwritten(part)
    }

    /// Passes over a file that [`Self::is_ignored`].
    pub(super) fn ignore(&mut self, part: &Part) -> FileRecord {
        let key = &part.claim.key;
        let words = format!(
            "{key} was overwritten, and is not loaded again, as `on_overwrite` is \"ignore\""
        );
        self.tell(EventKind::Overwritten, words);

        let hash = self.standing_version(part).and_then(|record| record.hash.clone());
        FileRecord { hash, ..part.claim.record(FileOutcome::Ignored) }
    }

    /// The record of the file's earlier version, if that may stand for an equal new one.
    fn standing_version(&self, part: &Part) -> Option<&FileRecord> {
        // A load that replaces the table needs the rows even of a file that is as it was.
        let needs_rows = self.progress.mode.overwrites()
            && self.progress.parts.iter().filter(|part| !part.is_marker).nth(1).is_some();
        if needs_rows || self.loader.settings.restates(self.progress.mode) {
            return None;
        }
        self.earlier.get(&part.claim.key).map(|counted| &counted.record)
    }

    /// Whether a file is looked up in the content index before it is converted. An overwrite takes
    /// out the rows of earlier files, so those cannot stand for their twins.
    pub(super) fn skips_twins_unread(&self) -> bool {
        self.batch.committer.settings.on_duplicate == OnDuplicate::Skip
            && !self.progress.mode.overwrites()
    }

    /// The file's fate, if its hash decides it. `bytes` is its content, if that has been fetched.
    pub(super) async fn recognise(
        &mut self,
        part: &Part,
        bytes: Option<&Bytes>,
    ) -> Result<Option<Fate>> {
        if self.progress.rereads {
            return Ok(None);
        }
        let earlier = self.standing_version(part).cloned();
        // A file that was never read has no hash, and its copy in a new place has another fingerprint.
        let has_moved = self.loader.settings.files().is_some_and(|source| source.has_moved);
        let may_be_unchanged = earlier.as_ref().is_some_and(|record| {
            record.size == part.claim.size && (record.hash.is_some() || has_moved)
        });
        let skips_twins = self.skips_twins_unread()
            && self.progress.scope == Some(Scope::Job)
            && part.claim.size > 0
            && !self.is_overwritten(part);
        let is_begun = self.progress.file_progress.is_some();
        if is_begun || !(may_be_unchanged || skips_twins) {
            return Ok(None);
        }

        let hash = match bytes {
            Some(bytes) => digest(bytes),
            None => self.pinned(part).finish_hash(ContentHash::default()).await?,
        };
        if let Some(same) = earlier
            .filter(|record| may_be_unchanged && record.hash.as_ref().is_none_or(|it| *it == hash))
        {
            let outcome =
                if content::is_loaded(&same) { FileOutcome::Unchanged } else { same.outcome };
            return Ok(Some(without_rows(part, hash, outcome)));
        }
        if skips_twins { self.skip_twin(part, hash).await } else { Ok(None) }
    }

    /// Enters the file in the content index. It has a fate already if another was there first.
    async fn skip_twin(&mut self, part: &Part, hash: String) -> Result<Option<Fate>> {
        let key = part.claim.key.as_str();
        let twins = content::enter(self.batch, &[(key, hash.as_str())]).await?;
        let twin = match twins.into_values().next() {
            None => return Ok(None),
            Some(Twin::Loading(_)) => return Ok(Some(Fate::Rejected(Rejection::Changed))),
            Some(Twin::Loaded(twin)) => twin,
        };

        // A twin in this batch that was rejected, or is yet to come, cannot stand for this file.
        let keys = self.keys.get_or_init(|| {
            self.progress.parts.iter().map(|part| part.claim.key.clone()).collect()
        });
        if keys.contains(&twin) && !self.progress.manifest.files.contains_key(&twin) {
            return Ok(None);
        }
        self.progress.tally.warn(format!("{key} has the same content as {twin}, and was skipped"));
        Ok(Some(without_rows(part, hash, FileOutcome::Duplicate)))
    }
}

fn without_rows(part: &Part, hash: String, outcome: FileOutcome) -> Fate {
    Fate::Done(FileRecord { hash: Some(hash), ..part.claim.record(outcome) })
}
