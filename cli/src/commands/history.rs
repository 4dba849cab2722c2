//! `status` and `runs`.

use futures::future::try_join_all;
use lakemark_backends::Sqs;
use lakemark_core::{
    Job, Result, Run,
    inspect::{HeldList, Status},
    ports::Time,
};
use serde::Serialize;
use serde_json::json;

use super::overview::{Overview, needs_attention};
use crate::{
    context::Context,
    terminal::{self, age, count, lines, name, table, time},
};

const STATUS_HEADER: [&str; 7] =
    ["job", "last run", "next run", "last rows", "running", "queued", "held"];
const RUNS_HEADER: [&str; 8] =
    ["run", "trigger", "outcome", "started", "took", "files", "failed", "rows"];
/// A run that took less is given in tenths of a second.
const SHORT_RUN_SECONDS: f64 = 120.0;

/// About how many messages the work queue has, and its dead-letter queue if there is one.
#[derive(Serialize)]
struct Depths {
    messages: u64,
    dead_letters: Option<u64>,
}

async fn depths(queue: &Sqs) -> Result<Depths> {
    let dead_letters = match queue.dead_letters().await? {
        Some(dead) => Some(dead.depth().await?),
        None => None,
    };
    Ok(Depths { messages: queue.depth().await?, dead_letters })
}

pub(super) async fn status(
    context: &Context,
    job: Option<&str>,
    brief: bool,
    all: bool,
) -> Result<()> {
    let project = context.project()?;
    let list = if context.global.json && !brief { HeldList::All } else { HeldList::First };
    let jobs = project.select(job).await?.into_iter();
    let overviews = try_join_all(jobs.map(|job| Overview::of(job, list))).await?;
    let queue = match &project.queue {
        Some(queue) => Some(depths(queue).await?),
        None => None,
    };

    let now = project.ports.clock.now();
    let (mut rows, mut shown, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for overview in &overviews {
        let (name, tables) = (overview.job.name(), overview.members.len());
        let mut total = overview.total();
        if overview.job.settings().is_family() {
            total.job = format!("{name} ({})", count(tables as u64, "table"));
        }
        rows.push(status_row(&total, now));
        shown.push(overview.status.clone());

        let members = if all { &overview.members } else { overview.notable() };
        rows.extend(members.iter().map(|(_, status)| status_row(status, now)));
        shown.extend(members.iter().map(|(_, status)| status.clone()));
        if members.len() < tables {
            let rest = &overview.members[members.len()..];
            let troubled = rest.iter().filter(|(_, status)| needs_attention(status)).count();
            notes.push(format!(
                "{name}: {} not listed, of which {troubled} need attention; --all lists them",
                count(rest.len() as u64, "table")
            ));
        }
        notes.extend(overview.slot_notes());
    }
    notes.extend(status_notes(&shown, queue.as_ref()));
    let jobs: Vec<_> = overviews.iter().flat_map(Overview::json).collect();
    context.answer(&json!({"jobs": jobs, "queue": queue}), |_| {
        format!("{}\n{}", table(&STATUS_HEADER, rows), lines(notes)).trim_end().to_owned()
    })
}

fn status_row(status: &Status, now: Time) -> Vec<String> {
    let last_run = match &status.last_run {
        Some(run) => format!("{} {}", name(&run.outcome), age(run.finished_at, now)),
        None => "never".to_owned(),
    };
    let next_run = if status.suspended { "suspended".to_owned() } else { time(status.next_run) };
    let stale = if status.stale { " (stale)" } else { "" };
    vec![
        status.job.clone(),
        last_run,
        next_run,
        age(status.loaded_at, now) + stale,
        status.running.len().to_string(),
        status.queued.len().to_string(),
        status.held_count.to_string(),
    ]
}

/// The lines below the overview: errors, broken rules, held files and the queue.
fn status_notes(statuses: &[Status], queue: Option<&Depths>) -> Vec<String> {
    let errors = statuses.iter().filter_map(|status| {
        Some(format!("{}: {}", status.job, status.last_run.as_ref()?.error.as_ref()?))
    });
    let rules = statuses.iter().filter_map(|status| {
        Some(format!(
            "{}: in the last run, {}",
            status.job,
            status.last_run.as_ref()?.broken_rules()?
        ))
    });
    let held = statuses.iter().flat_map(|status| {
        let listed = status.held.iter().map(|held| format!("held: {}: {}", held.file, held.reason));
        listed.chain(unlisted_holds(status).map(|words| format!("held: {words}")))
    });
    let depths = queue.map(|queue| {
        let dead_letters = count(queue.dead_letters.unwrap_or(0), "dead letter");
        format!("queue: {}, {dead_letters}", count(queue.messages, "message"))
    });
    let outdated = statuses.iter().filter(|status| status.outdated_rows > 0).map(|status| {
 format!("{0}: {1} loaded under other options than today's; `lakemark reload {0} --outdated` reads \
      them again", status.job, count(status.outdated_rows, "row"))
});
    errors.chain(rules).chain(outdated).chain(held).chain(depths).collect()
}

/// Says how to see the held files that `status` leaves out, if there are any.
fn unlisted_holds(status: &Status) -> Option<String> {
    let more = status.held_count - status.held.len();
    (more > 0).then(|| {
        format!("{more} more at the last scan; `lakemark status {} --json` lists all", status.job)
    })
}

/// How long `run` took, or a dash if it has not ended.
pub(super) fn duration(run: &Run) -> String {
    let (Some(start), Some(end)) = (run.started_at, run.finished_at) else { return "-".to_owned() };
    let seconds = (end - start).as_seconds_f64();
    if seconds < SHORT_RUN_SECONDS {
        format!("{seconds:.1}s")
    } else {
        terminal::span(seconds as i64)
    }
}

pub(super) async fn runs(
    context: &Context,
    job: &Job,
    id: Option<&str>,
    limit: usize,
) -> Result<()> {
    if let Some(id) = id {
        return context.answer(&job.find_run(id).await?, detail);
    }

    let runs = job.runs(limit).await?;
    context.answer_about(job, &json!({"runs": runs}), |_| {
        table(&RUNS_HEADER, runs.iter().map(run_row))
    })
}

fn run_row(run: &Run) -> Vec<String> {
    vec![
        run.run_id.clone(),
        name(&run.trigger),
        name(&run.outcome),
        time(run.started_at),
        duration(run),
        run.tally.files.ingested.to_string(),
        run.tally.files.failed.to_string(),
        run.tally.rows.written.to_string(),
    ]
}

fn detail(run: &Run) -> String {
    let facts = [
        ("trigger", name(&run.trigger)),
        ("attempt", run.attempt.to_string()),
        ("bookmark", name(&run.bookmark)),
        ("requested", time(Some(run.requested_at))),
        ("started", time(run.started_at)),
        ("took", duration(run)),
        ("read", terminal::bytes(run.tally.bytes)),
    ];
    let failures = run
        .tally
        .failures
        .iter()
        .map(|failure| ("failed", format!("{}: {}", failure.file, failure.reason)));
    let inputs = run
        .tally
        .inputs
        .iter()
        .map(|(table, version)| ("input", format!("{table}, version {version}")));
    let widened = run.tally.widened.iter().map(|change| ("widened", change.clone()));
    let errors = run.error.iter().map(|error| ("error", error.clone()));
    let warnings = run.tally.warnings.iter().map(|warning| ("warning", warning.clone()));

    let rows = facts
        .into_iter()
        .chain(inputs)
        .chain(widened)
        .chain(errors)
        .chain(failures)
        .chain(warnings)
        .map(|(label, value)| vec![label.to_owned(), value]);
    format!("{}\n{}", run.summary(), table(&[], rows))
}
