//! The `tick` function.

use futures::future::join_all;
use lakemark_core::{Error, Job, Request, Result, Run, config::BookmarkMode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    invocation::{Invocation, blame},
    metrics::WAL_HELD,
};

/// An event that names a job means that job, now.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RunNow {
    job: String,
    bookmark: Option<BookmarkMode>,
    #[serde(default)]
    prefix: String,
}

pub(crate) async fn handle(invocation: &Invocation<'_>, payload: Value) -> Result<Value> {
    let runs = if payload.get("job").is_some() {
        let event = serde_json::from_value(payload)
            .map_err(|cause| Error::config(format!("the event is malformed: {cause}")))?;
        run_now(invocation, event).await?
    } else {
        fire_due(invocation).await?
    };
    Ok(json!({"runs": runs}))
}

/// Returns the runs that ended, and the requested one whatever has become of it.
async fn run_now(invocation: &Invocation<'_>, event: RunNow) -> Result<Vec<Run>> {
    let job = invocation.project.job(&event.job).await?;
    let request = Request { bookmark: event.bookmark, prefix: event.prefix, ..Request::default() };
    let id = job.request(request).await?.run_id;

    let mut runs = Vec::new();
    invocation.drive(job.start_waiting().await?.next, &mut runs).await?;
    if runs.iter().all(|run| run.run_id != id) {
        runs.push(job.find_run(&id).await?);
    }
    job.deliver_notifications().await?;
    Ok(runs)
}

/// No job's fault keeps another from its turn. The first is the invocation's error.
async fn fire_due(invocation: &Invocation<'_>) -> Result<Vec<Run>> {
    let Invocation { project, deadline, metrics } = invocation;
    let mut outcome = Ok(());
    metrics.add("Ticks", 1);

    let mut work = Vec::new();
    let tick = async |job: &Job| job.tick(deadline).await.map_err(blame(job));
    for ticked in join_all(project.jobs.iter().map(tick)).await {
        match ticked {
            Ok(worked) => {
                metrics.count(&worked);
                metrics.add("HeldFiles", worked.held_by_members as u64);
                work.extend(worked.next);
            }
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    // Before the runs, which may take all the time there is.
    let with_slots = project.jobs.iter().filter(|job| job.settings().has_slot());
    for slot in
        join_all(with_slots.map(async |job| job.slot(deadline).await.map_err(blame(job)))).await
    {
        outcome = outcome.and(slot.map(|slot| metrics.raise(WAL_HELD, slot.held_bytes)));
    }

    let mut runs = Vec::new();
    outcome = outcome.and(invocation.drive(work, &mut runs).await);

    let report = async |job: &Job| {
        let (delivered, held) = futures::join!(job.deliver_notifications(), job.count_held());
        metrics.add("HeldFiles", held.map_err(blame(job))? as u64);
        delivered.map_err(blame(job))
    };
    join_all(project.jobs.iter().map(report)).await.into_iter().fold(outcome, Result::and)?;
    Ok(runs)
}
