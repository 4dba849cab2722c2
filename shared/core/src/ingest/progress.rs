//! A batch of files from claim to commit. Everything in it can be saved, for another worker to go
//! on from.

use std::{collections::BTreeMap, mem, sync::Arc};

use lakemark_formats::FieldNames;
use serde::{Deserialize, Serialize};

use super::{
    Failure, Load, Loader, Tally, apply_write_mode, content, convert::Conversion, dms::Reload,
    period::replace_periods, stream::FileProgress,
};
use crate::{
    Error, Result,
    commit::{Basis, Claim, Correction, OpenBatch, Prepared},
    config::WriteMode,
    ledger::{HeldFile, Hold, Manifest, Scope, SourceCheckpoint, is_default},
    model::{BatchId, Cause, Deletes, EventKind, HoldCode, Reached, Time, digest::digest},
    rewrite::{AtDeadline, Merge},
    shape::Erasures,
    table::View,
};

/// One file of a batch.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) claim: Claim,
    pub(super) location: String,
    /// The columns that its path supplies.
    pub(super) supplied: Vec<(String, Option<String>)>,
    pub(super) is_marker: bool,
    /// For a data file of an Iceberg table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) deletes: Option<Deletes>,
}

/// Why a file adds no rows.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Rejection {
    /// For as long as `hold` binds.
    Held {
        reason: String,
        hold: Hold,
        /// `None` in what the first release saved.
        #[serde(default)]
        cause: Option<Cause>,
    },
    /// It is not the version that was claimed, or another worker is loading its content.
    Changed,
    /// Its delivery cannot go ahead.
    Released,
}

impl Rejection {
    pub(super) fn held(cause: impl Into<Cause>, reason: String, hold: Hold) -> Self {
        Self::Held { reason, hold, cause: Some(cause.into()) }
    }
}

/// The state of a batch of files, as it is saved in `progress/`.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchProgress {
    /// `None` for files that have no bookmarks.
    pub(super) scope: Option<Scope>,
    pub(super) mode: WriteMode,
    /// The files appear in one commit, or not at all.
    #[serde(rename = "is_whole")]
    pub(super) is_atomic: bool,
    /// The batch whose source checkpoint the manifest's continues.
    pub(super) follows: Option<BatchId>,
    pub(super) parts: Vec<Part>,
    /// The index of the first part that is not done.
    pub(super) next: usize,
    /// How far that part has come.
    #[serde(rename = "partial")]
    pub(super) file_progress: Option<FileProgress>,
    /// By index.
    pub(super) rejections: BTreeMap<usize, Rejection>,
    pub(super) manifest: Manifest,
    pub(super) tally: Tally,
    /// What people are to hear of: the kind of event, the part and the words.
    pub(super) news: Vec<(EventKind, usize, String)>,
    /// The owners in a row that got no further.
    pub(super) stalls: u32,
    /// Some file was more than blank.
    #[serde(default)]
    pub(super) has_content: bool,
    /// The versions that its query joins, which are the same for all its rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) lookups: Vec<View>,
    /// Those of the Iceberg table that the parts belong to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) field_names: Option<Arc<FieldNames>>,
    /// When DMS began the new full load with which the batch replaces the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reload: Option<Time>,
    /// Its files are loaded already. Their rows are replaced, and one that fails stays as it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) rereads: bool,
    /// An upsert's, once every part is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    merge: Option<Merge>,
}

/// How a batch ended. If it was handed over, it has settled nothing.
#[derive(Default)]
pub(crate) struct Ending {
    pub(crate) tally: Tally,
    /// The locations of the files that need nothing more.
    pub(super) settled: Vec<String>,
    /// The locations of the files that must be looked at afresh.
    pub(super) changed: Vec<String>,
    /// The files that could not be read again, and so keep their rows.
    pub(crate) kept: Vec<Failure>,
    pub(crate) is_handed_over: bool,
    /// It was the last that this run needs, though the source has no cursor to say so.
    pub(super) ends_run: bool,
    /// It was for a new full load by DMS.
    pub(super) has_reloaded: bool,
    /// See [`BatchProgress::rereads`].
    pub(super) has_reread: bool,
}

impl Ending {
    pub(super) fn handed_over() -> Self {
        Self { is_handed_over: true, ..Self::default() }
    }
}

impl BatchProgress {
    /// A `fault` holds the first part. Markers come first in `parts`.
    pub(super) fn new(
        load: &Load,
        basis: &Basis,
        parts: Vec<Part>,
        is_atomic: bool,
        fault: Option<String>,
    ) -> Self {
        let held = fault
            .map(|reason| (0, Rejection::held(HoldCode::Delivery, reason, Hold::UntilNextRun)));
        Self {
            scope: Some(load.scope.clone()),
            mode: load.mode,
            is_atomic,
            follows: None,
            field_names: None,
            parts,
            next: 0,
            file_progress: None,
            rejections: held.into_iter().collect(),
            manifest: basis.new_manifest(),
            has_content: false,
            lookups: Vec::new(),
            reload: None,
            rereads: false,
            merge: None,
            tally: Tally::default(),
            news: Vec::new(),
            stalls: 0,
        }
    }

    /// Keeps erased values out of the messages that the ledger is to store.
    pub(super) fn redact(&mut self, erasures: &Erasures) -> Result<()> {
        let reasons = self.rejections.values_mut().filter_map(|rejection| match rejection {
            Rejection::Held { reason, .. } => Some(reason),
            _ => None,
        });
        let news = self.news.iter_mut().map(|(.., words)| words);
        reasons
            .chain(news)
            .chain(&mut self.tally.warnings)
            .try_for_each(|text| erasures.redact(text))
    }

    /// Moves on to the next part.
    pub(super) fn advance(&mut self) {
        self.next += 1;
        self.file_progress = None;
        self.stalls = 0;
    }

    /// Claims and converts the files.
    pub(super) async fn start(
        mut self,
        loader: &Loader,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Ending)> {
        self.lookups = loader.latest_lookups(&mut self.manifest).await?;
        self.claim(batch).await?;
        self.prepare(loader, batch, basis).await
    }

    /// Goes on from where an earlier owner of `batch` saved it.
    pub(super) async fn resume(
        loader: &Loader,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Ending)> {
        let mut progress: Self = batch.saved().await?;
        progress.manifest.check_epoch(basis.epoch)?;
        progress.claim_again(batch).await?;
        progress.prepare(loader, batch, basis).await
    }

    /// Markers go first, so that workers who race for a delivery do not each win some of its files.
    async fn claim(&mut self, batch: &OpenBatch<'_>) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let (markers, files): (Vec<_>, Vec<_>) =
            mem::take(&mut self.parts).into_iter().partition(|part| part.is_marker);
        for parts in [markers, files] {
            let won =
                batch.claim(scope, parts.iter().map(|part| part.claim.clone()).collect()).await?;
            if won.len() < parts.len() && (self.is_atomic || self.rereads) {
                return Err(Error::conflict("another worker claimed part of the delivery"));
            }

            let mut won = won.into_iter().peekable();
            self.parts.extend(parts.into_iter().filter_map(|part| {
                Some(Part { claim: won.next_if(|claim| claim.key == part.claim.key)?, ..part })
            }));
        }

        if self.parts.is_empty() {
            Err(Error::conflict("another worker claimed the files"))
        } else {
            Ok(())
        }
    }

    /// An earlier owner may have corrected a claim and died, or may yet. Writing each anew finds
    /// the one and stops the other.
    async fn claim_again(&mut self, batch: &OpenBatch<'_>) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let keys: Vec<_> = self.parts.iter().map(|part| part.claim.key.as_str()).collect();
        let bookmarks = batch.committer.ledger.bookmarks(scope, &keys).await?;
        let lost = || Error::conflict("a saved batch has lost a claim");
        for (part, bookmark) in self.parts.iter_mut().zip(bookmarks) {
            let ours = bookmark.filter(|bookmark| {
                let entry = bookmark.value.entry.as_ref();
                entry.is_some_and(|entry| entry.batch == batch.id && entry.held.is_none())
            });
            part.claim.revision = Some(ours.ok_or_else(lost)?.revision);
        }

        let count = self.parts.len();
        self.claim(batch).await?;
        if self.parts.len() == count { Ok(()) } else { Err(lost()) }
    }

    /// Does everything between the claims and the seal, or saves the batch at the deadline.
    async fn prepare(
        mut self,
        loader: &Loader,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Ending)> {
        let committer = batch.committer;
        if let Some(checkpointed_by) = &self.follows {
            batch.follow(checkpointed_by);
        }
        let mut at_deadline = AtDeadline::StopAfterProgress;
        if self.merge.is_none() {
            self.hold_poison_files(batch);
            if Conversion::run(loader, batch, basis, &mut self).await? == Reached::Deadline {
                return self.hand_over(batch).await;
            }
            at_deadline = AtDeadline::Stop;
        }

        if self.is_doomed() {
            self.release_the_rest();
        } else if self.is_blank_overwrite() {
            self.tally.warn(
                "every file to load is blank, or one line that names none of the table's columns, \
                 so nothing is replaced; under `write_mode = \"overwrite\"`, a file with only the \
                 table's header empties the table"
                    .to_owned(),
            );
        } else if let Some(column) = committer.settings.restated_period()
            && self.mode == WriteMode::OverwritePartitions
            && self.has_loaded()
        {
            replace_periods(batch, column, &self.parts, &mut self.manifest).await?;
        } else if self.scope.is_none() || self.has_loaded() {
            self.note_reload(batch)?;
            let key = &committer.settings.changes.primary_key;
            let Self { mode, manifest, merge, .. } = &mut self;
            let reached = apply_write_mode(batch, *mode, key, manifest, merge, at_deadline).await?;
            if reached == Reached::Deadline {
                return self.hand_over(batch).await;
            }
            if self.rereads
                && self.manifest.replaces_all
                && self.manifest.removed_rows.contains_key("")
            {
                return Err(Error::blocked(
                    "nothing was reloaded, since the table has rows that another engine wrote, \
                     and no file would bring them back. Deliver them as a file, or delete them \
                     first",
                ));
            }
        }
        self.tally.inputs.clone_from(&self.manifest.inputs);
        self.correct(batch).await?;
        self.announce(batch).await;
        Ok((mem::take(&mut self.manifest).into(), self.into_ending()))
    }

    fn note_reload(&mut self, batch: &OpenBatch<'_>) -> Result<()> {
        let Some(since) = self.reload.filter(|_| !self.manifest.replaces_all) else {
            return Ok(());
        };
        let cursor = serde_json::to_value(Reload { since, by: batch.id.clone(), sequence: 0 })
            .map_err(Error::bug)?;
        self.manifest.source_checkpoint = Some(SourceCheckpoint { cursor, ..Default::default() });
        self.manifest.replaces_all = true;
        self.tally.warn(format!(
            "DMS has loaded the table again at {since}, so its rows are replaced, and the files from \
             before then no longer count"
        ));
        Ok(())
    }

    async fn hand_over(&self, batch: &OpenBatch<'_>) -> Result<(Prepared, Ending)> {
        batch.save(self).await?;
        Ok((Prepared::HandOver, Ending::handed_over()))
    }

    fn has_loaded(&self) -> bool {
        self.manifest.files.values().any(content::is_loaded)
    }

    /// Whether it would replace the table with files such as a failed export leaves.
    fn is_blank_overwrite(&self) -> bool {
        let is_blank = self.has_loaded() && !self.has_content && self.manifest.adds.is_empty();
        self.mode.overwrites() && self.scope.is_some() && is_blank
    }

    /// Whether its files must appear together, and one cannot.
    pub(super) fn is_doomed(&self) -> bool {
        self.is_atomic && !self.rejections.is_empty()
    }

    /// Holds the files with which too many workers have died.
    fn hold_poison_files(&mut self, batch: &OpenBatch) {
        let is_poison = |part: &Part| {
            batch.deadline.is_set()
                && !part.is_marker
                && part.claim.deaths >= batch.committer.io.tuning.deaths_before_hold
        };
        for (index, part) in self.parts.iter().enumerate().filter(|(_, part)| is_poison(part)) {
            let reason = format!(
                "{} workers died while loading it, perhaps for want of memory. \
                 Load it with `lakemark run {}` on a larger machine",
                part.claim.deaths, batch.committer.settings.name
            );
            self.rejections
                .insert(index, Rejection::held(HoldCode::TooLarge, reason, Hold::NeedsCli));
        }
    }

    /// Forgets every row so far. The files that were written stay behind for clean-up: a worker
    /// that resumes may still be told of them.
    pub(super) fn start_again(&mut self) {
        self.next = 0;
        let Manifest { schema_epoch, inputs, .. } = mem::take(&mut self.manifest);
        self.manifest = Manifest { schema_epoch, inputs, ..Manifest::default() };
        self.has_content = false;
        self.tally = Tally::default();
        self.news.clear();
    }

    fn release_the_rest(&mut self) {
        for index in 0..self.parts.len() {
            self.rejections.entry(index).or_insert(Rejection::Released);
        }
        self.start_again();
    }

    /// The held parts, each with its index, the reason and its cause.
    fn holds(&self) -> impl Iterator<Item = (usize, &Part, &String, &Option<Cause>)> {
        self.rejections.iter().filter_map(|(&index, rejection)| match rejection {
            Rejection::Held { reason, cause, .. } => {
                Some((index, &self.parts[index], reason, cause))
            }
            _ => None,
        })
    }

    /// Makes the bookmarks of rejected files say so, and lists the held ones.
    async fn correct(&mut self, batch: &OpenBatch<'_>) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let mut corrections = Vec::new();
        for (&index, rejection) in &self.rejections {
            let hold = match rejection {
                Rejection::Held { hold, .. } if !self.rereads => Some(hold.clone()),
                _ => None,
            };
            corrections.push(Correction { claim: &self.parts[index].claim, hold });
        }
        batch.correct(scope, &corrections).await?;
        if self.rereads {
            return Ok(());
        }

        let mut news = Vec::new();
        for (index, part, reason, cause) in self.holds() {
            if *scope == Scope::Job {
                let held = HeldFile {
                    file: part.claim.key.clone(),
                    reason: reason.clone(),
                    cause: cause.clone(),
                    since: batch.committer.runtime.now(),
                    run_id: batch.status().run.to_string(),
                };
                batch.committer.ledger.list_as_held(&held).await?;
            }
            news.push((EventKind::Held, index, format!("{}: {reason}", part.claim.key)));
        }
        self.news.extend(news);
        Ok(())
    }

    /// Before the seal, so that no crash can lose the news of what was committed.
    async fn announce(&self, batch: &OpenBatch<'_>) {
        for event_kind in
            [EventKind::Held, EventKind::Overwritten, EventKind::Rescued, EventKind::Expectation]
        {
            let news: Vec<_> = self.news.iter().filter(|(of, ..)| *of == event_kind).collect();
            if news.is_empty() {
                continue;
            }

            // Named after the versions, so that a batch that is prepared again repeats the name.
            let versions: String = news
                .iter()
                .map(|(_, index, _)| &self.parts[*index].claim)
                .flat_map(|claim| [claim.key.as_str(), claim.fingerprint.as_str()])
                .collect();
            let id = digest(versions.as_bytes());
            let words = news.iter().map(|(.., words)| words.clone());
            batch.committer.outbox.notice(event_kind, &id, &batch.status().run, words).await;
        }
    }

    /// What the batch means for each of its files, once it is committed.
    fn into_ending(mut self) -> Ending {
        let mut ending = Ending {
            tally: mem::take(&mut self.tally),
            has_reloaded: self.reload.is_some() && !self.is_doomed(),
            has_reread: self.rereads,
            ..Ending::default()
        };
        let is_held = self.holds().next().is_some();
        for (index, part) in self.parts.into_iter().enumerate() {
            match self.rejections.get(&index) {
                Some(rejection) if self.rereads => {
                    let reason = match rejection {
                        Rejection::Held { reason, .. } => reason,
                        Rejection::Changed => "changed",
                        Rejection::Released => continue,
                    };
                    ending.kept.push(Failure { file: part.claim.key, reason: reason.to_owned() });
                }
                Some(Rejection::Held { reason, .. }) if self.is_atomic && !part.is_marker => {
                    ending.tally.fail(
                        &part.claim.key,
                        &format!("{reason}. The files that belong with it wait for it"),
                    )
                }
                Some(Rejection::Held { reason, .. }) => ending.tally.fail(&part.claim.key, reason),
                Some(_) if self.is_atomic && is_held => {
                    ending.tally.skip(usize::from(!part.is_marker))
                }
                Some(Rejection::Changed) => {
                    ending.changed.push(part.location);
                    continue;
                }
                Some(Rejection::Released) => continue,
                None => {}
            }
            ending.settled.push(part.location);
        }
        ending
    }
}
