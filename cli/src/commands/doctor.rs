//! `check`, `doctor` and `redrive`.

use lakemark_backends::{Finding, Project, Sqs, follow_events};
use lakemark_core::{Error, Job, Result, Surveyed};
use serde::Serialize;
use serde_json::json;

use crate::{
    context::Context,
    terminal::{count, lines, table, time},
};

const NEXT_RUNS_SHOWN: usize = 3;
const NO_QUEUE: &str =
    "no queue is configured. Set `queue_url` or LAKEMARK_QUEUE_URL to the stack's QueueUrl output";

pub(super) async fn check(context: &Context, job: Option<&str>) -> Result<()> {
    let project = context.project()?;

    let mut jobs = Vec::new();
    let mut words = Vec::new();
    for job in project.select(job).await? {
        let triggers = job.triggers();
        let next_runs = job.next_slots(NEXT_RUNS_SHOWN);
        words.push(format!("{}: {}", job.name(), triggers.join("; ")));
        words.extend(next_runs.iter().map(|slot| format!("  next: {}", time(Some(*slot)))));
        let keys = job.settings().resolved();
        words.extend(keys.iter().map(|(key, value)| format!("  {key} = {value}")));
        let resolved = serde_json::to_value(keys).map_err(Error::bug)?;
        jobs.push(json!({
            "job": job.name(),
            "triggers": triggers,
            "next_runs": next_runs,
            "resolved": resolved,
        }));
    }
    words.push(format!("the config is sound: {}", count(jobs.len() as u64, "job")));

    context.answer(&json!({"ok": true, "state": project.state, "jobs": jobs}), |_| lines(words))
}

/// One line of `doctor`'s answer.
#[derive(Serialize)]
struct Check {
    job: Option<String>,
    check: &'static str,
    ok: bool,
    /// What is wrong, and how to mend it.
    problem: Option<String>,
    /// Why it could not be told whether all is well.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
    /// The statements that mend it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sql: Vec<String>,
}

impl Check {
    fn new(job: Option<&str>, check: &'static str, outcome: Result<()>) -> Self {
        Self {
            job: job.map(str::to_owned),
            check,
            ok: outcome.is_ok(),
            sql: outcome.as_ref().err().map_or(Vec::new(), |error| error.sql().to_vec()),
            problem: outcome.err().map(|error| error.to_string()),
            warning: None,
        }
    }

    fn of_step(job: &str, check: &'static str, outcome: Result<Finding>) -> Self {
        let warning = match &outcome {
            Ok(Finding::Unknown(why)) => Some(why.clone()),
            _ => None,
        };
        Self { warning, ..Self::new(Some(job), check, outcome.map(drop)) }
    }

    fn row(&self) -> Vec<String> {
        let (verdict, words) = match (&self.problem, &self.warning) {
            (Some(problem), _) => ("FAILED", problem.as_str()),
            (None, Some(warning)) => ("unknown", warning.as_str()),
            (None, None) => ("ok", ""),
        };
        vec![
            verdict.to_owned(),
            self.job.clone().unwrap_or_default(),
            self.check.to_owned(),
            words.to_owned(),
        ]
    }
}

pub(super) async fn doctor(context: &Context, job: Option<&str>) -> Result<bool> {
    let project = context.project()?;
    let jobs = project.select(job).await?;

    let mut checks = vec![Check::new(None, "config", Ok(()))];
    if needs_aws(&project, &jobs) {
        checks.push(Check::new(None, "credentials", project.aws.check_credentials().await));
    }
    for job in &jobs {
        checks.extend(check_job(job).await);
        if let Some(source) = job.settings().source_folder()
            && is_in_s3(&project, source)
            && job.settings().loads_on_arrival()
        {
            let steps = follow_events(&project.aws, source, project.queue.as_deref()).await;
            checks.extend(steps.into_iter().map(|(step, it)| Check::of_step(job.name(), step, it)));
        }
    }
    if let Some(queue) = &project.queue {
        checks.push(Check::new(None, "dead letters", check_dead_letters(queue).await));
    }

    let ok = checks.iter().all(|check| check.ok);
    let answer = json!({"ok": ok, "checks": checks});
    let mut words = table(&[], checks.iter().map(Check::row));
    let sql: Vec<_> = checks.iter().flat_map(|check| &check.sql).collect();
    if !sql.is_empty() {
        words += &format!("\n\nThe database still needs:\n{}", lines(sql));
    }
    context.answer(&answer, |_| words)?;
    Ok(ok)
}

/// Of a family's members, only the checks that fail are listed.
async fn check_job(job: &Job) -> Vec<Check> {
    let own = async |job: &Job| {
        let checks = job.checks().await.into_iter();
        checks
            .map(|(check, outcome)| Check::new(Some(job.name()), check, outcome))
            .collect::<Vec<_>>()
    };
    let (mut checks, mut tables) = (own(job).await, vec![job.clone()]);
    if job.settings().is_family() {
        let surveyed = job.survey().await;
        checks.push(Check::new(
            Some(job.name()),
            "tables",
            surveyed.as_ref().map(drop).map_err(Error::clone),
        ));
        let Ok(Surveyed { members, refused }) = surveyed else { return checks };
        for (table, error) in refused {
            checks.push(Check::new(
                Some(job.name()),
                "tables",
                Err(error.about(format_args!("table {table}"))),
            ));
        }
        for member in &members {
            checks.extend(own(member).await);
        }
        tables = members;
    }
    if job.settings().log().is_some() {
        let of_log = job.log_checks(&tables).await.into_iter();
        checks.extend(of_log.map(|(name, check, outcome)| Check::new(Some(&name), check, outcome)));
    }
    checks.retain(|check| !check.ok || check.job.as_deref() == Some(job.name()));
    checks
}

/// Whether `location` is in a real bucket, and not in a folder that stands in for one.
fn is_in_s3(project: &Project, location: &str) -> bool {
    location.starts_with("s3://") && project.local_folder(location).is_none()
}

fn needs_aws(project: &Project, jobs: &[Job]) -> bool {
    let mut locations = jobs
        .iter()
        .flat_map(|job| [job.settings().source_folder(), job.settings().target()])
        .flatten();
    project.state.starts_with("dynamodb://")
        || jobs.iter().any(|job| job.settings().is_managed())
        || locations.any(|location| is_in_s3(project, location))
}

async fn check_dead_letters(queue: &Sqs) -> Result<()> {
    match queue.redrive(true).await? {
        0 => Ok(()),
        dead => Err(Error::blocked(format!(
            "{} could not be handled. Mend the cause, which is in ingest's log, and run `lakemark \
             redrive`",
            count(dead, "message")
        ))),
    }
}

pub(super) async fn redrive(context: &Context, dry_run: bool) -> Result<()> {
    let queue = context.project()?.queue.ok_or_else(|| Error::config(NO_QUEUE))?;
    let moved = queue.redrive(dry_run).await?;
    context.answer(&json!({"dry_run": dry_run, "messages": moved}), |_| {
        format!(
            "{} {} back into the queue",
            if dry_run { "would move" } else { "moved" },
            count(moved, "dead letter")
        )
    })
}
