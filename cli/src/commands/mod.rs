//! The commands. Each calls the core and renders what comes back, and says whether all was well.

mod change;
mod consent;
mod doctor;
mod family;
mod history;
mod init;
mod look;
mod overview;
mod query;
mod repair;
mod report;
mod run;
mod slot;
mod stack;
mod watch;

use clap::CommandFactory;
use clap_complete::Shell;
use family::{Reach, Subject};
use lakemark_core::{
    Error, Job, Result, RewindTo,
    config::{Config, Instant},
};
use serde_json::json;

use crate::{
    args::{self, Cli, Command},
    context::Context,
    terminal,
};

/// Runs `command`. `false` is a failure that the command has explained itself.
pub(crate) async fn dispatch(command: Command, context: &Context) -> Result<bool> {
    let named = async |job: args::Job| Subject::named(context, job.job).await;
    match command {
        Command::Run(args) => run::run(context, args).await,
        Command::Retry { job, keys } => run::retry(&named(job).await?, &keys).await,
        Command::Cancel { job, run_id } => run::cancel(&named(job).await?, run_id.as_deref()).await,
        Command::Suspend(job) => run::set_suspended(&named(job).await?, true).await,
        Command::Resume(job) => run::set_suspended(&named(job).await?, false).await,
        Command::Slot { job, drop, consent } => slot::slot(&named(job).await?, drop, consent).await,
        Command::Recopy { job, consent } => slot::recopy(&named(job).await?, consent).await,
        Command::Quarantine { job, replay, output } => {
            query::quarantine(&named(job).await?, replay, output).await
        }
        Command::Verify { jobs, mend: true, consent, .. } => {
            let mend = async |job: &Job, consent| repair::mend(context, job, consent).await;
            Subject::named(context, jobs.job).await?.each_with(Reach::Known, consent, mend).await
        }
        Command::Verify { jobs, compare, .. } => {
            let verify = async |job: &Job| look::verify(context, job, compare).await;
            Subject::each_or_all(context, jobs.job, Reach::InSource, verify).await
        }
        Command::Schema { job, changes, consent } if changes != args::ColumnChanges::default() => {
            let changes = change::parse_changes(&changes)?;
            let alter =
                async |job: &Job, consent| change::alter(context, job, &changes, consent).await;
            let subject = named(job).await?;
            change::warn_of_readers(&subject, &changes);
            subject.each_with(Reach::Known, consent, alter).await
        }
        Command::Repartition { job, consent } => {
            let repartition =
                async |job: &Job, consent| change::repartition(context, job, consent).await;
            named(job).await?.each_with(Reach::Known, consent, repartition).await
        }
        Command::Recover { job, force, consent } => {
            let recover =
                async |job: &Job, consent| change::recover(context, job, force, consent).await;
            named(job).await?.each_with(Reach::InSource, consent, recover).await
        }
        Command::Reload(args) => change::reload(context, args).await,
        Command::Erase { job, values, consent } => {
            change::erase(&Subject::named(context, Some(job)).await?, &values, consent).await
        }
        Command::Schema { job, .. } => {
            named(job).await?.each(Reach::Known, async |job| look::schema(context, job).await).await
        }
        Command::Compact { jobs, dry_run } => {
            let compact = async |job: &Job| repair::compact(context, job, dry_run).await;
            Subject::each_or_all(context, jobs.job, Reach::Known, compact).await
        }
        Command::Rewind { to, how } => repair::rewind(context, rewind_point(to)?, how).await,
        Command::Reset(how) => repair::rewind(context, RewindTo::Start, how).await,
        Command::Repair { job, force, consent } => {
            let repair =
                async |job: &Job, consent| repair::repair(context, job, force, consent).await;
            named(job).await?.each_with(Reach::Known, consent, repair).await
        }
        Command::Skip { job, prefix, until, consent } => {
            let until = until.map(|until| until.0);
            let skip = async |job: &Job, consent| {
                repair::skip(context, job, &prefix, until, consent).await
            };
            named(job).await?.each_with(Reach::InSource, consent, skip).await
        }
        Command::Adopt { job, consent } => {
            let adopt = async |job: &Job, consent| repair::adopt(context, job, consent).await;
            named(job).await?.each_with(Reach::InSource, consent, adopt).await
        }
        Command::Unload { job, key, consent } => repair::unload(context, &job, &key, consent).await,
        Command::Preview { file, job, limit } => {
            look::preview(context, &file, job.as_deref(), limit).await
        }
        Command::Show { table, limit } => look::show(context, table, limit).await,
        Command::Explain { job, key } => well(look::explain(context, &job, &key).await),
        Command::Sql { query, output } => well(query::sql(context, &query, output).await),
        Command::Watch { jobs, interval } => {
            well(watch::watch(context, jobs.job.as_deref(), interval).await)
        }
        Command::Status { jobs, brief, all } => {
            well(history::status(context, jobs.job.as_deref(), brief, all).await)
        }
        Command::Runs { job, run_id, limit } => {
            well(history::runs(context, &named(job).await?.job, run_id.as_deref(), limit).await)
        }
        Command::Report { jobs, output } => {
            well(report::report(context, jobs.job.as_deref(), &output).await)
        }
        Command::Init { source } => well(init::init(context, &source).await),
        Command::Check(jobs) => well(doctor::check(context, jobs.job.as_deref()).await),
        Command::Doctor(jobs) => doctor::doctor(context, jobs.job.as_deref()).await,
        Command::Stack(args) => well(stack::stack(context, args)),
        Command::Redrive { dry_run } => well(doctor::redrive(context, dry_run).await),
        Command::ConfigSchema => well(terminal::print(&format!("{:#}", Config::json_schema()))),
        Command::Completions { shell } => well(completions(context, shell)),
    }
}

/// For a command that has no way to fail but an error.
fn well(outcome: Result<()>) -> Result<bool> {
    outcome.map(|()| true)
}

/// What does not look like a time is taken for a run's id.
fn rewind_point(written: String) -> Result<RewindTo> {
    match written.parse::<Instant>() {
        Ok(Instant(time)) => Ok(RewindTo::Time(time)),
        Err(advice) if written.contains([':', '/', ' ']) => Err(Error::config(advice)),
        Err(_) => Ok(RewindTo::Run(written)),
    }
}

fn completions(context: &Context, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "lakemark", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    context.answer(&json!({"script": script}), |_| script)
}
