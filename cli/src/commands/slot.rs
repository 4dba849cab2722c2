//! `slot` and `recopy`.

use lakemark_core::{Deadline, Job, Result, Run, SlotReport};
use serde_json::json;

use super::{
    family::Subject,
    run::{run_here, verdict},
};
use crate::{
    args::Consent,
    terminal::{bytes, lines},
};

/// How many of the tables that hold a slot back are named.
const TABLES_SHOWN: usize = 5;

/// The slot in a line, and its problem in another.
pub(super) fn describe(job: &Job, slot: &SlotReport) -> Vec<String> {
    let behind = match &slot.held_by[..slot.held_by.len().min(TABLES_SHOWN)] {
        [] => String::new(),
        tables => format!(", for the sake of {}", tables.join(", ")),
    };
    let state = match slot.exists {
        true => format!("holds {} of WAL{behind}", bytes(slot.held_bytes)),
        false => "does not exist".to_owned(),
    };
    let problem = slot.problem.iter().map(|problem| format!("{}: {problem}", job.name()));
    [format!("{}: the slot {} {state}", job.name(), slot.name)].into_iter().chain(problem).collect()
}

pub(super) async fn slot(subject: &Subject<'_>, drop: bool, consent: Consent) -> Result<bool> {
    let Subject { context, job, .. } = subject;
    let slot = job.slot(&Deadline::default()).await?;
    if !drop {
        context.answer_about(job, &slot, |slot| lines(describe(job, slot)))?;
        return Ok(slot.problem.is_none());
    }

    let owner = job.settings().family().unwrap_or(job.name());
    let effect = format!(
        "the slot {}, which frees {} of WAL and stops job {owner} until `lakemark recopy {owner}`",
        slot.name,
        bytes(slot.held_bytes)
    );
    if !consent.dry_run {
        if !consent.yes {
            context.confirm(&format!("This would drop {effect}"))?;
        }
        job.drop_slot(context.start_writing()).await?;
    }
    let answer =
        json!({"dry_run": consent.dry_run, "name": slot.name, "held_bytes": slot.held_bytes});
    let verb = if consent.dry_run { "would drop" } else { "dropped" };
    context.answer_about(job, &answer, |_| format!("{verb} {effect}")).map(|()| true)
}

pub(super) async fn recopy(subject: &Subject<'_>, consent: Consent) -> Result<bool> {
    let Subject { context, job, .. } = subject;
    let slot = job.slot(&Deadline::default()).await?;
    let makes_slot = job.settings().has_slot() && (slot.problem.is_some() || !slot.exists);
    let first =
        if makes_slot { format!("make the slot {} anew, and ", slot.name) } else { String::new() };
    let plan = format!("would {first}copy the rows of {} from the database again", job.name());
    if consent.dry_run {
        let answer = json!({"dry_run": true, "makes_slot": makes_slot});
        return context.answer_about(job, &answer, |_| lines([plan])).map(|()| true);
    }
    if !consent.yes {
        context.confirm(&format!("This {plan}"))?;
    }
    let request = job.recopy(context.start_writing()).await?;
    let run = run_here(context, job, request).await?;
    context.answer(&run, Run::summary)?;
    verdict(run)
}
