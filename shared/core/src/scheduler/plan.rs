//! Deciding which of the files in a listing a run loads.

use std::{fmt, mem, ops::RangeInclusive, pin::pin};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Request, Scheduler};
use crate::{
    Deadline, Result, RewindTo, Tally,
    commit::{BookmarkState, Committer, FileStatus},
    config::{BookmarkMode, WriteMode},
    ingest::{FileGroup, Load, check_listing},
    ledger::{FileOutcome, Scope, is_default},
    model::RunId,
    ports::{Object, list_pages},
};

const NEW: FileStatus = FileStatus::Load { deaths: 0 };

/// How far a scan has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Position {
    /// The last location that is dealt with.
    pub(super) after: Option<String>,
    /// What the run has taken on, against its bounds.
    pub(super) files: u64,
    pub(super) bytes: u64,
    /// The files after `after` that an earlier step has counted already.
    pub(super) counted: u64,
    /// The bounds have left files for a later run.
    pub(super) is_cut_short: bool,
    /// For a database: the steps in a row that committed nothing.
    pub(super) stalls: u32,
    /// The held files that it has met.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) held: u64,
    /// Work files with the listing up to `after`, where files must be seen together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) listings: Vec<String>,
}

/// The numbers of files, by what is to become of them.
#[derive(Default)]
pub(super) struct Decision {
    taken: usize,
    loaded: usize,
    held: usize,
    put_off: usize,
    unannounced: usize,
}

impl Decision {
    /// Whether a run does nothing about these files, and leaves none waiting.
    pub(super) fn is_idle(&self) -> bool {
        self.taken + self.put_off + self.unannounced == 0
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { taken, loaded, held, put_off, unannounced } = *self;
        let total = taken + loaded + held + put_off + unannounced;
        let percent = taken * 100 / total.max(1);
        write!(f, "processing {taken} of {total} files ({percent}%), {loaded} already loaded")?;
        for (count, what) in [
            (held, "held"),
            (put_off, "left for a later run"),
            (unannounced, "waiting for a marker or manifest"),
        ] {
            if count > 0 {
                write!(f, ", {count} {what}")?;
            }
        }
        Ok(())
    }
}

/// One run's view of its source.
pub(super) struct ScanPlanner<'a> {
    /// The job whose bookmarks say what is new. It loads into another only for one run's other
    /// target.
    scheduler: &'a Scheduler,
    request: &'a Request,
    /// For a replay: the commits whose files are meant.
    replayed: Option<RangeInclusive<u64>>,
}

impl<'a> ScanPlanner<'a> {
    pub(super) async fn new(scheduler: &'a Scheduler, request: &'a Request) -> Result<Self> {
        let mut replayed = None;
        if let Some(to) = &request.to {
            let batches = scheduler.ledger.all_batches().await?;
            let from = request.from.clone().map_or(RewindTo::Start, RewindTo::Run);
            let after = scheduler.maintenance.rewind_point(&from, &batches).await?;
            let last =
                scheduler.maintenance.rewind_point(&RewindTo::Run(to.clone()), &batches).await?;
            replayed = Some(after + 1..=last);
        }
        Ok(Self { scheduler, request, replayed })
    }

    /// Whether its [`prefixes`](Self::prefixes) cover the source.
    pub(super) fn lists_everything(&self) -> Result<bool> {
        let source = self.scheduler.settings.file_source()?;
        Ok(self.prefixes()? == [format!("{}{}", source.root, source.prefix(""))])
    }

    /// Whether the listing may be classified a window at a time. Files that belong together must be
    /// seen together.
    pub(super) fn is_divisible(&self, load: &Load<'_>) -> Result<bool> {
        Ok(self.scheduler.settings.file_source()?.delivery.is_none() && !load.mode.overwrites())
    }

    /// The listing of `prefixes` that comes `after` a location.
    pub(super) fn pages<'b>(
        &'b self,
        prefixes: &'b [String],
        after: Option<&'b str>,
    ) -> impl Stream<Item = Result<Vec<Object>>> + 'b {
        let store = self.scheduler.io.store.as_ref();
        stream::iter(prefixes).flat_map(move |prefix| list_pages(store, prefix, after))
    }

    /// The locations to list, in order.
    pub(super) fn prefixes(&self) -> Result<Vec<String>> {
        let Self { scheduler, request, .. } = self;
        let source = scheduler.settings.file_source()?;
        let is_routine = !request.everything && request.prefix.is_empty() && request.to.is_none();
        let recent =
            source.recent_prefixes(scheduler.runtime.now(), scheduler.settings.read.time_zone);
        let below = recent
            .filter(|_| is_routine)
            .unwrap_or_else(|| vec![source.prefix(&request.prefix).to_owned()]);
        Ok(below.into_iter().map(|prefix| format!("{}{prefix}", source.root)).collect())
    }

    /// Sorts one window of the listing into what is to be loaded, and counts the rest.
    pub(super) async fn sort_window(
        &self,
        listed: Vec<Object>,
        load: &Load<'_>,
        position: &mut Position,
        tally: &mut Tally,
    ) -> Result<(Vec<FileGroup>, Decision)> {
        let mut decision = Decision::default();
        let mut file_groups = self.file_groups(listed, &mut decision, tally).await?;

        let objects = file_groups
            .iter()
            .flat_map(|file_group| file_group.markers.iter().chain(&file_group.files));
        let mut file_statuses =
            self.file_statuses(&objects.cloned().collect::<Vec<_>>(), load).await?;
        let mut file_statuses = file_statuses.as_mut_slice();
        for file_group in &mut file_groups {
            let (own, rest) =
                file_statuses.split_at_mut(file_group.markers.len() + file_group.files.len());
            load.restate(own);
            self.keep_new(file_group, own, position, &mut decision);
            file_statuses = rest;
        }
        file_groups.retain(|file_group| !file_group.is_empty());
        tally.skip(decision.loaded + decision.put_off + decision.unannounced);
        tally.skip_held(decision.held);
        position.is_cut_short |= decision.put_off > 0;

        if load.mode.overwrites() && !file_groups.is_empty() {
            // Other deliveries are expected to keep their own partitions.
            let is_by_delivery = load.mode == WriteMode::OverwritePartitions
                && load.loader.settings.restates(load.mode);
            let unread = if is_by_delivery { 0 } else { decision.loaded };
            file_groups = replacement(file_groups, unread, tally).into_iter().collect();
        }
        Ok((file_groups, decision))
    }

    /// The job's files among `listed`, grouped by what must be committed together.
    async fn file_groups(
        &self,
        listed: Vec<Object>,
        decision: &mut Decision,
        tally: &mut Tally,
    ) -> Result<Vec<FileGroup>> {
        let scheduler = self.scheduler;
        let source = scheduler.settings.file_source()?;
        let now = scheduler.runtime.now();
        let is_changing = |file: &Object| {
            now - scheduler.io.tuning.settle < file.modified && file.modified <= now
        };

        check_listing(source, &listed)?;
        let count = listed.len();
        let (markers, mut files): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|object| source.is_marker(&object.location));
        files.retain(|file| source.admits_file(file) && !is_changing(file));
        tally.files.ignored += (count - files.len()) as u64;
        if source.delivery.is_none() {
            return Ok(vec![FileGroup::of(files)]);
        }
        let (file_groups, unannounced) = scheduler.loader.deliveries(markers, files).await?;
        decision.unannounced = unannounced.len();
        Ok(file_groups)
    }

    /// Leaves in `file_group` what is new and within the run's bounds. Its markers' `file_statuses`
    /// come before its files'.
    fn keep_new(
        &self,
        file_group: &mut FileGroup,
        file_statuses: &[FileStatus],
        position: &mut Position,
        decision: &mut Decision,
    ) {
        let is_held_whole = file_group.is_atomic && file_statuses.contains(&FileStatus::Held);
        let has_room_for_whole = self.has_room(position, 0);
        let mut file_statuses = file_statuses.iter();
        file_group.markers.retain(|_| {
            file_statuses.next() != Some(&FileStatus::Loaded)
                && !is_held_whole
                && has_room_for_whole
        });

        for (file, file_status) in mem::take(&mut file_group.files).into_iter().zip(file_statuses) {
            let has_room = if file_group.is_atomic {
                has_room_for_whole
            } else {
                self.has_room(position, file.size)
            };
            if *file_status == FileStatus::Loaded {
                decision.loaded += 1;
            } else if *file_status == FileStatus::Held || is_held_whole {
                decision.held += 1;
            } else if !has_room {
                decision.put_off += 1;
            } else {
                decision.taken += 1;
                position.files += 1;
                position.bytes += file.size;
                file_group.files.push(file);
            }
        }
    }

    /// A run always has room for its first file.
    fn has_room(&self, position: &Position, size: u64) -> bool {
        let (max_files, max_bytes) = self.request.bounds(self.scheduler);
        position.files == 0
            || (position.files < max_files && position.bytes + size.max(1) <= max_bytes)
    }

    /// One for each of `objects`.
    async fn file_statuses(&self, objects: &[Object], load: &Load<'_>) -> Result<Vec<FileStatus>> {
        let loader = match self.request.bookmark(self.scheduler) {
            BookmarkMode::Disable => return Ok(vec![NEW; objects.len()]),
            BookmarkMode::Enable => load.loader,
            BookmarkMode::Pause => &self.scheduler.loader,
        };
        let source = self.scheduler.settings.file_source()?;
        let keys: Vec<_> = objects.iter().map(|object| source.key(&object.location)).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        let mut bookmark_states = loader.committer.look_up(&Scope::Job, &keys).await?;
        match &self.replayed {
            Some(commits) => {
                replay_file_statuses(&loader.committer, &keys, &bookmark_states, commits).await
            }
            None => {
                Load::new(loader, load.run, load.deadline)
                    .file_statuses(objects, &mut bookmark_states)
                    .await
            }
        }
    }
}

/// What an overwrite loads: one group, so that one commit has it all, and a fault in any holds it.
/// `unread` files have been loaded before.
fn replacement(file_groups: Vec<FileGroup>, unread: usize, tally: &mut Tally) -> Option<FileGroup> {
    let mut whole = FileGroup { is_atomic: true, ..FileGroup::default() };
    for file_group in file_groups {
        whole.files.extend(file_group.files);
        whole.markers.extend(file_group.markers);
        whole.fault = whole.fault.or(file_group.fault);
    }

    // That is what a failed upload leaves.
    let has_no_bytes = !whole.files.is_empty() && whole.files.iter().all(|file| file.size == 0);
    if has_no_bytes && whole.fault.is_none() {
        tally.skip(whole.files.len());
        tally.warn(
            "every file to load has 0 bytes, so nothing is replaced; under `write_mode = \
             \"overwrite\"`, a file with only a header empties the table"
                .to_owned(),
        );
        return None;
    }
    if unread > 0 {
        tally.warn(format!(
            "{unread} file(s) that were loaded before are not read again, so their rows leave \
             whatever this run replaces; `bookmark = \"disable\"` reads everything"
        ));
    }
    Some(whole)
}

impl Scheduler {
    /// The files that a run would load, by key and with their sizes. Nothing is written.
    pub(crate) async fn plan(
        &self,
        request: &Request,
        deadline: &Deadline,
    ) -> Result<Vec<(String, u64)>> {
        if request.target.is_none()
            && self.settings.has_table()
            && self.ledger.find_head().await?.is_none()
            && let Some(refusal) = self.loader.committer.occupied_target(false).await?
        {
            return Err(refusal);
        }
        let file_groups = self.file_groups_to_load(request, deadline).await?;
        let source = self.settings.file_source()?;
        let files = file_groups.into_iter().flat_map(|file_group| file_group.files);
        Ok(files.map(|file| (source.key(&file.location), file.size)).collect())
    }

    /// The location and fingerprint of each file or marker whose event is still to come, or was
    /// lost.
    pub(crate) async fn awaited(&self, deadline: &Deadline) -> Result<Vec<(String, String)>> {
        if !self.settings.loads_on_arrival() {
            return Ok(Vec::new());
        }
        if let Some(members) = &self.members {
            let mut awaited = Vec::new();
            for member in members.surveyed(&members.survey().await?)? {
                match Box::pin(member.awaited(deadline)).await {
                    Ok(more) => awaited.extend(more),
                    Err(error) => tracing::warn!("job {}: {error}", member.settings.name),
                }
            }
            return Ok(awaited);
        }
        let file_groups = self.file_groups_to_load(&Request::unbounded(), deadline).await?;
        let objects = file_groups
            .into_iter()
            .flat_map(|file_group| [file_group.markers, file_group.files])
            .flatten();
        Ok(objects.map(|object| (object.location, object.fingerprint)).collect())
    }

    async fn file_groups_to_load(
        &self,
        request: &Request,
        deadline: &Deadline,
    ) -> Result<Vec<FileGroup>> {
        request.check(self)?;
        self.loader.check_source().await?;
        let planner = ScanPlanner::new(self, request).await?;
        let redirected = request.redirected(self)?;

        let no_run = RunId::default();
        let load = Load::new(redirected.as_ref().unwrap_or(&self.loader), &no_run, deadline);
        let (prefixes, is_divisible) = (planner.prefixes()?, planner.is_divisible(&load)?);
        let mut pages = pin!(planner.pages(&prefixes, None));
        let (mut window, mut position, mut tally): (Vec<_>, _, _) = Default::default();
        let mut file_groups = Vec::new();
        loop {
            let page = pages.try_next().await?;
            let is_last = page.is_none();
            window.extend(page.into_iter().flatten());
            if is_last || (is_divisible && window.len() >= self.io.tuning.window_files) {
                let window = mem::take(&mut window);
                file_groups
                    .extend(planner.sort_window(window, &load, &mut position, &mut tally).await?.0);
            }
            if is_last {
                return Ok(file_groups);
            }
        }
    }
}

/// For a replay, the files that `commits` loaded are new, and no others.
async fn replay_file_statuses(
    committer: &Committer,
    keys: &[&str],
    bookmark_states: &[BookmarkState],
    commits: &RangeInclusive<u64>,
) -> Result<Vec<FileStatus>> {
    let entries = keys.iter().zip(bookmark_states);
    let entries =
        entries.filter_map(|(key, bookmark_state)| Some((*key, bookmark_state.counted.as_ref()?)));
    let mut records = committer.records(&entries.collect::<Vec<_>>()).await?;
    // A file that was only touched since belongs to the run that loaded its rows.
    loop {
        let earlier: Vec<_> = records
            .iter()
            .filter(|(_, counted)| counted.record.outcome == FileOutcome::Unchanged)
            .filter_map(|(key, counted)| Some((key.as_str(), counted.record.superseded.as_ref()?)))
            .collect();
        let earlier = committer.records(&earlier).await?;
        if earlier.is_empty() {
            break;
        }
        records.extend(earlier);
    }
    let is_meant = |key: &str| {
        records.get(key).is_some_and(|counted| {
            commits.contains(&counted.batch.sequence)
                && matches!(counted.record.outcome, FileOutcome::Loaded | FileOutcome::Marker)
        })
    };
    Ok(keys.iter().map(|key| if is_meant(key) { NEW } else { FileStatus::Loaded }).collect())
}
