//! One look at a job. An idle one reads two items and writes none.

use humantime::format_duration;

use super::update::Gain;
use crate::{
    Deadline, Error, Outcome, Request, Result, Trigger, Work, Worked,
    ledger::Head,
    model::{BatchId, EventKind, RunId, Time},
    scheduler::{Control, Departures, RunSlot, Scheduler, Task, Waiting},
};

/// What a tick has found out before it changes the control item.
struct News<'a> {
    now: Time,
    head: Option<&'a Head>,
    /// A dead worker's batch was voided, so its files wait for a scan.
    has_voided: bool,
    gains: &'a [Gain],
}

/// What a tick's write to the control item has decided, and is yet to be carried out.
struct Decided {
    departures: Departures,
    /// Runs that were fired and have no slot, with whether each is queued or skipped.
    unstarted: Vec<(Waiting, Outcome)>,
    slots: Vec<RunSlot>,
    /// The next steps of runs that have no queue to carry them.
    parked: Vec<Work>,
    alerts: Vec<Alert>,
}

enum Alert {
    Slow { run: RunId, words: String },
    Stale { since: Time, words: String },
}

impl Scheduler {
    /// With a queue, the work that this starts goes there. Without one it is returned, for the
    /// caller to do.
    pub(crate) async fn tick(&self, deadline: &Deadline) -> Result<Worked> {
        let Some(members) = &self.members else { return self.tick_alone(deadline).await };
        let (mut worked, outcome) = Box::pin(members.tick(deadline)).await;
        let outcome = outcome.and(self.tick_alone(deadline).await.map(|own| worked.add(own)));
        unless_fault(worked, outcome.err())
    }

    /// When the job next needs a tick, unless something is written to its items before.
    pub(in crate::scheduler) async fn next_tick(&self) -> Result<Option<Time>> {
        let (control, head, pending, has_mail) = futures::try_join!(
            self.control(),
            self.ledger.find_head(),
            self.ledger.pending_ids(),
            self.outbox.has_undelivered()
        )?;
        let head = head.map(|head| head.value);
        let is_unsettled = !pending.is_empty() || head.iter().any(|head| head.plan.is_some());
        if is_unsettled || has_mail || !control.running.is_empty() || !control.waiting.is_empty() {
            return Ok(Some(Time::default()));
        }
        let loaded_at = head.and_then(|head| head.loaded_at);
        Ok(control.triggers.next_due(&self.settings, loaded_at).filter(|_| !control.suspended))
    }

    /// As [`Self::tick`], but not for any members.
    pub(in crate::scheduler) async fn tick_alone(&self, deadline: &Deadline) -> Result<Worked> {
        let [control, head] =
            self.ledger.get_raw([self.control_key(), self.ledger.head_key()]).await?;
        let control = self.ledger.decode_some::<Control>(control)?;
        let head = self.ledger.decode_some::<Head>(head)?.map(|head| head.value);

        // A fault in either must not keep the triggers from firing.
        let mut fault = None;
        let mut recovered = Default::default();
        if let Some(head) = &head {
            recovered = or_noted(self.committer.recover(head, deadline).await, &mut fault);
        }
        let (voided, saved) = recovered;
        let known = control.as_ref().map(|control| &control.value.triggers);
        let gains = or_noted(self.table_gains(known).await, &mut fault);

        let news = News {
            now: self.runtime.now(),
            head: head.as_ref(),
            has_voided: voided > 0,
            gains: &gains,
        };
        let decided =
            self.change_known_control(control, |control| control.decide(self, &news)).await?;
        let worked = self.do_tick(decided, saved).await?;
        or_noted(self.registrar.register_table().await, &mut fault);

        unless_fault(worked, fault)
    }

    /// Also has workers continue the `saved` batches.
    async fn do_tick(&self, decided: Decided, saved: Vec<BatchId>) -> Result<Worked> {
        for alert in decided.alerts {
            match alert {
                Alert::Slow { run, words } => {
                    self.outbox.notice(EventKind::Slow, &run, &run, [words]).await
                }
                Alert::Stale { since, words } => {
                    self.outbox
                        .notice(EventKind::Stale, &since.timestamp().to_string(), "", [words])
                        .await;
                }
            }
        }
        let dead_runs = self.record_departures(decided.departures).await?;
        for (waiting, outcome) in &decided.unstarted {
            self.record_unstarted(waiting, *outcome).await?;
        }
        let mut work = decided.parked;
        work.extend(saved.into_iter().map(|batch| self.new_work(Task::Resume(batch), 0)));
        let next = self.begin_all(&decided.slots, work).await?;
        Ok(Worked { next, dead_runs, ..Worked::default() })
    }
}

fn unless_fault(worked: Worked, fault: Option<Error>) -> Result<Worked> {
    match fault {
        Some(error) if worked.next.is_empty() => return Err(error),
        // The caller must still get the work.
        Some(error) => tracing::error!("{error}"),
        None => {}
    }
    Ok(worked)
}

/// Goes on with nothing after an error, and keeps the first in `fault`.
fn or_noted<T: Default>(result: Result<T>, fault: &mut Option<Error>) -> T {
    result.unwrap_or_else(|error| {
        fault.get_or_insert(error);
        T::default()
    })
}

impl Control {
    fn decide(&mut self, scheduler: &Scheduler, news: &News) -> Decided {
        let now = news.now;
        let departures = self.expire(scheduler, now);
        self.triggers.wants_reconciling |= news.has_voided && scheduler.settings.loads_on_arrival();
        self.triggers.note_gains(scheduler, news.gains, now);

        let mut unstarted = Vec::new();
        for trigger in self.fire_due(scheduler, now) {
            let waiting = Waiting { since: now, ..Waiting::new(scheduler, Request::by(trigger)) };
            let is_queued = self.enqueue(scheduler, waiting.clone()) == Outcome::Queued;
            unstarted.push((waiting, if is_queued { Outcome::Queued } else { Outcome::Skipped }));
        }
        let parked = self.running.iter_mut().filter_map(|slot| slot.parked.take()).collect();
        let slots = self.take_slots(scheduler, now);
        unstarted.retain(|(waiting, _)| slots.iter().all(|slot| slot.of.run != waiting.run));

        let mut alerts = self.mark_slow(scheduler, now);
        alerts.extend(self.mark_stale(scheduler, news));
        Decided { departures, unstarted, slots, parked, alerts }
    }

    /// Moves each trigger that is due on, so that it fires only for the write that wins. One whose
    /// last run is still waiting stays due.
    fn fire_due(&mut self, scheduler: &Scheduler, now: Time) -> Vec<Trigger> {
        let triggers = &scheduler.settings.triggers;
        let mut fired = Vec::new();
        if self.suspended {
            return fired;
        }
        if let Some(schedule) = &triggers.schedule
            && self.triggers.fire_schedule(schedule, scheduler.settings.read.time_zone, now)
        {
            fired.push(Trigger::Schedule);
        }
        if let Some(waits) = triggers.on_arrival
            && !self.has_waiting(Trigger::Arrival)
            && self.triggers.arrival.fire(now, waits)
        {
            fired.push(Trigger::Arrival);
        }
        if let Some(update) = &triggers.on_update
            && !self.has_waiting(Trigger::TableUpdate)
            && self.triggers.fire_update(update, now)
        {
            fired.push(Trigger::TableUpdate);
        }
        let has_paused = self.triggers.continue_at.is_none_or(|time| time <= now);
        if triggers.continuous && self.is_idle() && has_paused {
            fired.push(Trigger::Continuous);
        }
        if let Some(period) = triggers.reconcile
            && !self.has_waiting(Trigger::Reconcile)
            && self.triggers.fire_reconcile(period, now)
        {
            fired.push(Trigger::Reconcile);
        }
        fired
    }

    /// Marks the runs that are slow or out of time, and returns the newly slow.
    fn mark_slow(&mut self, scheduler: &Scheduler, now: Time) -> Vec<Alert> {
        let mut alerts = Vec::new();
        for slot in &mut self.running {
            slot.check_timeout(scheduler, now);
            if let Some(limit) = scheduler.settings.triggers.slow_after
                && slot.started + limit <= now
                && !slot.is_slow
            {
                slot.is_slow = true;
                let run = slot.of.run.clone();
                let words = format!("run {run} is still running after {}", format_duration(limit));
                alerts.push(Alert::Slow { run, words });
            }
        }
        alerts
    }

    /// Tells of each gap in the data once.
    fn mark_stale(&mut self, scheduler: &Scheduler, news: &News) -> Option<Alert> {
        let limit = scheduler.settings.triggers.stale_after?;
        if self.suspended {
            return None;
        }
        let watched_since = *self.triggers.watched_since.get_or_insert(news.now);
        let since = news.head.and_then(|head| head.loaded_at).unwrap_or(watched_since);
        if news.now < since + limit || self.triggers.stale_since == Some(since) {
            return None;
        }
        self.triggers.stale_since = Some(since);
        let words = format!(
            "the table has gained no rows for {}, since {}",
            format_duration(limit),
            since.format("%F %T UTC")
        );
        Some(Alert::Stale { since, words })
    }

    /// A continuous job that found data does not wait for a tick.
    pub(crate) fn continue_at_once(&mut self, scheduler: &Scheduler) {
        let has_found_data = self.triggers.idle_runs == 0;
        if scheduler.settings.triggers.continuous
            && has_found_data
            && self.is_idle()
            && !self.suspended
        {
            self.enqueue(scheduler, Waiting::new(scheduler, Request::by(Trigger::Continuous)));
        }
    }
}
