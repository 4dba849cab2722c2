//! Erasing rows from a job's table, and from the tables that are made from it.

use serde::Serialize;

use crate::{
    Deadline, ErasedTable, Error, Job, Outcome, Request, Result, config::in_dependency_order,
    maintenance::Values, model::error::shell_word,
};

/// What an erasure did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Erased {
    /// The job's own comes first.
    pub tables: Vec<ErasedTable>,
    /// The jobs that read one of those tables and may still have the rows, each with the reason.
    pub not_erased: Vec<NotErased>,
}

/// A job that an erasure has not reached.
#[derive(Clone, Debug, Serialize)]
pub struct NotErased {
    pub job: String,
    pub reason: String,
}

struct Erasing<'a> {
    dry_run: bool,
    deadline: &'a Deadline,
    /// One for each of `done.tables`.
    reached: Vec<&'a Job>,
    /// One for each of `done.not_erased`.
    missed: Vec<&'a Job>,
    done: Erased,
}

/// Erases the rows of `job` that have any of `values`, which are pairs of a column and a value.
/// `jobs` are all those of its config.
pub async fn erase(
    job: &Job,
    jobs: &[Job],
    values: &[(String, String)],
    dry_run: bool,
    deadline: &Deadline,
) -> Result<Erased> {
    let first =
        job.maintenance.erase(&values.iter().cloned().collect(), None, dry_run, deadline).await?;
    let done = Erased { tables: vec![first], not_erased: Vec::new() };
    let mut erasing = Erasing { dry_run, deadline, reached: vec![job], missed: Vec::new(), done };
    let settings: Vec<_> = jobs.iter().map(Job::settings).collect();
    for index in in_dependency_order(&settings) {
        Box::pin(erasing.visit(&jobs[index])).await?;
    }

    // Last, since a follower needs the versions that it has yet to read.
    for (job, table) in erasing.reached.iter().zip(&mut erasing.done.tables).filter(|_| !dry_run) {
        if table.names_folders {
            // The first commit names the files that it removes, so it must become history too.
            job.maintenance.erase(&table.values, None, false, deadline).await?;
        }
        table.out_of_reach.extend(job.maintenance.purge(deadline).await?);
    }
    Ok(erasing.done)
}

impl<'a> Erasing<'a> {
    async fn visit(&mut self, job: &'a Job) -> Result<()> {
        let outcome = if let Some(other) =
            self.missed.iter().find(|it| job.settings().reads(it.settings()))
        {
            Err(Error::blocked(format!(
                "it reads job {:?}, which may still have the rows",
                other.name()
            )))
        } else if self.reached.iter().any(|other| job.settings().reads(other.settings())) {
            self.follow(job).await
        } else {
            return Ok(());
        };
        self.deadline.check_cancelled()?;
        match outcome {
            Ok(Some(table)) => {
                self.reached.push(job);
                self.done.tables.push(table);
            }
            Ok(None) => {}
            Err(error) => {
                self.missed.push(job);
                self.done
                    .not_erased
                    .push(NotErased { job: job.name().to_owned(), reason: error.to_string() });
            }
        }
        Ok(())
    }

    /// `None` if the job has not read a row yet.
    async fn follow(&self, job: &Job) -> Result<Option<ErasedTable>> {
        let (settings, maintenance) = (job.settings(), &job.maintenance);
        if !settings.is_family() && !maintenance.has_read_rows().await? {
            return Ok(None);
        }
        let mut tables = self.reached.iter().zip(&self.done.tables);
        let source =
            tables.find(|(other, _)| settings.copies(other.settings())).map(|(_, table)| table);
        let source = match source.filter(|source| !source.values.is_empty()) {
            Some(source) if maintenance.has_columns_for(&source.values).await? => Some(source),
            _ => None,
        };
        // A column of the same name may mean anything in the result of a query.
        let joins = self.reached.iter().any(|other| settings.looks_up(other.settings()));
        if joins || (source.is_none() && !settings.corrects_itself()) {
            let or_follow = if joins {
                ""
            } else {
                ", or set `on_upstream_removal = \"follow\"` there and erase again"
            };
            return Err(Error::blocked(format!(
                "it is unknown which of its rows were made from the erased ones. Name them with \
                 `lakemark erase {} COLUMN=VALUE`{or_follow}",
                shell_word(job.name())
            )));
        }

        let mut values = source.map_or(Values::new(), |source| source.values.clone());
        for pair in source.iter().flat_map(|source| &source.by_former_names) {
            if maintenance.has_columns_for(&[pair.clone()].into()).await? {
                values.insert(pair.clone());
            }
        }
        let upstream = source.map(|source| source.id.as_str());
        let erase = |dry_run| maintenance.erase(&values, upstream, dry_run, self.deadline);
        if settings.corrects_itself() {
            // Its run takes the rows out, and leaves none to count.
            let rows = erase(true).await?.rows;
            self.catch_up(job).await?;
            return Ok(Some(ErasedTable { rows, ..erase(self.dry_run).await? }));
        }
        let table = erase(self.dry_run).await?;
        self.catch_up(job).await.map(|()| Some(table))
    }

    async fn catch_up(&self, job: &Job) -> Result<()> {
        if self.dry_run {
            return Ok(());
        }
        let run = Box::pin(job.run(Request::default(), self.deadline)).await?;
        match run.outcome {
            Outcome::Succeeded => Ok(()),
            _ => Err(Error::blocked(format!(
                "{}. Mend that, and erase again",
                run.error.clone().unwrap_or_else(|| run.summary())
            ))),
        }
    }
}
