//! A family's own run.

use std::cell::RefCell;

use futures::{StreamExt, stream};

use super::{CONCURRENT_MEMBERS, Members, Scheduler};
use crate::{
    Error, Outcome, Request, Result, Tally, Trigger,
    ingest::{Capture, Load, Update},
    model::{
        Reached,
        error::{some_of, warn_on_error},
    },
    scheduler::step::Stepper,
};

/// The run's error gives the causes of this many failures, and only the names of the rest.
const CAUSES_SHOWN: usize = 3;

/// What the members have done in one step of their family's run.
#[derive(Default)]
struct Results {
    tally: Tally,
    /// Each member's name, or a table's if it has no job, and the cause.
    failures: Vec<(String, String)>,
}

impl Results {
    fn fail(&mut self, name: String, cause: String) {
        if self.failures.iter().all(|(known, _)| *known != name) {
            tracing::debug!("{name}: {cause}");
            self.failures.push((name, cause));
        }
    }

    fn error(&self, family: &str, tables: usize) -> Option<Error> {
        let (first, rest) = self.failures.split_at(CAUSES_SHOWN.min(self.failures.len()));
        let mut causes: Vec<_> = first.iter().map(|(name, why)| format!("{name}: {why}")).collect();
        if !rest.is_empty() {
            let names = some_of(rest.iter().map(|(name, _)| name));
            causes.push(format!("`lakemark doctor {family}` and `status` tell of {names}"));
        }
        let count = self.failures.len();
        let message = format!("{count} of {tables} table(s) failed. {}", causes.join(". "));
        (count > 0).then(|| Error::blocked(message))
    }
}

impl Stepper<'_> {
    /// Finds the tables, and has them loaded. One that fails stops no other, and is in the error
    /// that this returns beside how far it has come.
    pub(in crate::scheduler) async fn run_family(
        &self,
        members: &Members,
        stalls: &mut u32,
        tally: &mut Tally,
    ) -> Result<(Reached, Option<Error>)> {
        let mut survey = members.survey().await?;
        let found = members.record(&mut survey).await?;
        survey.warnings.into_iter().for_each(|warning| tally.warn(warning));
        let count = found.len() + survey.refused.len();
        let results = RefCell::new(Results::default());
        for (table, error) in survey.refused {
            results.borrow_mut().fail(format!("table {table}"), error.to_string());
        }

        let settings = &self.scheduler.settings;
        let is_manual = self.step.request.trigger == Trigger::Manual;
        // The others have triggers of their own.
        let due = found.iter().filter(|(_, is_new)| is_manual || *is_new).map(|(member, _)| member);
        let mut reached = Ok(Reached::End);
        if settings.has_slot() {
            let all: Vec<_> = found.iter().map(|(member, _)| member).collect();
            reached = self.capture_all(&all, stalls, &results).await;
        } else if is_manual && !self.has_queue() {
            for member in due.take_while(|_| !self.deadline.is_cancelled()) {
                self.run_member(member, &results).await;
            }
        } else {
            let start = |member| self.start_member(member, &results);
            stream::iter(due).for_each_concurrent(CONCURRENT_MEMBERS, start).await;
        }

        let results = results.into_inner();
        let error = results.error(&settings.name, count);
        tally.add(results.tally);
        Ok((reached?, error))
    }

    async fn run_member(&self, member: &Scheduler, results: &RefCell<Results>) {
        let run = Box::pin(member.run(self.step.request.clone(), self.deadline)).await;
        warn_on_error("deliver notifications", member.outbox.deliver_notifications().await);
        let mut results = results.borrow_mut();
        let cause = match run {
            Ok(run) => {
                let has_ended = matches!(run.outcome, Outcome::Succeeded | Outcome::Failed);
                let cause = run.error.clone().or_else(|| (!has_ended).then(|| run.summary()));
                results.tally.add(run.tally);
                cause
            }
            Err(error) => Some(error.to_string()),
        };
        cause.into_iter().for_each(|cause| results.fail(member.settings.name.clone(), cause));
    }

    /// Leaves the member's run to the queue, or else to the next tick.
    async fn start_member(&self, member: &Scheduler, results: &RefCell<Results>) {
        let start = async {
            let request = &self.step.request;
            // A first tick reconciles such a member anyway.
            if request.trigger != Trigger::Manual && member.settings.triggers.reconcile.is_some() {
                return Ok(());
            }
            member.request(Request { attempt: 0, ..request.clone() }).await?;
            if self.has_queue() { member.start_waiting().await.map(drop) } else { Ok(()) }
        };
        if let Err(error) = start.await {
            results.borrow_mut().fail(member.settings.name.clone(), error.to_string());
        }
    }

    async fn capture_all(
        &self,
        members: &[&Scheduler],
        stalls: &mut u32,
        results: &RefCell<Results>,
    ) -> Result<Reached> {
        let trigger = self.step.request.trigger;
        let apply = async |index: usize, update: &Update<'_>| {
            let member = members[index];
            let load = async |load: &Load<'_>, tally: &mut Tally| {
                if trigger != Trigger::Manual && member.control().await?.suspended {
                    return Ok(());
                }
                update.apply(load, tally).await
            };
            let worked = member.event_run(trigger, self.deadline, load).await;
            if !self.has_queue() {
                warn_on_error("deliver notifications", member.outbox.deliver_notifications().await);
            }
            match &worked {
                Ok(worked) => results.borrow_mut().tally.add(worked.tally.clone()),
                Err(error) => {
                    results.borrow_mut().fail(member.settings.name.clone(), error.to_string())
                }
            }
            worked.is_ok()
        };
        let loaders: Vec<_> = members.iter().map(|member| &member.loader).collect();
        let capture = Capture::connect(&self.scheduler.loader, self.deadline).await?;
        capture.run(&loaders, false, stalls, apply).await
    }
}
