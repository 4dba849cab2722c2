//! Deleting what can be proved to be both this job's and dead.

mod data_files;
mod target;
mod work_files;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use serde::Serialize;

use crate::{
    Deadline, Result,
    ledger::{Batch, Stored, Sweep, Upkeep},
    maintenance::Maintenance,
    model::{BatchId, Reached, Time},
    ports::Object,
};

/// `20261017T090000000-0123456789ab`
const ID_LENGTH: usize = 31;

type Batches = BTreeMap<BatchId, Stored<Batch>>;

/// What clean-up deleted, or would.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Cleaned {
    pub data_files: usize,
    pub work_files: usize,
    pub log_entries: usize,
    /// The scheduler counts these.
    pub runs: usize,
}

fn file_name(location: &str) -> &str {
    location.rsplit_once('/').map_or(location, |(_, name)| name)
}

/// The batch and the owner that a file's name gives. Only the ledger can tell whether there is such
/// a batch.
pub(crate) fn maker(location: &str) -> Option<(&str, &str)> {
    let name = file_name(location).trim_start_matches('.').trim_start_matches("part-");
    let (id, rest) = name.split_at_checked(ID_LENGTH)?;
    Some((id, rest.strip_prefix('-')?.split(['-', '.']).next()?))
}

/// One clean-up, which goes on from where the last one stopped.
struct Cleaning<'a> {
    job: &'a Maintenance,
    dry_run: bool,
    deadline: &'a Deadline,
    /// Data files that were removed up to this time are deleted.
    expiry: Time,
    sweep: Sweep,
    cleaned: &'a mut Cleaned,
}

impl Maintenance {
    /// Counts in `cleaned`. It gets further even if the deadline has passed.
    pub(crate) async fn clean_up(
        &self,
        dry_run: bool,
        deadline: &Deadline,
        cleaned: &mut Cleaned,
    ) -> Result<Reached> {
        let sweep = self.ledger.upkeep().await?.sweep;
        let expiry = self.runtime.now() - self.settings.compaction.retention;
        let mut cleaning = Cleaning { job: self, dry_run, deadline, expiry, sweep, cleaned };
        // A long history is not to keep the data files from their turn.
        let of_work = cleaning.sweep_work_folder(&deadline.halfway(&self.runtime)).await?;
        let (of_target, cleaned_until) = cleaning.sweep_target().await?;
        if of_target == Reached::End && !mem::take(&mut cleaning.sweep.has_unexplained) {
            let expiry = self.runtime.now() - self.settings.compaction.log_retention;
            let entries = self.table.expired(expiry).await?;
            cleaning.cleaned.log_entries = entries.len();
            cleaning.delete(&entries).await?;
        }

        if !dry_run {
            let remember = |upkeep: &mut Upkeep| {
                upkeep.sweep = cleaning.sweep.clone();
                upkeep.cleaned_until = cleaned_until.unwrap_or(upkeep.cleaned_until);
            };
            self.ledger.change_upkeep(remember).await?;
        }
        Ok(if of_work == Reached::End { of_target } else { of_work })
    }

    /// Deletes every work file and data file that is dead, however lately it died.
    pub(super) async fn clean_up_everything(&self, deadline: &Deadline) -> Result<()> {
        let (sweep, cleaned) = (Sweep::default(), &mut Cleaned::default());
        // Stopping part way would start the next attempt from the same place.
        let unhurried = &Deadline::default();
        let mut cleaning = Cleaning {
            job: self,
            dry_run: false,
            deadline: unhurried,
            expiry: Time::MAX_UTC,
            sweep,
            cleaned,
        };
        cleaning.sweep_work_folder(unhurried).await?;
        deadline.check_cancelled()?;
        cleaning.sweep_target().await.map(drop)
    }
}

impl Cleaning<'_> {
    async fn delete(&self, locations: &[String]) -> Result<()> {
        if self.dry_run { Ok(()) } else { self.job.io.store.delete(locations).await }
    }

    /// The statuses of the batches that the names of `files` give, and of `others`.
    async fn batches_of<'a>(
        &self,
        files: &'a [Object],
        others: impl IntoIterator<Item = &'a BatchId>,
    ) -> Result<Batches> {
        let mut ids: BTreeSet<_> = others.into_iter().map(|id| &**id).collect();
        ids.extend(files.iter().filter_map(|file| Some(maker(&file.location)?.0)));
        self.job.ledger.find_batches(&ids.into_iter().collect::<Vec<_>>()).await
    }
}
