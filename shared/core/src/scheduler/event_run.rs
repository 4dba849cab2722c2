//! Loads that start without waiting for a slot, because claims alone keep them apart.
//!
//! Most are over in a moment, and write one record when they end. One that lasts takes an extra
//! slot, by which it shows as running, can be cancelled, and is missed if it dies.

use std::cell::Cell;

use tracing::Instrument;

use super::{
    Outcome, Request, Run, RunSlot, Scheduler, Trigger, Waiting, Worked, slot::End, step::Done,
};
use crate::{Deadline, Error, ErrorKind, Result, Tally, ingest::Load, model::error::warn_on_error};

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    Unseen,
    /// The write that asks for a slot may have landed.
    Asking,
    HasSlot,
}

struct EventRun<'a> {
    scheduler: &'a Scheduler,
    waiting: Waiting,
    visibility: Cell<Visibility>,
}

impl Scheduler {
    /// Does `work` as a run. One that is cancelled or times out is no error, so its event is not
    /// delivered again; the next scan finds its files.
    pub(super) async fn event_run(
        &self,
        trigger: Trigger,
        deadline: &Deadline,
        work: impl AsyncFnOnce(&Load<'_>, &mut Tally) -> Result<()>,
    ) -> Result<Worked> {
        let waiting = Waiting::new(self, Request::by(trigger));
        let event_run =
            EventRun { scheduler: self, waiting, visibility: Cell::new(Visibility::Unseen) };
        let run = &event_run.waiting.run;
        let deadline = &deadline.part();
        let load = Load::new(&self.loader, run, deadline);
        let mut tally = Tally::default();

        let loading = Box::pin(work(&load, &mut tally).instrument(self.settings.log_span(run)));
        let renew = async || if load.has_begun.get() { event_run.renew().await } else { Ok(None) };
        let (result, stop) = self.supervise(deadline, renew, loading).await;
        // A stop that came after the last commit stopped nothing.
        let stop = stop.filter(|_| result.is_err());
        let result = if stop.is_some() { Ok(()) } else { result };
        let end = if result.is_ok() { End::Whole(stop) } else { End::of_whole(None, deadline) };
        let error = result.as_ref().err().filter(|_| end != End::Interrupted);

        let recorded = match event_run.visibility.get() {
            Visibility::Unseen => event_run.record(tally.clone(), error, end).await,
            Visibility::Asking | Visibility::HasSlot => {
                event_run.end(tally.clone(), error, end).await
            }
        };
        result?;
        Ok(Worked { tally, run: recorded?, ..Worked::default() })
    }
}

impl EventRun<'_> {
    /// Takes or renews an extra slot, and says whether the load is to stop.
    async fn renew(&self) -> Result<Option<Outcome>> {
        let Self { scheduler, waiting, visibility } = self;
        if visibility.get() == Visibility::HasSlot {
            return scheduler.renew_slot(&waiting.run, 1).await;
        }
        let now = scheduler.runtime.now();
        visibility.set(Visibility::Asking);
        if scheduler
            .change_control(|control| control.take_extra_slot(scheduler, waiting, now).is_some())
            .await?
        {
            scheduler.record_start(waiting, waiting.since).await?;
            visibility.set(Visibility::HasSlot);
        } else {
            visibility.set(Visibility::Unseen);
        }
        let mut slot = RunSlot::new(scheduler, waiting.clone(), waiting.since, now);
        slot.check_timeout(scheduler, now);
        Ok(slot.stop)
    }

    async fn end(&self, tally: Tally, error: Option<&Error>, end: End) -> Result<Option<Run>> {
        let Self { scheduler, waiting, visibility } = self;
        if visibility.get() == Visibility::Asking {
            scheduler.record_start(waiting, waiting.since).await?;
        }
        let done = Done { tally, error: error.map(Error::to_string) };
        Ok(scheduler.end(&waiting.run, done, end).await?.run)
    }

    /// Enters in the history a load that had no slot, unless it did nothing.
    async fn record(&self, tally: Tally, error: Option<&Error>, end: End) -> Result<Option<Run>> {
        let Self { scheduler, waiting, .. } = self;
        // After a transient fault the event comes again.
        let error = error.filter(|error| !error.is(ErrorKind::Transient)).map(Error::to_string);
        let has_news = tally.files.ingested + tally.files.failed + tally.rows.written > 0
            || !tally.warnings.is_empty();
        let stop = match end {
            End::Whole(Some(outcome)) => Some(outcome),
            _ if !has_news && error.is_none() => return Ok(None),
            End::Interrupted => Some(Outcome::Cancelled),
            End::Whole(None) | End::LastStep => None,
        };

        scheduler.notice_start(&waiting.run).await;
        let run = Run::started(scheduler, waiting, waiting.since);
        let (recorded, registered) = futures::join!(
            scheduler.record_end(run, Done { tally, error }, stop),
            scheduler.registrar.register_table()
        );
        warn_on_error("update the catalog", registered);
        recorded.map(Some)
    }
}
