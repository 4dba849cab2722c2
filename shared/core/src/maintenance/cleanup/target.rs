//! Going through the target for dead data files, page by page.

use std::{mem, pin::pin, sync::Arc};

use futures::TryStreamExt;

use super::{Cleaning, data_files::LiveFiles};
use crate::{
    Result,
    model::{Reached, Time, error::some_of},
    ports::{Object, list_pages_without},
    table::{Snapshot, log_of},
};

/// Files that may be dead are judged once there are this many.
const SUSPECTS_AT_ONCE: usize = 1000;

impl Cleaning<'_> {
    /// Also returns the time before which every removed file is now deleted, if that is news.
    pub(super) async fn sweep_target(&mut self) -> Result<(Reached, Option<Time>)> {
        let job = self.job;
        let target = &job.settings.target;
        let due = self.expiry;
        let (start, expiry) = match self.sweep.target.take() {
            Some((after, expiry)) => (Some(format!("{target}{after}")), expiry.min(due)),
            None => (None, due),
        };

        // This reading of the table only spares files, so it may come before the listing.
        let table = self.current_table().await?;
        if let Some(name) = table.other_ref() {
            tracing::warn!(
                "no data file is deleted while the table has the tag or branch {name:?}"
            );
            self.sweep.has_unexplained = true;
            return Ok((Reached::End, None));
        }
        let (live, removals) = (LiveFiles::of(&table, target), table.removals(target));
        let is_needed = |object: &Object| {
            let removed = removals.get(&object.location).and_then(|removal| removal.at);
            live.has(object) || removed.is_some_and(|time| !job.has_expired(time, expiry))
        };

        let (store, log) = (job.io.store.as_ref(), [log_of(target, job.settings.table_format)]);
        let mut pages = pin!(list_pages_without(store, target, start.as_deref(), &log));
        let mut suspects = Vec::new();
        while let Some((listed, is_last)) = pages.try_next().await? {
            let stop = listed.last().filter(|_| !is_last && self.deadline.is_reached(&job.runtime));
            let stop = stop.map(|last| last.location[target.len()..].to_owned());
            let is_suspect =
                |object: &Object| !is_needed(object) && !object.location.contains("/_delta_log/");
            suspects.extend(listed.into_iter().filter(is_suspect));
            if is_last || stop.is_some() || suspects.len() >= SUSPECTS_AT_ONCE {
                self.delete_dead(mem::take(&mut suspects), expiry).await?;
            }
            if let Some(after) = stop {
                self.sweep.target = Some((after, expiry));
                return Ok((Reached::Deadline, None));
            }
        }
        Ok((Reached::End, table.has_removals_before(expiry).then_some(expiry)))
    }

    async fn current_table(&self) -> Result<Arc<Snapshot>> {
        let job = self.job;
        let head = job.committer.finished_head(&job.runtime.new_id(), self.deadline).await?.value;
        Ok(job.committer.checked_table(&head).await?.unwrap_or_default())
    }

    /// Reads the statuses of the `listed` files' batches, and then the table. In another order, a
    /// batch could be published after the table was read, and its files would look dead.
    async fn delete_dead(&mut self, listed: Vec<Object>, expiry: Time) -> Result<()> {
        if listed.is_empty() {
            return Ok(());
        }
        let job = self.job;
        let batches = self.batches_of(&listed, &self.sweep.adoptions).await?;
        let table = self.current_table().await?;

        let unlisted = job.sort_data_files(listed, &batches, &table, expiry).await?;
        if !unlisted.unexplained.is_empty() {
            self.sweep.has_unexplained = true;
            tracing::warn!(
                "the table does not list {}, and nothing shows that they were removed, so they and \
                 the log's old entries are kept. If `lakemark verify {}` finds rows missing, \
                 restore the log from a backup; otherwise delete those files",
                some_of(&unlisted.unexplained),
                job.settings.name
            );
        }
        self.cleaned.data_files += unlisted.dead.len();
        self.delete(&unlisted.dead).await
    }
}
