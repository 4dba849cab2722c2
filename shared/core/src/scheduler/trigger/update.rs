//! Noticing that other tables have gained data.

use std::time::Duration;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::TriggerState;
use crate::{
    Outcome, Result,
    config::{OnUpdate, Upstream, When},
    model::{Time, error::optional},
    scheduler::Scheduler,
    table::{self, Table},
};

/// A fault that outlasts the job's retries needs a person, so further tries are rare.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3600);

/// A version of a table, and the fingerprint of its log entry, by which a table that was made anew
/// shows.
type Entry = (u64, u64);

/// How far a job has followed a table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Seen {
    version: u64,
    fingerprint: u64,
    /// It has gained data since the trigger last fired.
    has_gained: bool,
}

/// A table's move from the version that was seen last.
pub(super) struct Gain {
    table: String,
    from: Option<Entry>,
    to: Seen,
}

impl Seen {
    fn entry(&self) -> Entry {
        (self.version, self.fingerprint)
    }
}

impl Scheduler {
    pub(super) async fn table_gains(&self, known: Option<&TriggerState>) -> Result<Vec<Gain>> {
        let mut gains = Vec::new();
        for table in self.settings.triggers.on_update.iter().flat_map(|update| &update.tables) {
            let from = known.and_then(|known| known.tables.get(&table.name)).map(Seen::entry);
            if let Some(to) = self.table_gain(table, from).await? {
                gains.push(Gain { table: table.name.clone(), from, to });
            }
        }
        Ok(gains)
    }

    /// A table that has not changed costs one listing.
    async fn table_gain(&self, upstream: &Upstream, from: Option<Entry>) -> Result<Option<Seen>> {
        let table = table::at(&self.io, upstream);
        if let Some(known @ (seen, _)) = from {
            let entries = table.fingerprints(seen).await?;
            match entries[..] {
                [only] if only == known => return Ok(None),
                [first, .., (version, fingerprint)] if first == known => {
                    let has_gained =
                        self.has_gained(upstream, table.as_ref(), seen + 1, version).await?;
                    return Ok(Some(Seen { version, fingerprint, has_gained }));
                }
                _ => {}
            }
        }

        // It is new to this job, or was replaced.
        let Some((version, fingerprint)) = table.fingerprints(0).await?.pop() else {
            return Ok(None);
        };
        let Some(snapshot) = table.latest().await? else { return Ok(None) };
        let has_gained = snapshot.files().next().is_some();
        Ok(Some(Seen { version, fingerprint, has_gained }))
    }

    /// Whether the commits from `first` to `last` change rows in a way that concerns this job.
    async fn has_gained(
        &self,
        upstream: &Upstream,
        table: &dyn Table,
        first: u64,
        last: u64,
    ) -> Result<bool> {
        // A job that reads the table must also hear of rows that left it.
        let reads_it = self.settings.inputs().any(|own| own.log_root == upstream.log_root);
        let mut changes = table.changes(first, last);
        loop {
            // A commit that has expired may have held anything.
            let Some(next) = optional(changes.try_next().await)? else { return Ok(true) };
            let Some(change) = next else { return Ok(false) };
            if !change.added.is_empty()
                || (reads_it && (!change.removed.is_empty() || change.changes_schema))
            {
                return Ok(true);
            }
        }
    }
}

impl TriggerState {
    pub(super) fn note_gains(&mut self, scheduler: &Scheduler, gains: &[Gain], now: Time) {
        let Some(update) = &scheduler.settings.triggers.on_update else { return };
        for gain in gains {
            let known = self.tables.get(&gain.table);
            if known.map(Seen::entry) != gain.from {
                // Another tick has noted it.
                continue;
            }
            let has_gained = gain.to.has_gained || known.is_some_and(|seen| seen.has_gained);
            self.tables.insert(gain.table.clone(), Seen { has_gained, ..gain.to });
            if gain.to.has_gained {
                self.update.note(now, update.waits);
            }
        }
    }

    pub(super) fn fire_update(&mut self, update: &OnUpdate, now: Time) -> bool {
        let has_gained =
            |table: &Upstream| self.tables.get(&table.name).is_some_and(|seen| seen.has_gained);
        let is_complete = update.when == When::Any || update.tables.iter().all(has_gained);
        let has_news = is_complete && self.update.fire(now, update.waits);
        if has_news {
            for seen in self.tables.values_mut() {
                seen.has_gained = false;
            }
        }
        self.update_again_at.take_if(|time| has_news || *time <= now).is_some() || has_news
    }

    /// Has the trigger fire again for a run that ended with `outcome`, since nothing else would
    /// bring the rows that it was started for.
    pub(crate) fn repeat_update(&mut self, now: Time, outcome: Outcome, retry_delay: Duration) {
        let pause = if outcome == Outcome::Died { retry_delay } else { PAUSE_AFTER_FAILURE };
        self.update_again_at = Some(now + pause);
    }
}
