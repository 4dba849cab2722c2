//! Files that an event announces. An event is only a hint: the store says what is there now.

use std::{collections::BTreeSet, mem, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Scheduler, Task, Trigger, Worked,
    work::{FILES_PER_MESSAGE, PATIENCE_WITH_QUEUE},
};
use crate::{
    Deadline, Error, ErrorKind, Result, Tally,
    config::Waits,
    ingest::{FileGroup, Load},
    model::BatchId,
};

const CONCURRENT_STATS: usize = 32;

impl Scheduler {
    /// The name of the job that an event for `location` concerns: this one, or one of its members.
    pub(crate) fn addressee(&self, location: &str) -> Option<String> {
        match &self.members {
            Some(members) => members.addressee(location),
            None => self.awaits(location).then(|| self.settings.name.clone()),
        }
    }

    pub(super) fn awaits(&self, location: &str) -> bool {
        let Some(source) = self.settings.files() else { return false };
        self.settings.loads_on_arrival() && (source.admits(location) || source.is_marker(location))
    }

    /// Succeeds only once each file is loaded, held or in the queue, or the load was told to stop,
    /// so that its event may be acknowledged.
    pub(crate) async fn arrive(
        &self,
        locations: Vec<String>,
        deadline: &Deadline,
    ) -> Result<Worked> {
        match &self.members {
            Some(members) => members.arrive(self, locations, deadline).await,
            None => self.load_arrivals(locations, 0, deadline).await,
        }
    }

    pub(super) async fn load_arrivals(
        &self,
        locations: Vec<String>,
        hops: u32,
        deadline: &Deadline,
    ) -> Result<Worked> {
        let locations: BTreeSet<_> =
            locations.into_iter().filter(|location| self.awaits(location)).collect();
        let waits = match self.settings.triggers.on_arrival {
            Some(waits) if !locations.is_empty() => waits,
            _ => return Ok(Worked::default()),
        };
        if waits != Waits::default() || self.settings.write_mode.overwrites() {
            self.note_arrival(waits).await?;
            return Ok(Worked::default());
        }

        let (control, mut file_groups) =
            futures::try_join!(self.control(), self.file_groups_for(&locations))?;
        if control.suspended {
            return Ok(Worked::default());
        }
        let patience = if self.queue.is_some() {
            self.share_arrivals(&mut file_groups, hops).await?;
            PATIENCE_WITH_QUEUE
        } else {
            self.patience()
        };
        let loading = async |load: &Load<'_>, tally: &mut Tally| {
            for file_group in &mut file_groups {
                load.load_group(file_group, patience, tally).await?;
            }
            self.hand_on_arrivals(&file_groups, hops, load.deadline).await
        };
        self.event_run(Trigger::Event, deadline, loading).await
    }

    /// Has a tick start a scan, once the `waits` are over.
    pub(super) async fn note_arrival(&self, waits: Waits) -> Result<()> {
        let now = self.runtime.now();
        self.change_control(|control| control.triggers.arrival.note(now, waits)).await
    }

    /// Keeps one batch's worth of the loose files in `file_groups`, and queues the rest for others.
    async fn share_arrivals(&self, file_groups: &mut [FileGroup], hops: u32) -> Result<()> {
        if self.settings.changes.need_order(self.settings.write_mode) {
            return Ok(());
        }
        for file_group in file_groups.iter_mut().filter(|file_group| !file_group.is_atomic) {
            let files = mem::take(&mut file_group.files);
            let mut groups =
                self.loader.groups(files, FILES_PER_MESSAGE, |file| file.size).into_iter();
            file_group.files = groups.next().unwrap_or_default();
            let work = groups.map(|group| {
                let locations = group.into_iter().map(|file| file.location).collect();
                self.new_work(Task::Arrive(locations), hops + 1)
            });
            self.send(work.collect(), Duration::ZERO).await?;
        }
        Ok(())
    }

    /// Sends the files that are still in `file_groups` to the queue. With no queue it fails, so
    /// that their event comes again.
    async fn hand_on_arrivals(
        &self,
        file_groups: &[FileGroup],
        hops: u32,
        deadline: &Deadline,
    ) -> Result<()> {
        let mut left = Vec::new();
        for file_group in file_groups {
            // Any one of its files brings a whole delivery back.
            let most = if file_group.is_atomic { 1 } else { usize::MAX };
            let objects = file_group.markers.iter().chain(&file_group.files).take(most);
            left.extend(objects.map(|object| object.location.clone()));
        }
        let Some(first) = left.first() else { return Ok(()) };
        deadline.check_cancelled()?;
        if self.queue.is_none() {
            return Err(Error::transient(format!(
                "{first} is not loaded yet: another worker has it, or the time ran out"
            )));
        }
        let work = self.new_work(Task::Arrive(left), hops + 1);
        self.send(vec![work], self.delay_before_retry(deadline)).await
    }

    async fn file_groups_for(&self, locations: &BTreeSet<String>) -> Result<Vec<FileGroup>> {
        let source = self.settings.file_source()?;
        if source.delivery.is_none() {
            let stats = stream::iter(locations).map(|location| self.loader.look_at(location));
            let found: Vec<_> = stats.buffered(CONCURRENT_STATS).try_collect().await?;
            let files = found.into_iter().flatten().filter(|file| source.admits_file(file));
            return Ok(vec![FileGroup::of(files.collect())]);
        }
        let mut file_groups: Vec<FileGroup> = Vec::new();
        for location in locations {
            let is_known = file_groups
                .iter()
                .flat_map(|file_group| file_group.markers.iter().chain(&file_group.files))
                .any(|known| known.location == *location);
            if !is_known {
                file_groups.extend(self.loader.delivery_around(location).await?);
            }
        }
        Ok(file_groups)
    }

    /// Continues a batch that was saved part way, unless another worker does.
    pub(super) async fn resume_saved(
        &self,
        batch: &BatchId,
        hops: u32,
        deadline: &Deadline,
    ) -> Result<Worked> {
        let resuming = async |load: &Load<'_>, tally: &mut Tally| {
            let ending = match load.resume(batch, &self.committer.basis().await?).await {
                Err(error) if error.is(ErrorKind::Conflict) => return Ok(()),
                other => other?,
            };
            tally.add(ending.tally);
            if ending.is_handed_over && self.queue.is_some() {
                let work = self.new_work(Task::Resume(batch.to_owned()), hops + 1);
                self.send(vec![work], Duration::ZERO).await?;
            }
            Ok(())
        };
        self.event_run(Trigger::Recovery, deadline, resuming).await
    }
}
