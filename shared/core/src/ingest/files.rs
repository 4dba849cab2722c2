//! Bringing a set of files to rest: each loaded, skipped or held, whoever else is at work on them.

use std::{collections::BTreeSet, mem, time::Duration};

use futures::future::Either;
use serde::{Deserialize, Serialize};

use super::{
    Load, Loader, Tally,
    dms::Reload,
    progress::{BatchProgress, Ending, Part},
    tables,
};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, Begin, BookmarkState, Claim, FileStatus, OpenBatch},
    config::{FileSource, Source, WriteMode},
    ledger::{BatchKind, Hold, Scope},
    model::{BatchId, Reached, bins, deadline::Backoff},
    ports::Object,
    rewrite::TableRewrite,
};

/// Rounds in a row that may fail for a transient cause.
const ATTEMPTS: u32 = 8;
/// A batch reads this many times the size of a data file, which compression brings down to one or a
/// few.
const TARGETS_PER_BATCH: u64 = 8;
/// A tiny `target_file_size` is not to make tiny batches.
const MIN_TARGET_BYTES: u64 = 1 << 20;
/// The size of a batch of files that have each been with two workers that died.
const SUSPECTS_PER_BATCH: usize = 16;

/// Files to load.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileGroup {
    pub(crate) files: Vec<Object>,
    /// They announce the files, and are claimed first.
    pub(crate) markers: Vec<Object>,
    /// The files appear in one commit, or not at all.
    #[serde(rename = "is_whole")]
    pub(crate) is_atomic: bool,
    /// Why the marker cannot be honoured.
    pub(crate) fault: Option<String>,
}

impl FileGroup {
    pub(crate) fn of(files: Vec<Object>) -> Self {
        Self { files, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.markers.is_empty()
    }

    /// The markers, and then the files.
    fn objects(&self) -> Vec<Object> {
        self.markers.iter().chain(&self.files).cloned().collect()
    }

    fn len(&self) -> usize {
        self.files.len() + self.markers.len()
    }
}

impl Loader {
    /// An object that may not be read still shows in a listing. It is then held, and its neighbours
    /// load.
    pub(crate) async fn look_at(&self, location: &str) -> Result<Option<Object>> {
        match self.io.store.stat(location).await {
            Err(error) if error.is(ErrorKind::Blocked) => {
                let page = self.io.store.list(location, None, None).await?;
                Ok(page.objects.into_iter().find(|object| object.location == location))
            }
            other => other,
        }
    }

    /// `files` in order, cut into groups of at most `most` that suit one batch each.
    pub(crate) fn groups<T>(
        &self,
        files: Vec<T>,
        most: usize,
        size: impl Fn(&T) -> u64,
    ) -> Vec<Vec<T>> {
        let max_bytes = TARGETS_PER_BATCH * self.settings.target_file_size.max(MIN_TARGET_BYTES);
        bins(files, max_bytes, most, size)
    }
}

impl Load<'_> {
    /// What is to be done with each of `objects`.
    pub(crate) async fn file_statuses(
        &self,
        objects: &[Object],
        bookmark_states: &mut [BookmarkState],
    ) -> Result<Vec<FileStatus>> {
        self.statuses_after(self.last_reload().await?.as_ref(), objects, bookmark_states)
    }

    pub(super) fn statuses_after(
        &self,
        reload: Option<&Reload>,
        objects: &[Object],
        bookmark_states: &mut [BookmarkState],
    ) -> Result<Vec<FileStatus>> {
        let source = self.loader.settings.file_source()?;
        let settings = self.loader.settings.reading_digest();
        let still_held = |hold: &Hold| match hold {
            Hold::UnderOptions(digest) => *digest == settings,
            Hold::NeedsCli => self.deadline.is_set(),
            Hold::UntilNextRun => false,
        };
        let file_status = |(object, bookmark_state): (&Object, &mut BookmarkState)| {
            let counts_as_loaded = self.scope == Scope::Job
                && bookmark_state.counted.is_none()
                && source.predates(object);
            let mut status = match bookmark_state.file_status(
                self.loader.runtime.now(),
                &object.fingerprint,
                still_held,
            ) {
                FileStatus::Load { .. } if counts_as_loaded => FileStatus::Loaded,
                other => other,
            };
            if let Some(reload) = reload {
                reload.adjust(object, bookmark_state, &mut status);
            }
            status
        };
        Ok(objects.iter().zip(bookmark_states).map(file_status).collect())
    }

    /// Has all the files of a delivery read, if it replaces rows and anything in it is new.
    pub(crate) fn restate(&self, of_delivery: &mut [FileStatus]) {
        let is_new = of_delivery.iter().any(|status| matches!(status, FileStatus::Load { .. }));
        if is_new && self.loader.settings.restates(self.mode) {
            let loaded = of_delivery.iter_mut().filter(|status| **status == FileStatus::Loaded);
            loaded.for_each(|status| *status = FileStatus::Load { deaths: 0 });
        }
    }

    /// Leaves in `file_group` what others are still busy with after `patience`, or what the
    /// deadline cut short.
    pub(crate) async fn load_group(
        &self,
        file_group: &mut FileGroup,
        patience: Duration,
        tally: &mut Tally,
    ) -> Result<()> {
        let loader = self.loader;
        let mut backoff = Backoff::new();
        let mut faults = 0;
        let mut give_up = loader.runtime.now() + patience;
        while !file_group.is_empty() && !self.deadline.is_reached(&loader.runtime) {
            let before = file_group.len();
            match self.widening(tally, async |tally| self.round(file_group, tally).await).await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Transient)
                        && faults + 1 < ATTEMPTS =>
                {
                    tracing::debug!("starting again: {error}");
                    faults += 1;
                }
                Err(error) if error.is(ErrorKind::Stopped) => break,
                Err(error) => return Err(error),
                Ok(()) if file_group.len() < before => {
                    faults = 0;
                    give_up = loader.runtime.now() + patience;
                    continue;
                }
                Ok(()) if loader.runtime.now() >= give_up => break,
                Ok(()) => {}
            }
            backoff.wait(&loader.runtime).await;
        }
        Ok(())
    }

    /// Classifies the group once, and loads the files that nobody else is busy with.
    async fn round(&self, file_group: &mut FileGroup, tally: &mut Tally) -> Result<()> {
        let loader = self.loader;
        let source = self.loader.settings.file_source()?;
        loader.check_move().await?;
        let mut basis = loader.committer.basis().await?;
        let objects = file_group.objects();
        let mut bookmark_states = self.classify(&objects).await?;
        let mut file_statuses = self.file_statuses(&objects, &mut bookmark_states).await?;
        let reload = self.new_reload(&objects, &bookmark_states, &file_statuses).await?;
        if let Some(reload) = &reload {
            self.gather_after(reload, file_group).await?;
            let objects = file_group.objects();
            bookmark_states = self.classify(&objects).await?;
            file_statuses = self.statuses_after(Some(reload), &objects, &mut bookmark_states)?;
        }
        let is_atomic = file_group.is_atomic || reload.is_some();
        self.restate(&mut file_statuses);

        if let Some(FileStatus::Resume(id)) =
            file_statuses.iter().find(|file_status| matches!(file_status, FileStatus::Resume(_)))
        {
            let ending = self.resume(id, &basis).await?;
            return self.account(ending, file_group, tally).await;
        }
        if is_atomic && file_statuses.contains(&FileStatus::Busy) {
            return Ok(());
        }

        let parts = triage(source, file_group, bookmark_states, file_statuses, tally);
        let locations = parts.iter().map(|part| part.location.as_str());
        tables::check_folders(loader.io.store.as_ref(), source, locations).await?;
        for (index, group) in self.batches_of(parts, is_atomic).into_iter().enumerate() {
            self.deadline.check(&loader.runtime)?;
            if index > 0 {
                basis.schema = loader.ledger.stored_schema().await?.schema.into();
                basis.source = loader.committer.source_schema(&basis.schema).await?;
            }
            if self.mode == WriteMode::Upsert {
                // Its rows are to outrank all that are committed by now, as by the batch before it
                // or by one that was published while classifying. The generation stays the one that
                // was classified.
                basis.head.sequence = loader.ledger.head().await?.value.sequence;
            }
            let mut progress =
                BatchProgress::new(self, &basis, group, is_atomic, file_group.fault.clone());
            progress.reload = reload.as_ref().map(|reload| reload.since);
            let ending = self
                .transact(&basis.head, async |batch| progress.start(loader, batch, &basis).await)
                .await?;
            self.account(ending, file_group, tally).await?;
        }
        Ok(())
    }

    pub(super) async fn classify(&self, objects: &[Object]) -> Result<Vec<BookmarkState>> {
        let source = self.loader.settings.file_source()?;
        let keys: Vec<_> = objects.iter().map(|object| source.key(&object.location)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        self.loader.committer.classify(&self.scope, &keys, self.deadline).await
    }

    /// Files that were in batches whose workers died go into ever smaller ones, until the one to
    /// blame is alone.
    fn batches_of(&self, parts: Vec<Part>, is_atomic: bool) -> Vec<Vec<Part>> {
        if is_atomic {
            return if parts.is_empty() { Vec::new() } else { vec![parts] };
        }

        let mut by_suspicion: [Vec<Part>; 3] = Default::default();
        for part in parts {
            let suspicion = match part.claim.deaths {
                0 | 1 => 0,
                2 => 1,
                _ => 2,
            };
            by_suspicion[suspicion].push(part);
        }
        let limits = [self.loader.io.tuning.batch_files, SUSPECTS_PER_BATCH, 1];
        by_suspicion
            .into_iter()
            .zip(limits)
            .flat_map(|(parts, most)| self.loader.groups(parts, most, |part| part.claim.size))
            .collect()
    }

    /// Continues a batch that another worker saved part way.
    pub(crate) async fn resume(&self, id: &BatchId, basis: &Basis) -> Result<Ending> {
        let prepare = async |batch: &OpenBatch<'_>| {
            self.has_begun.set(true);
            if batch.status().kind == BatchKind::Rewrite {
                let (prepared, rewritten) = Box::pin(TableRewrite::resume(batch)).await?;
                return Ok((prepared, Either::Left(rewritten)));
            }
            let (prepared, ending) = match &self.loader.settings.source {
                Source::Database(source) => {
                    Box::pin(self.resume_database(source, batch, basis)).await?
                }
                _ => BatchProgress::resume(self.loader, batch, basis).await?,
            };
            Ok((prepared, Either::Right(ending)))
        };
        match self.loader.committer.transact(Begin::Resume(id), self.deadline, prepare).await {
            Ok(Either::Left(rewritten)) => {
                let mut ending = Ending::default();
                let reached = self.account_for_rewrite(rewritten, &mut ending.tally);
                Ok(Ending { is_handed_over: reached == Reached::Deadline, ..ending })
            }
            Ok(Either::Right(ending)) => Ok(ending),
            // Upstream may vacuum a file after the batch was saved. The failure has voided the
            // batch, and the next step finds out whether the table can still be followed.
            Err(error)
                if error.is(ErrorKind::Missing) && self.loader.settings.upstream().is_some() =>
            {
                Err(Error::conflict(format!("the upstream table has moved on: {error}")))
            }
            Err(error) => Err(error),
        }
    }

    /// Takes what a batch settled out of `file_group`, and looks again at the files that changed
    /// under it.
    async fn account(
        &self,
        ending: Ending,
        file_group: &mut FileGroup,
        tally: &mut Tally,
    ) -> Result<()> {
        // A reload that this worker has finished says nothing of the versions that it was asked for.
        if ending.has_reread {
            return Ok(());
        }
        tally.add(ending.tally);
        if ending.has_reloaded
            && let Some(reload) = self.last_reload().await?
        {
            // It has also replaced the rows of the files that others loaded while it was at work.
            self.gather_after(&reload, file_group).await?;
        }
        let [settled, changed] = [ending.settled, ending.changed].map(BTreeSet::from_iter);
        for (objects, are_data) in [(&mut file_group.files, true), (&mut file_group.markers, false)]
        {
            for object in mem::take(objects) {
                if settled.contains(&object.location) {
                    continue;
                }
                if !changed.contains(&object.location) {
                    objects.push(object);
                    continue;
                }
                match self.loader.io.store.stat(&object.location).await {
                    Ok(Some(current)) => objects.push(current),
                    Ok(None) => tally.skip(usize::from(are_data)),
                    // Without a fresh look, the next pinned read finds the change again.
                    Err(_) => objects.push(object),
                }
            }
        }
        Ok(())
    }
}

/// Takes what is loaded or held out of `file_group`, and returns those of the rest that can be
/// claimed.
///
/// `bookmark_states` and `file_statuses` are those of its markers, and then of its files.
fn triage(
    source: &FileSource,
    file_group: &mut FileGroup,
    bookmark_states: Vec<BookmarkState>,
    file_statuses: Vec<FileStatus>,
    tally: &mut Tally,
) -> Vec<Part> {
    let is_held_whole = file_group.is_atomic && file_statuses.contains(&FileStatus::Held);
    let markers = mem::take(&mut file_group.markers).into_iter().map(|object| (object, true));
    let files = mem::take(&mut file_group.files).into_iter().map(|object| (object, false));
    let classified = bookmark_states.into_iter().zip(file_statuses);

    let mut parts = Vec::new();
    for ((object, is_marker), (bookmark_state, file_status)) in markers.chain(files).zip(classified)
    {
        if file_status == FileStatus::Loaded {
            tally.skip(usize::from(!is_marker));
            continue;
        }
        if is_held_whole || file_status == FileStatus::Held {
            tally.skip_held(usize::from(!is_marker));
            continue;
        }

        if let FileStatus::Load { deaths } = file_status {
            let claim = Claim {
                key: source.key(&object.location),
                fingerprint: object.fingerprint.clone(),
                size: object.size,
                deaths,
                counted: bookmark_state.counted,
                revision: bookmark_state.revision,
            };
            let supplied = source.columns(&object.location);
            parts.push(Part {
                claim,
                location: object.location.clone(),
                supplied,
                is_marker,
                deletes: None,
            });
        }
        if is_marker {
            file_group.markers.push(object);
        } else {
            file_group.files.push(object);
        }
    }
    parts
}
