//! Fetching and converting small files while earlier ones are being written.

use std::sync::Arc;

use bytes::Bytes;
use lakemark_formats::SourceFile;

use super::Conversion;
use crate::{
    Error, Result,
    ingest::{progress::Part, whole::Whole},
    ports::Task,
    table,
};

const FILES_AHEAD: usize = 32;
const BYTES_AHEAD: u64 = 16 << 20;
/// Such a file is usually converted in less time than it takes to wake a thread for it.
const TINY_BYTES: usize = 8 << 10;

/// What was done for a file before its turn.
pub(super) struct Ahead {
    pub(super) file: Arc<SourceFile>,
    /// `None` if it is too large to fetch at once, or is not to be read.
    pub(super) bytes: Option<Bytes>,
    /// `None` if it must be streamed.
    pub(super) whole: Option<Result<Whole>>,
}

/// An [`Ahead`] in the making.
pub(super) struct Fetch {
    /// What it counts for against [`BYTES_AHEAD`]: the file, and as much again for its rows.
    weight: u64,
    pub(super) task: Task<Ahead>,
}

impl Conversion<'_> {
    /// Starts on the next parts, as far as the limits allow.
    pub(super) fn fetch_ahead(&mut self) {
        while self.ahead.len() < FILES_AHEAD
            && self.ahead.iter().map(|fetch| fetch.weight).sum::<u64>() < BYTES_AHEAD
        {
            let index = self.progress.next + self.ahead.len();
            let Some(part) = self.progress.parts.get(index) else { break };
            let fetch = self.start_fetch(index, part);
            self.ahead.push_back(fetch);
        }
    }

    /// Adds to the `outgrown` of the current part what the small files after it need. The batch
    /// cannot go on afterwards.
    pub(super) async fn gather(&mut self, mut outgrown: Error) -> Error {
        // They may have been converted under an earlier schema.
        self.ahead.clear();
        while !self.batch.deadline.is_reached(&self.loader.runtime) {
            self.progress.advance();
            self.fetch_ahead();
            let Some(fetch) = self.ahead.pop_front() else { break };
            // Other faults come up again when the batch does.
            if let Ok(Ahead { whole: Some(Err(more)), .. }) = fetch.task.await {
                outgrown.gather(more);
            }
        }
        outgrown
    }

    /// How to read `part`, which for a file of an Iceberg table may take its delete files.
    fn source_file(&self, part: &Part) -> impl Future<Output = Result<Arc<SourceFile>>> + use<> {
        let mut file = self.loader.source_file(&part.location, part.supplied.clone());
        let of_table = self
            .progress
            .field_names
            .clone()
            .map(|names| (self.loader.io.clone(), names, part.deletes.clone()));
        async move {
            if let Some((io, names, deletes)) = of_table {
                Arc::make_mut(&mut file).overlay =
                    table::overlay(&io, Some(names), deletes.as_ref()).await?;
            }
            Ok(file)
        }
    }

    fn start_fetch(&self, index: usize, part: &Part) -> Fetch {
        let committer = self.batch.committer;
        let pinned = self.pinned(part);
        let is_wanted = pinned.is_small()
            && !part.is_marker
            && !self.progress.rejections.contains_key(&index)
            && !self.is_ignored(part);
        let file = self.source_file(part);
        if !is_wanted {
            let task =
                Task::spawn(async { Ok(Ahead { file: file.await?, bytes: None, whole: None }) });
            return Fetch { weight: 0, task };
        }

        let is_begun = index == self.progress.next && self.progress.file_progress.is_some();
        let limit = committer.io.tuning.small_file_bytes;

        let key = part.claim.key.clone();
        let schema = self.growth.base.clone();
        let shaper = self.shaper.clone();
        let compute = committer.io.compute.clone();
        // A query or a transform may take any time, and so may a file that unpacks.
        let has_own_code =
            shaper.query.is_some() || !committer.settings.shaping.transforms.is_empty();
        let task = Task::spawn(async move {
            let (bytes, file) = (pinned.whole().await?, file.await?);
            if is_begun || bytes.len() > limit {
                return Ok(Ahead { file, bytes: Some(bytes), whole: None });
            }
            let (copy, same) = (bytes.clone(), file.clone());
            let convert = move || Whole::convert(same, copy, schema, &shaper, &key, limit);
            let is_tiny =
                bytes.len() <= TINY_BYTES && !has_own_code && str::from_utf8(&bytes).is_ok();
            let whole =
                if is_tiny { compute.run_here(convert) } else { compute.run(convert).await };
            Ok(Ahead { file, bytes: Some(bytes), whole: whole.transpose() })
        });
        Fetch { weight: part.claim.size * 2, task }
    }
}
