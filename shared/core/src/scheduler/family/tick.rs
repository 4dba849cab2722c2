//! Ticks and compaction for a family's members, at a cost that follows those that have work.

use std::time::Duration;

use futures::{StreamExt, stream};

use super::{CONCURRENT_MEMBERS, Members};
use crate::{
    Compacted, Deadline, Result, Worked,
    config::Settings,
    ledger::{Enrolment, Head, Stored},
    ports::Key,
};

/// A table that gains nothing still has files and runs whose retention ends.
const IDLE_COMPACTION: Duration = Duration::from_secs(24 * 3600);

impl Members {
    /// Returns the first fault beside what the other members' ticks gave.
    pub(in crate::scheduler) async fn tick(&self, deadline: &Deadline) -> (Worked, Result<()>) {
        let roster = match self.current().await {
            Ok(roster) => roster,
            Err(error) => return (Worked::default(), Err(error)),
        };
        let now = self.loader.runtime.now();
        let mut all = Worked {
            held_by_members: roster.iter().map(|(_, entry)| entry.value.held).sum(),
            ..Worked::default()
        };
        let is_due = |(_, entry): &(Key, Stored<Enrolment>)| {
            let Enrolment { busy_until, due, config, is_gone, .. } = &entry.value;
            let has_trigger = *config != self.family.digest || due.is_some_and(|due| due <= now);
            !is_gone && (busy_until.is_some() || has_trigger)
        };
        let due = roster.into_iter().filter(is_due);
        let due = due.take_while(|_| !deadline.is_reached(&self.loader.runtime));
        let ticks = stream::iter(due).map(|(key, entry)| self.tick_member(key, entry, deadline));
        let mut ticks = ticks.buffered(CONCURRENT_MEMBERS);
        let mut outcome = Ok(());
        while let Some((worked, ticked)) = ticks.next().await {
            all.add(worked);
            outcome = outcome.and(ticked);
        }
        (all, outcome)
    }

    async fn tick_member(
        &self,
        key: Key,
        entry: Stored<Enrolment>,
        deadline: &Deadline,
    ) -> (Worked, Result<()>) {
        let mut worked = Worked::default();
        let tick = async {
            // The family's runs tell of a member that the config refuses.
            let Ok(member) = self.member(&entry.value.table) else { return Ok(()) };
            let now = member.runtime.now();
            worked = member.tick_alone(deadline).await?;
            member.outbox.deliver_notifications().await?;

            let (due, (_, held)) =
                futures::try_join!(member.next_tick(), member.ledger.first_held())?;
            let mut seen = Enrolment { held, ..entry.value.clone() };
            if seen.busy_until < Some(now) && due.is_none_or(|due| due > now) {
                seen =
                    Enrolment { busy_until: None, due, config: self.family.digest.clone(), ..seen };
            }
            if seen != entry.value {
                // If this loses, the member has been written to meanwhile, and stays busy.
                self.loader.ledger.swap(key, Some(entry.revision), &seen).await?;
            }
            Ok(())
        };
        let outcome: Result<()> = tick.await;
        (worked, outcome.map_err(|error| error.about(format_args!("table {}", entry.value.table))))
    }

    /// Compacts the members that have gained rows since they last were, those first that have
    /// waited longest. No member's fault keeps another from its turn.
    pub(crate) async fn compact(&self, deadline: &Deadline) -> Result<Compacted> {
        let (ledger, runtime) = (&self.loader.ledger, &self.loader.runtime);
        let mut entries: Vec<_> = self.current().await?.into_iter().map(|it| it.1.value).collect();
        entries.sort_by_key(|entry| entry.compacted);
        let names: Vec<_> = entries.iter().map(|it| self.family.member_name(&it.table)).collect();
        let Settings { name: family, ledger_name, .. } = &*self.loader.settings;
        let head_key =
            |name: &String| ledger.for_job(name, &name.replacen(family, ledger_name, 1)).head_key();
        let keys: Vec<_> = names.iter().map(head_key).collect();
        let heads = ledger.get_each::<Head>(&keys).await?;

        let mut all =
            Compacted { job: self.family.name.clone(), finished: true, ..Default::default() };
        let mut outcome = Ok(());
        for ((entry, name), head) in entries.iter().zip(&names).zip(heads) {
            let (Some(head), Ok(member)) = (head, self.member(&entry.table)) else { continue };
            let (now, min_age) = (runtime.now(), member.settings.compaction.min_age);
            let ripe_at = head.value.loaded_at.map(|loaded| loaded + min_age);
            if entry.compacted >= ripe_at.max(Some(now - IDLE_COMPACTION)) {
                continue;
            }
            if deadline.is_reached(runtime) {
                all.finished = false;
                break;
            }
            let compact = async {
                let done = member.compact(false, deadline).await?;
                if done.finished {
                    ledger.change_enrolment(name, |entry| entry.compacted = Some(now)).await?;
                }
                all.add(done);
                Ok(())
            };
            let compacted: Result<()> = compact.await;
            outcome =
                outcome.and(compacted.map_err(|error| error.about(format_args!("job {name}"))));
        }
        outcome.map(|()| all)
    }
}
