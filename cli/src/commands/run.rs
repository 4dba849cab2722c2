//! `run`, `retry`, `cancel`, `suspend` and `resume`.

use std::collections::BTreeMap;

use lakemark_backends::{Project, Setup};
use lakemark_core::{
    Deadline, Error, Job, Outcome, Request, Result, Run,
    config::{WriteMode, in_dependency_order},
};
use serde_json::json;

use super::{
    family::{Reach, Subject},
    well,
};
use crate::{
    args,
    context::{Context, one_job},
    terminal::{self, bytes, count},
};

pub(super) async fn run(context: &Context, args: args::Run) -> Result<bool> {
    let project =
        context.project_with(&Setup { uses_queue: args.remote, ..context.setup.clone() })?;

    // With --source, the target is the job's own, and not one for this run only.
    let target =
        if context.global.source.is_none() { context.global.target.as_deref() } else { None };
    let request = Request {
        bookmark: args.bookmark,
        write_mode: args.write_mode,
        prefix: args.prefix,
        everything: args.reconcile,
        from: args.from,
        to: args.to,
        target: target.map(Project::locate_folder),
        max_files: args.max_files,
        max_bytes: args.max_bytes.map(|size| size.0),
        ..Request::default()
    };
    // Options for one run are about one job, so they need its name.
    let is_routine = request == Request::default() && !args.dry_run && !args.remote;
    if args.job.is_none() && project.jobs.len() > 1 && is_routine {
        return run_all(context, &project).await;
    }
    let subject = Subject { context, job: one_job(&project, args.job.as_deref()).await?, project };
    if args.dry_run {
        let plan = async |job: &Job| well(dry_run(context, job, &request).await);
        return subject.each(Reach::InSource, plan).await;
    }
    let job = &subject.job;

    let replaces_rows =
        matches!(request.write_mode, Some(WriteMode::Overwrite | WriteMode::OverwritePartitions));
    if replaces_rows && !args.yes {
        context.confirm(&format!(
            "This run replaces rows that are in the table of job {}",
            job.name()
        ))?;
    }

    if args.remote {
        return run_remotely(context, job, request).await;
    }
    let run = run_here(context, job, request).await?;
    context.answer(&run, Run::summary)?;
    verdict(run)
}

/// Runs each job after those that it depends on, unless one of those could not finish.
async fn run_all(context: &Context, project: &Project) -> Result<bool> {
    let settings: Vec<_> = project.jobs.iter().map(Job::settings).collect();
    let (mut runs, mut unfinished) = (Vec::new(), Vec::<&Job>::new());
    for job in in_dependency_order(&settings).into_iter().map(|index| &project.jobs[index]) {
        let awaited = unfinished.iter().find(|other| job.settings().depends_on(other.settings()));
        let problem = match awaited {
            _ if !job.settings().has_table() && !job.settings().is_family() => continue,
            Some(other) => {
                Some(format!("it was not run, since job {:?} did not finish", other.name()))
            }
            None => match run_here(context, job, Request::default()).await {
                Ok(run) => {
                    runs.push(run.clone());
                    let is_stopped = !matches!(run.outcome, Outcome::Succeeded | Outcome::Failed);
                    let stop = is_stopped.then(|| run.summary());
                    verdict(run).err().map(|error| error.to_string()).or(stop)
                }
                Err(error) => Some(error.to_string()),
            },
        };
        if let Some(problem) = problem {
            tracing::error!("job {:?}: {problem}", job.name());
            unfinished.push(job);
        }
        context.start_writing().check_cancelled()?;
    }

    let names: Vec<_> = unfinished.iter().map(|job| job.name()).collect();
    context.answer(&json!({"runs": runs, "unfinished": names}), |_| {
        terminal::lines(runs.iter().map(|run| format!("{}: {}", run.job, run.summary())))
    })?;
    Ok(unfinished.is_empty() && runs.iter().all(|run| run.outcome == Outcome::Succeeded))
}

/// Hands the run to the deployed stack, and says whether it was queued.
async fn run_remotely(context: &Context, job: &Job, request: Request) -> Result<bool> {
    let run = job.request_remotely(request).await?;
    context.answer(&run, |run| {
        format!(
            "run {} is {}; follow it with `lakemark runs {} {}`",
            run.run_id,
            terminal::name(&run.outcome),
            run.job,
            run.run_id
        )
    })?;
    Ok(run.outcome == Outcome::Queued)
}

/// Does the run in this process, and then delivers its notifications.
pub(super) async fn run_here(context: &Context, job: &Job, request: Request) -> Result<Run> {
    let run =
        terminal::with_progress(job.progress(), job.run(request, context.start_writing())).await;
    if let Err(error) = job.deliver_notifications().await {
        tracing::warn!("notifications are left for the next run: {error}");
    }
    run
}

/// Turns a finished run into the command's outcome, and so into its exit code.
pub(super) fn verdict(run: Run) -> Result<bool> {
    if run.tally.files.held > 0 {
        tracing::warn!(
            "{} still held; `lakemark status {}` says why",
            count(run.tally.files.held, "file"),
            run.job
        );
    }
    match run.error {
        Some(error) if run.is_misconfigured => Err(Error::config(error)),
        Some(error) => Err(Error::blocked(error)),
        None => Ok(run.outcome == Outcome::Succeeded),
    }
}

async fn dry_run(context: &Context, job: &Job, request: &Request) -> Result<()> {
    let files = job.plan(request, &Deadline::new(None)).await?;
    let total: u64 = files.iter().map(|(_, size)| size).sum();

    let listed: Vec<_> =
        files.iter().map(|(file, size)| json!({"file": file, "size": size})).collect();
    let answer = json!({"dry_run": true, "bytes": total, "files": listed});
    let listing = files.iter().map(|(file, size)| format!("{:>10}  {file}", bytes(*size)));
    let summary = format!("would load {} ({})", count(files.len() as u64, "file"), bytes(total));
    context.answer_about(job, &answer, |_| terminal::lines(listing.chain([summary])))
}

pub(super) async fn retry(subject: &Subject<'_>, keys: &[String]) -> Result<bool> {
    let mut by_job = BTreeMap::<_, Vec<_>>::new();
    for key in keys {
        let (job, key) = subject.job.with_file(key).await?;
        by_job.entry(job.name().to_owned()).or_default().push(key);
    }
    let retry = async |job: &Job| match by_job.get(job.name()) {
        None if !keys.is_empty() => Ok(true),
        own => retry_one(subject.context, job, own.map_or(&[], Vec::as_slice)).await,
    };
    subject.each(Reach::Known, retry).await
}

async fn retry_one(context: &Context, job: &Job, keys: &[String]) -> Result<bool> {
    let Some(request) = job.release(keys).await? else {
        context.answer_about(job, &json!({"run_id": null}), |_| "no file is held".to_owned())?;
        return Ok(true);
    };
    let run = run_here(context, job, request).await?;
    context.answer(&run, Run::summary)?;
    verdict(run)
}

/// A run's id is looked for in the named job alone.
pub(super) async fn cancel(subject: &Subject<'_>, run: Option<&str>) -> Result<bool> {
    let cancel = async |job: &Job| well(cancel_one(subject.context, job, run).await);
    if run.is_some() {
        cancel(&subject.job).await
    } else {
        subject.each(Reach::WithFamily, cancel).await
    }
}

async fn cancel_one(context: &Context, job: &Job, run: Option<&str>) -> Result<()> {
    let cancelled = job.cancel(run).await?;
    let words = if cancelled.is_empty() {
        "no run is running or queued".to_owned()
    } else {
        format!("cancelled {}", cancelled.join(", "))
    };
    context.answer_about(job, &json!({"cancelled": cancelled}), |_| words)
}

pub(super) async fn set_suspended(subject: &Subject<'_>, suspended: bool) -> Result<bool> {
    let Subject { context, job, .. } = subject;
    job.set_suspended(suspended).await?;
    for member in job.members().await? {
        member.set_suspended(suspended).await?;
    }
    if suspended && job.settings().log().is_some() {
        tracing::warn!("the database keeps its log for as long as this job is suspended");
    }
    let words = if suspended { "is suspended" } else { "is resumed; the next tick catches up" };
    well(context.answer_about(job, &json!({"suspended": suspended}), |_| {
        terminal::lines([format!("job {} {words}", job.name())])
    }))
}
