//! Doing a command that is about one table for each table of a family, or of a config.

use lakemark_backends::Project;
use lakemark_core::{Error, Job, Result, Surveyed};
use serde_json::{Value, json};

use crate::{
    args::Consent,
    context::{Context, one_job},
    terminal::{count, lines},
};

/// Which jobs of a family a command is for.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// The members that have been found.
    Known,
    /// Those, and the family itself.
    WithFamily,
    /// A member for each table that the source has now.
    InSource,
}

/// The job that a command names.
pub(super) struct Subject<'a> {
    pub(super) context: &'a Context,
    pub(super) project: Project,
    pub(super) job: Job,
}

/// What a command has answered for some members.
#[derive(Default)]
struct Answers {
    values: Vec<Value>,
    /// Each text, with the jobs that gave it.
    texts: Vec<(String, Vec<String>)>,
    /// The jobs for which not all was well, each with the error if there was one.
    failed: Vec<(String, Option<Error>)>,
}

impl<'a> Subject<'a> {
    pub(super) async fn named(context: &'a Context, name: Option<String>) -> Result<Self> {
        let project = context.project()?;
        let job = one_job(&project, name.as_deref()).await?;
        Ok(Self { context, project, job })
    }

    /// As [`Self::each`], but without a name for every job that has a table.
    pub(super) async fn each_or_all(
        context: &'a Context,
        name: Option<String>,
        reach: Reach,
        command: impl AsyncFn(&Job) -> Result<bool>,
    ) -> Result<bool> {
        let project = context.project()?;
        if name.is_some() || project.jobs.len() < 2 {
            let job = one_job(&project, name.as_deref()).await?;
            return Self { context, project, job }.each(reach, command).await;
        }
        let has_tables = |job: &Job| job.settings().has_table() || job.settings().is_family();
        let jobs: Vec<_> = project.jobs.into_iter().filter(has_tables).collect();
        let of_job = async |job: &Job| {
            for_tables(context, job, reach, Consent::GIVEN, async |job, _| command(job).await).await
        };
        let answers = gather(context, &jobs, of_job).await?;
        context.answer(&answers.report("jobs"), |_| answers.text())?;
        Ok(answers.failed.is_empty())
    }

    /// Does `command` for the job, or if that is a family for each of its members. A fault of one
    /// stops no other. Says whether all was well.
    pub(super) async fn each(
        &self,
        reach: Reach,
        command: impl AsyncFn(&Job) -> Result<bool>,
    ) -> Result<bool> {
        self.each_with(reach, Consent::GIVEN, async |job, _| command(job).await).await
    }

    /// As [`Self::each`], for a command that asks first. For a family it asks once.
    pub(super) async fn each_with(
        &self,
        reach: Reach,
        consent: Consent,
        command: impl AsyncFn(&Job, Consent) -> Result<bool>,
    ) -> Result<bool> {
        for_tables(self.context, &self.job, reach, consent, command).await
    }
}

async fn for_tables(
    context: &Context,
    family: &Job,
    reach: Reach,
    mut consent: Consent,
    command: impl AsyncFn(&Job, Consent) -> Result<bool>,
) -> Result<bool> {
    if !family.settings().is_family() {
        return command(family, consent).await;
    }
    let Surveyed { members, refused } = match reach {
        Reach::InSource => family.survey().await?,
        Reach::Known | Reach::WithFamily => {
            let own = matches!(reach, Reach::WithFamily).then(|| family.clone());
            let members = own.into_iter().chain(family.members().await?).collect();
            Surveyed { members, refused: Vec::new() }
        }
    };
    if members.is_empty() && refused.is_empty() {
        let name = family.name();
        return Err(Error::blocked(format!(
            "the family {name:?} has no tables yet. `lakemark run {name}` looks for them"
        )));
    }

    if !consent.dry_run && !consent.yes {
        let dry = Consent { dry_run: true, ..consent };
        let plan = gather(context, &members, async |job| command(job, dry).await).await?;
        plan.text().lines().for_each(|line| tracing::info!("{line}"));
        let tables = count(members.len() as u64, "table");
        context.confirm(&format!("This is for {tables} of the family {}", family.name()))?;
        consent.yes = true;
    }
    let mut answers = gather(context, &members, async |job| command(job, consent).await).await?;
    answers.failed.extend(refused.into_iter().map(|(table, error)| (table, Some(error))));
    context.answer_about(family, &answers.report("members"), |_| answers.text())?;
    Ok(answers.failed.is_empty())
}

async fn gather(
    context: &Context,
    jobs: &[Job],
    command: impl AsyncFn(&Job) -> Result<bool>,
) -> Result<Answers> {
    let mut all = Answers::default();
    for job in jobs {
        context.check_interrupt()?;
        let (outcome, answers) = context.keeping_answers(Box::pin(command(job))).await;
        let name = job.name().to_owned();
        for (mut value, text) in answers {
            value["job"] = job.name().into();
            all.values.push(value);
            match all.texts.iter_mut().find(|(known, _)| *known == text) {
                Some((_, jobs)) => jobs.push(name.clone()),
                None => all.texts.push((text, vec![name.clone()])),
            }
        }
        if !matches!(outcome, Ok(true)) {
            all.failed.push((name, outcome.err()));
        }
    }
    Ok(all)
}

impl Answers {
    /// Logs the errors, and returns the JSON, which has the answers under `key`.
    fn report(&self, key: &str) -> Value {
        for (name, error) in &self.failed {
            error.iter().for_each(|error| tracing::error!("{name}: {error}"));
        }
        let failure = |(job, error): &(String, Option<Error>)| {
            let error = error.as_ref().map(Error::to_string);
            json!({"job": job, "error": error})
        };
        json!({key: self.values, "failed": self.failed.iter().map(failure).collect::<Vec<_>>()})
    }

    /// What many members say alike is said once.
    fn text(&self) -> String {
        const NAMES_SHOWN: usize = 3;
        let block = |(text, jobs): &(String, Vec<String>)| {
            let (shown, rest) = jobs.split_at(jobs.len().min(NAMES_SHOWN));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            let gap = if text.contains('\n') { "\n" } else { " " };
            format!("{}{more}:{gap}{text}", lines([shown.join(", ")]))
        };
        self.texts.iter().map(block).collect::<Vec<_>>().join("\n")
    }
}
