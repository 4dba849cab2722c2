//! Checking a job's query, and what goes with it and with its rules.

use std::sync::Arc;

use lakemark_formats::same_name;

use super::{Fault, JobFile, RuleAction, Settings, Sql, WriteMode, job::Reader, require, suggest};
use crate::model::sql::SOURCE;

const DEFAULT_MEMORY_BYTES: u64 = 256_000_000;
const MIN_MEMORY_BYTES: u64 = 1_000_000;

impl Reader {
    /// Its `options` are left for the caller to fill in.
    pub(super) fn sql(&self, job: &JobFile) -> Result<Option<Sql>, Fault> {
        let Some(text) = &job.sql else { return Ok(None) };
        let refuse = |message: String| ("sql", format!("`sql`: {message}"));
        let query = self.around.sql.query(text).map_err(|error| refuse(error.to_string()))?;

        let has_source = job.source.is_some();
        let mut tables = Vec::new();
        for name in query.tables().iter().filter(|name| !has_source || *name != SOURCE) {
            if name.contains('/') || name.starts_with("glue:") {
                tables.push(self.upstream(name).map_err(refuse)?);
                continue;
            }
            let member = (self.member_named(name).is_some() || self.current_name(name) != *name)
                .then_some(name.as_str());
            let jobs = self.jobs.keys().map(String::as_str).chain(member);
            let job = job_named(name, jobs).map_err(refuse)?;
            tables.push(self.upstream(job).map_err(refuse)?);
        }
        if has_source {
            require(
                tables.len() < query.tables().len(),
                "sql",
                "`sql` does not read `source`, which is its name for the rows of the job's source. \
                 Select from that, or take the job's `source` out to derive its table from others",
            )?;
            query.check_row_by_row().map_err(|error| refuse(error.to_string()))?;
        }

        let memory = job.sql_memory.as_ref().map_or(DEFAULT_MEMORY_BYTES, |size| size.0.0);
        require(memory >= MIN_MEMORY_BYTES, "sql_memory", "`sql_memory` must be at least 1MB")?;
        Ok(Some(Sql { query, tables, memory_bytes: memory as usize, options: Arc::default() }))
    }
}

/// The one of `jobs` that a query means by the table `name`.
pub(crate) fn job_named<'a>(
    name: &str,
    jobs: impl Iterator<Item = &'a str> + Clone,
) -> Result<&'a str, String> {
    match jobs.clone().filter(|job| same_name(job, name)).collect::<Vec<_>>()[..] {
        [job] => Ok(job),
        [] if name == SOURCE => Err("only a job with a `source` has the table `source`".to_owned()),
        [] => Err(format!(
            "there is no job {name:?}, whose table it could read{}",
            suggest(name, jobs)
        )),
        [first, second, ..] => Err(format!(
            "it cannot tell the jobs {first:?} and {second:?} apart, since case does not count. \
             Rename one"
        )),
    }
}

/// Refuses what a job's rules, or its following of another table, cannot go with.
pub(super) fn check(job: &JobFile, settings: &Settings) -> Result<(), Fault> {
    let quarantines = job.expect.values().any(|rule| rule.action == RuleAction::Quarantine);
    require(
        !quarantines || job.write_mode != WriteMode::OverwritePartitions,
        "expect",
        "a quarantined row could return to a partition that was replaced since; use another \
         `action` with \"overwrite_partitions\"",
    )?;
    require(
        job.expect.is_empty() || settings.has_table(),
        "expect",
        "`expect` needs a table; give the job a `target`",
    )?;
    require(
        !settings.follows() || job.transforms.is_empty(),
        "on_upstream_removal",
        "\"follow\" must know which upstream row made each row, and `transforms` do not say; use \
         `sql`, or \"rebuild\"",
    )?;
    require(
        !settings.follows() || job.write_mode != WriteMode::OverwritePartitions,
        "on_upstream_removal",
        "\"follow\" does not go with \"overwrite_partitions\"; append, or derive the table with \
         `sql` and no `source`",
    )
}
