//! What a file leaves in its batch besides rows: its record, its counts and its warnings.

use super::{Conversion, Converted};
use crate::{
    Error, Result,
    config::{OnOverwrite, WriteMode, is_dms_full_load},
    ingest::progress::Part,
    ledger::{FileOutcome, FileRecord},
    model::EventKind,
};

impl Conversion<'_> {
    /// Warns about the current part, and keeps the words for the batch's notifications.
    pub(super) fn tell(&mut self, event_kind: EventKind, words: String) {
        self.progress.news.push((event_kind, self.progress.next, words.clone()));
        self.progress.tally.warn(words);
    }

    /// Tells of whatever was unusual in a converted file, and returns its record.
    pub(super) fn report(&mut self, part: &Part, converted: Converted) -> Result<FileRecord> {
        let Converted { file_progress, hash } = converted;
        let committer = self.batch.committer;
        let key = &part.claim.key;

        let rereads = self.progress.rereads;
        let has_earlier_rows =
            !rereads && self.progress.mode == WriteMode::Append && self.is_overwritten(part);
        let replaces = rereads
            || (has_earlier_rows && committer.settings.on_overwrite == OnOverwrite::Replace);
        if has_earlier_rows {
            let effect = if replaces {
                "its new rows replace the old"
            } else if committer.settings.changes.dms_full_load.is_some() && is_dms_full_load(key) {
                "it was loaded again, beside its earlier rows. DMS may have reloaded the table, which \
                 only a job that upserts DMS's own files can follow"
            } else {
                "it was loaded again, beside its earlier rows; see `on_overwrite`"
            };
            self.tell(EventKind::Overwritten, format!("{key} was overwritten, and {effect}"));
        }

        let output = file_progress.output;
        self.progress.has_content |= file_progress.has_structure || output.findings.has_rows();
        for note in &file_progress.notes {
            self.progress.tally.warn(format!("{key}: {note}"));
        }
        for warning in output.findings.verdict(&committer.settings.read).map_err(Error::bug)? {
            self.tell(EventKind::Rescued, format!("{key}: {warning}"));
        }
        for (event_kind, words) in output.report(&committer.settings, &mut self.progress.tally) {
            self.tell(event_kind, format!("{key}: {words}"));
        }
        if self.progress.scope.is_none() {
            output.count_in(key, &mut self.progress.manifest);
        }
        self.progress.manifest.quarantined.extend(output.quarantine_files);

        Ok(FileRecord {
            hash: Some(hash),
            rows: output.counts.rows,
            replaces,
            ..part.claim.record(FileOutcome::Loaded)
        })
    }

    /// Counts a file that is done, and enters it in the manifest.
    pub(super) fn record(&mut self, part: &Part, record: FileRecord) {
        let tally = &mut self.progress.tally;
        match record.outcome {
            FileOutcome::Marker => {}
            FileOutcome::Loaded => {
                tally.ingest(1);
                tally.bytes += record.size;
                tally.rows.written += record.rows;
            }
            _ => tally.skip(1),
        }

        // An upstream table's data files have no bookmarks, and `report` has counted their rows.
        if self.progress.scope.is_some() {
            self.progress.manifest.files.insert(part.claim.key.clone(), record);
        }
    }
}
