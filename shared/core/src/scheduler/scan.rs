//! What a step does: going through the source, and loading what is new or handing it on.

use std::{mem, pin::pin, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::{
    Trigger,
    plan::{Position, ScanPlanner},
    step::{Action, Stepper},
    work::{FILES_PER_MESSAGE, PATIENCE_WITH_QUEUE},
};
use crate::{
    Error, Result, Tally,
    config::{BookmarkMode, Source, WriteMode},
    ingest::{FileGroup, Load},
    ledger::Scope,
    model::{Reached, error::warn_on_error},
    ports::Object,
};

/// Part of a listing, as it is saved in `listings/`.
#[derive(Serialize, Deserialize)]
struct Listing {
    objects: Vec<Object>,
}

impl Stepper<'_> {
    pub(super) async fn act(&self, tally: &mut Tally) -> Result<()> {
        let scheduler = self.scheduler;
        let request = &self.step.request;
        let run = &self.step.run;
        let bookmark = request.bookmark(scheduler);
        let redirected = request.redirected(scheduler)?;
        let load = Load {
            scope: if bookmark == BookmarkMode::Enable {
                Scope::Job
            } else {
                Scope::Run(run.clone())
            },
            mode: request.write_mode(scheduler),
            ..Load::new(redirected.as_ref().unwrap_or(&scheduler.loader), run, self.deadline)
        };
        let mut position = match &self.step.action {
            Action::Load(files) => return self.load_part(&load, files.clone(), tally).await,
            Action::Scan(position) => position.clone(),
        };

        if request.replays_quarantine {
            return load.replay(tally).await;
        }
        let may_repeat = load.scope != Scope::Job && !scheduler.settings.can_recompute();
        if may_repeat && redirected.is_none() && position == Position::default() {
            self.warn_of_repeats(load.mode, tally);
        }
        let mut fault = None;
        let reached = match &scheduler.settings.source {
            Source::Nothing => Reached::End,
            Source::Family(_) => {
                let members = scheduler.members.as_ref().ok_or_else(|| Error::bug("no members"))?;
                let family = self.run_family(members, &mut position.stalls, tally);
                let (reached, failures) = Box::pin(family).await?;
                fault = failures;
                reached
            }
            Source::Database(source) if source.log.is_some() => {
                Box::pin(load.log(request.copies_again, &mut position.stalls, tally)).await?
            }
            Source::Query => load.derive(bookmark, tally).await?,
            Source::Files(_) => self.scan(&load, &mut position, tally).await?,
            Source::Database(source) => {
                load.database(source, bookmark, &mut position.stalls, tally).await?
            }
            Source::Table(upstream, on_removal) => {
                load.upstream(upstream, *on_removal, bookmark, tally).await?
            }
        };
        if reached == Reached::Deadline && !self.deadline.is_cancelled() {
            self.continue_with(Action::Scan(position), Duration::ZERO).await?;
        }
        fault.map_or(Ok(()), Err)
    }

    /// For a run that leaves the bookmark alone.
    fn warn_of_repeats(&self, mode: WriteMode, tally: &mut Tally) {
        let consequence = if !mode.overwrites() {
            "rows will repeat in the table"
        } else if self.scheduler.settings.write_mode == WriteMode::Append {
            "the rows of files that it lacks will repeat after the job's next run"
        } else {
            return;
        };
        tally.warn(format!("the bookmark is left as it is, so {consequence}"));
    }

    async fn load_part(
        &self,
        load: &Load<'_>,
        files: Vec<Object>,
        tally: &mut Tally,
    ) -> Result<()> {
        let mut file_group = FileGroup::of(files);
        load.load_group(&mut file_group, PATIENCE_WITH_QUEUE, tally).await?;
        if file_group.is_empty() || self.deadline.is_cancelled() {
            return Ok(());
        }
        self.continue_with(
            Action::Load(file_group.files),
            self.scheduler.delay_before_retry(self.deadline),
        )
        .await
    }

    /// If the deadline comes first, `position` is where to go on from.
    async fn scan(
        &self,
        load: &Load<'_>,
        position: &mut Position,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let scheduler = self.scheduler;
        let planner = ScanPlanner::new(scheduler, &self.step.request).await?;
        let prefixes = planner.prefixes()?;
        let head = load.loader.committer.basis().await?.head;
        futures::try_join!(
            load.loader.committer.recover(&head, self.deadline),
            load.loader.committer.checked_table(&head),
            scheduler.loader.check_source()
        )?;

        let start = position.after.clone();
        let is_divisible = planner.is_divisible(load)?;
        let mut pages = pin!(planner.pages(&prefixes, start.as_deref()).peekable());
        loop {
            let mut window = self.next_window(is_divisible, &mut pages).await?;
            let is_last = pages.as_mut().peek().await.is_none();
            if !is_divisible {
                // Files that were listed in time would be listed again, if no time is left for them.
                let is_late = !window.is_empty() && self.deadline.is_reached(&scheduler.runtime);
                if is_late || !is_last {
                    self.save_listing(window, position).await?;
                    return Ok(Reached::Deadline);
                }
                window = [self.saved_listing(position).await?, window].concat();
            }
            let after = window.last().map(|object| object.location.clone());
            let mut next = Position { after, counted: 0, ..position.clone() };
            let mut part = Tally::default();
            let (file_groups, decision) =
                planner.sort_window(window, load, &mut next, &mut part).await?;
            let job = &scheduler.settings.name;
            if decision.is_idle() {
                tracing::debug!("{job}: {decision}");
            } else {
                tracing::info!("{job}: {decision}");
            }

            let is_only = start.is_none() && is_last;
            let outcome = self.load_window(load, file_groups, is_only, &mut part).await;
            if matches!(outcome, Ok(Reached::Deadline)) {
                // The next step lists this window again, and counts what was skipped.
                part.unskip(u64::MAX);
                part.files.ignored = 0;
                position.counted += part.files.ingested;
                tally.add(part);
                return Ok(Reached::Deadline);
            }
            next.held += part.files.held + part.files.failed;
            part.unskip(position.counted);
            tally.add(part);
            outcome?;

            *position = next;
            if is_last {
                let is_whole = load.scope == Scope::Job && planner.lists_everything()?;
                self.after_scan(load, position, is_whole).await?;
                return Ok(Reached::End);
            }
            if self.deadline.is_reached(&scheduler.runtime) {
                return Ok(Reached::Deadline);
            }
        }
    }

    /// As much of the listing as is classified at once.
    async fn next_window(
        &self,
        is_divisible: bool,
        pages: &mut (impl Stream<Item = Result<Vec<Object>>> + Unpin),
    ) -> Result<Vec<Object>> {
        let scheduler = self.scheduler;
        let mut window = Vec::new();
        while let Some(page) = pages.try_next().await? {
            window.extend(page);
            let is_full = is_divisible && window.len() >= scheduler.io.tuning.window_files;
            if !window.is_empty() && (is_full || self.deadline.is_reached(&scheduler.runtime)) {
                break;
            }
        }
        Ok(window)
    }

    /// Keeps part of a listing for the step that completes it.
    async fn save_listing(&self, objects: Vec<Object>, position: &mut Position) -> Result<()> {
        let scheduler = self.scheduler;
        if self.deadline.is_cancelled() {
            return Ok(());
        }
        // A step may run twice, and list more the second time, so each attempt has a file of its own.
        let name: String = scheduler.runtime.new_id();
        let location = scheduler.settings.work_file(&format!("listings/{name}.json"));
        position.after = objects.last().map(|last| last.location.clone());
        let manifests = &scheduler.loader.committer.manifests;
        manifests.write_work_json(&location, &Listing { objects }).await?;
        position.listings.push(location);
        Ok(())
    }

    async fn saved_listing(&self, position: &Position) -> Result<Vec<Object>> {
        let manifests = &self.scheduler.loader.committer.manifests;
        let mut objects = Vec::new();
        for location in &position.listings {
            objects.extend(manifests.read_work_json::<Listing>(location).await?.objects);
        }
        Ok(objects)
    }

    /// If this is the scan's only window and makes one
    /// group of files, that is loaded here, which saves a trip through the queue.
    async fn load_window(
        &self,
        load: &Load<'_>,
        file_groups: Vec<FileGroup>,
        is_only: bool,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let scheduler = self.scheduler;
        let keeps_order = scheduler.settings.changes.need_order(load.mode);
        for mut file_group in file_groups {
            let bytes = file_group.files.iter().map(|file| file.size).sum();
            scheduler.io.progress.expect(bytes);
            if self.has_queue() && !file_group.is_atomic && !keeps_order {
                let most = FILES_PER_MESSAGE.min(scheduler.io.tuning.batch_files);
                let mut groups =
                    scheduler
                        .loader
                        .groups(mem::take(&mut file_group.files), most, |file| file.size);
                if groups.len() > 1 || !is_only {
                    self.share_out(groups).await?;
                    continue;
                }
                file_group.files = groups.pop().unwrap_or_default();
            }

            load.load_group(&mut file_group, scheduler.patience(), tally).await?;
            if !file_group.is_empty() && self.deadline.is_reached(&scheduler.runtime) {
                return Ok(Reached::Deadline);
            }
            let left = file_group.files.len();
            if left > 0 {
                tally.skip(left);
                tally.warn(format!(
                    "{left} file(s) are being loaded by another worker, or keep changing, \
                     and were left"
                ));
            }
        }
        Ok(Reached::End)
    }

    /// `is_whole` if the scan has classified all of the source by the job's bookmarks.
    async fn after_scan(&self, load: &Load<'_>, position: &Position, is_whole: bool) -> Result<()> {
        if position.is_cut_short
            && self.step.request.trigger != Trigger::Manual
            && let Some(waits) = self.scheduler.settings.triggers.on_arrival
        {
            // No further event will come for the files that were left.
            self.scheduler.note_arrival(waits).await?;
        }
        let seen = is_whole.then_some(position.held as usize);
        let released = load.loader.release_vanished_holds(seen, self.deadline).await;
        warn_on_error("release holds on deleted files", released);
        Ok(())
    }
}
