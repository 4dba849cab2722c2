//! The files of a batch, one after another, into rows of shared data files.

mod ahead;
mod alias;
mod growth;
mod known;
mod report;
mod rows;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use ahead::{Ahead, Fetch};
use alias::Alias;
use growth::Growth;
use lakemark_formats::Schema;

use super::{
    Loader,
    content::{self, Twin},
    output_root,
    progress::{BatchProgress, Part, Rejection},
    stream::FileProgress,
};

use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, Counted, OpenBatch},
    config::OnDuplicate,
    ledger::{FileOutcome, FileRecord, Hold, Scope},
    model::{HoldCode, Reached},
    ports::{Task, fetch::Pinned},
    shape::Shaper,
    write::Writer,
};

/// Owners in a row that may get no further with a file.
const STALLS_BEFORE_HOLD: u32 = 2;

/// What became of one file.
enum Fate {
    Done(FileRecord),
    Rejected(Rejection),
    OutOfTime,
}

/// A file whose rows are all with the batch's writer.
struct Converted {
    file_progress: FileProgress,
    hash: String,
}

/// One owner's work on a batch. What a successor needs is in its `BatchProgress`, not here.
pub(super) struct Conversion<'a> {
    loader: &'a Loader,
    batch: &'a OpenBatch<'a>,
    progress: &'a mut BatchProgress,
    /// The source's schema and the table's, as last read or grown. Without a query they are one.
    schema: Arc<Schema>,
    table_schema: Arc<Schema>,
    growth: Growth,
    /// The last schema of the query's result that the table's was found to cover.
    agreed_result: Option<Arc<Schema>>,
    /// The head's sequence, which orders an upsert's rows after those of earlier commits.
    sequence: u64,
    shaper: Arc<Shaper>,
    writer: Writer<'a>,
    /// The versions that counted before these, by key.
    earlier: BTreeMap<String, Counted>,
    /// One for each part from `progress.next` on, as far as they have been started.
    ahead: VecDeque<Fetch>,
    /// By key.
    aliases: BTreeMap<String, Alias>,
    /// Those of the batch's files.
    keys: OnceCell<BTreeSet<String>>,
}

impl<'a> Conversion<'a> {
    /// Converts the parts of `progress` that are not done yet.
    pub(super) async fn run(
        loader: &'a Loader,
        batch: &'a OpenBatch<'a>,
        basis: &Basis,
        progress: &'a mut BatchProgress,
    ) -> Result<Reached> {
        let committer = batch.committer;
        let counted: Vec<_> = progress
            .parts
            .iter()
            .filter_map(|part| Some((part.claim.key.as_str(), part.claim.counted.as_ref()?)))
            .collect();
        let earlier = committer.records(&counted).await?;
        let mut shaper =
            loader.shaper(&batch.id, Some(&basis.head), &basis.schema, &progress.lookups).await?;
        let groups = progress.manifest.replaced_keys();
        if loader.settings.follows() && !groups.is_empty() {
            let checkpoint = progress.manifest.source_checkpoint.clone().unwrap_or_default();
            shaper.selection = Some(loader.selection(groups, &checkpoint).await?);
        }
        let shaper = Arc::new(shaper.under(progress.mode));
        let writer = Writer::for_load(batch, output_root(&committer.settings, progress.mode));
        let mut conversion = Self {
            loader,
            batch,
            progress,
            schema: basis.source.clone(),
            table_schema: basis.schema.clone(),
            growth: Growth::from(basis.source.clone()),
            agreed_result: None,
            sequence: basis.head.sequence,
            shaper,
            writer,
            earlier,
            ahead: VecDeque::new(),
            aliases: BTreeMap::new(),
            keys: OnceCell::new(),
        };

        let mut outcome = conversion.convert_all().await;
        // A column that is to be widened must be in the ledger too.
        if outcome.as_ref().err().is_none_or(|error| error.outgrown().is_some()) {
            outcome = conversion.settle_growth().await.and(outcome);
        }
        if outcome.is_err() {
            conversion.writer.abort().await;
        }
        conversion.progress.redact(&conversion.shaper.erasures).and(outcome)
    }

    async fn convert_all(&mut self) -> Result<Reached> {
        loop {
            if self.convert_parts().await? == Reached::Deadline {
                return Ok(Reached::Deadline);
            }
            if self.progress.is_doomed() {
                self.writer.abort().await;
                return Ok(Reached::End);
            }
            let twins = self.finish().await?;
            if self.find_aliases(&twins).await? == 0 {
                self.warn_of(twins);
                return Ok(Reached::End);
            }
            // The rows of the aliases share data files with the others'.
            self.progress.start_again();
        }
    }

    async fn convert_parts(&mut self) -> Result<Reached> {
        let committer = self.batch.committer;
        let first = self.progress.next;
        while self.progress.next < self.progress.parts.len() && !self.progress.is_doomed() {
            self.batch.check()?;
            let index = self.progress.next;
            if index > first && self.batch.deadline.is_reached(&committer.runtime) {
                return self.stop_for_deadline().await;
            }

            self.fetch_ahead();
            let Some(fetch) = self.ahead.pop_front() else { break };
            if !self.progress.rejections.contains_key(&index) {
                let part = self.progress.parts[index].clone();
                let fate = match self.convert(&part, fetch.task).await {
                    Err(error) if error.outgrown().is_some() => {
                        return Err(self.gather(error).await);
                    }
                    fate => fate.or_else(|error| self.blame(error))?,
                };
                match fate {
                    Fate::Done(record) => self.record(&part, record),
                    Fate::Rejected(rejection) => {
                        self.progress.rejections.insert(index, rejection);
                    }
                    Fate::OutOfTime => return self.stop_for_deadline().await,
                }
            }
            self.progress.advance();
        }
        Ok(Reached::End)
    }

    async fn convert(&mut self, part: &Part, ahead: Task<Ahead>) -> Result<Fate> {
        if part.is_marker {
            return Ok(Fate::Done(part.claim.record(FileOutcome::Marker)));
        }
        if self.is_ignored(part) {
            return Ok(Fate::Done(self.ignore(part)));
        }
        if let Some(record) = self.skip_alias(part) {
            return Ok(Fate::Done(record));
        }

        let Ahead { file, bytes, whole } = ahead.await?;
        if let Some(fate) = self.recognise(part, bytes.as_ref()).await? {
            return Ok(fate);
        }

        let mut pipeline = self.pipeline(part, file);
        let mut converted = match self.small(&mut pipeline, whole, bytes.as_ref()).await? {
            Some(converted) => converted,
            None => match self.large(&mut pipeline, part, bytes).await? {
                Some(converted) => converted,
                None => return Ok(self.out_of_time()),
            },
        };
        pipeline.sink.flush(&mut converted.file_progress.output).await?;
        self.report(part, converted).map(Fate::Done)
    }

    /// Closes the data files, and meanwhile enters the loaded files in the content index. Returns
    /// their twins.
    async fn finish(&mut self) -> Result<BTreeMap<String, Twin>> {
        let with_rows = self.progress.manifest.files.iter().filter(|(_, record)| record.rows > 0);
        let loaded: Vec<_> = with_rows
            .filter_map(|(key, record)| Some((key.as_str(), record.hash.as_deref()?)))
            .collect();
        let is_entered = self.skips_twins_unread();
        let find_twins = async {
            match &self.progress.scope {
                Some(Scope::Job) if is_entered || self.progress.rereads => Ok(BTreeMap::new()),
                Some(Scope::Job) => content::enter(self.batch, &loaded).await,
                Some(Scope::Run(_)) => Ok(content::twins_among(&loaded)),
                None => Ok(BTreeMap::new()),
            }
        };

        let (files, twins) = futures::join!(self.writer.finish(), find_twins);
        self.progress.manifest.adds.extend(files?);
        twins
    }

    fn warn_of(&mut self, twins: BTreeMap<String, Twin>) {
        let skips_copies = self.batch.committer.settings.on_duplicate == OnDuplicate::Skip;
        let replaces_copies = self.loader.settings.restates(self.progress.mode);
        if self.progress.scope != Some(Scope::Job) || skips_copies || replaces_copies {
            return;
        }
        for (key, Twin::Loaded(twin) | Twin::Loading(twin)) in twins {
            self.progress.tally.warn(format!(
                "{key} has the same content as {twin}, and was loaded too; \
                 `on_duplicate = \"skip\"` leaves such files out"
            ));
        }
    }

    /// Closes the data files, so that the batch can be saved with every row so far.
    async fn stop_for_deadline(&mut self) -> Result<Reached> {
        self.progress.manifest.adds.extend(self.writer.finish().await?);
        Ok(Reached::Deadline)
    }

    /// A file that the deadline keeps cutting short at one place would be handed on for ever.
    fn out_of_time(&self) -> Fate {
        if self.progress.stalls <= STALLS_BEFORE_HOLD || self.progress.scope.is_none() {
            return Fate::OutOfTime;
        }
        let reason = format!(
            "finding the place to go on from takes a whole invocation. \
             Load it with `lakemark run {}`, which has no deadline",
            self.batch.committer.settings.name
        );
        Fate::Rejected(Rejection::held(HoldCode::TooLarge, reason, Hold::NeedsCli))
    }

    /// Faults of one file reject it. Any other ends the batch, as does every fault of a file
    /// without a bookmark.
    fn blame(&self, error: Error) -> Result<Fate> {
        let error = error.of_job(&self.loader.settings.name);
        if self.progress.scope.is_none() {
            return Err(error.about(&self.progress.parts[self.progress.next].location));
        }
        let (code, hold) = match error.kind() {
            ErrorKind::Content => {
                (HoldCode::Content, Hold::UnderOptions(self.loader.settings.reading_digest()))
            }
            ErrorKind::Unreadable => (HoldCode::Unreadable, Hold::UntilNextRun),
            ErrorKind::Changed | ErrorKind::Missing => {
                return Ok(Fate::Rejected(Rejection::Changed));
            }
            _ => return Err(error),
        };
        Ok(Fate::Rejected(Rejection::held(error.cause(code), error.to_string(), hold)))
    }

    fn pinned(&self, part: &Part) -> Pinned {
        let io = &self.batch.committer.io;
        let has_bookmark = self.progress.scope.is_some();
        Pinned {
            store: io.store.clone(),
            location: part.location.clone(),
            fingerprint: has_bookmark.then(|| part.claim.fingerprint.clone()),
            size: part.claim.size,
            progress: Some(io.progress.clone()),
        }
    }
}
