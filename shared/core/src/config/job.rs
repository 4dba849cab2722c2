//! Turning a job as it is written into its settings.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use lakemark_formats::{Encodings, same_name};
use serde::Deserialize;
use toml::Table;

use super::{
    Fault, OnOverwrite, OnUpstreamRemoval, Resolved, Surroundings, TableFormat, WriteMode,
    check_apart,
    file::CompactionFile,
    reading::{self, Reading},
    relevance, require,
    settings::{Compaction, Settings, Source},
    sql, triggers,
    values::{DAY, MINUTE, period_or},
};
use crate::Error;

const DEFAULT_FILE_BYTES: u64 = 128_000_000;
const MAX_FILE_BYTES: u64 = 4 << 30;
const DEFAULT_MIN_FILES: usize = 8;

/// What a job is read against: the rest of its config, and that config's surroundings.
pub(super) struct Reader {
    pub(super) around: Surroundings,
    pub(super) state: String,
    pub(super) defaults: Table,
    /// Each job's own keys.
    pub(super) written: BTreeMap<String, Table>,
    pub(super) jobs: BTreeMap<String, Resolved>,
}

/// The parts of a config that are merged key by key.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Keys {
    defaults: Table,
    jobs: BTreeMap<String, Table>,
}

impl Reader {
    /// Every key has been checked by itself.
    pub(super) fn new(around: Surroundings, state: String, keys: Keys) -> crate::Result<Self> {
        let Keys { defaults, jobs: written } = keys;
        let mut jobs = BTreeMap::new();
        for (name, own) in &written {
            jobs.insert(name.clone(), Resolved::of(&defaults, own).map_err(Error::bug)?);
        }
        Ok(Self { around, state, defaults, written, jobs })
    }

    /// See [`Settings::ledger_name`].
    pub(super) fn ledger_name<'a>(&'a self, job: &'a str) -> &'a str {
        self.jobs[job].whole.renamed_from.as_deref().unwrap_or(job)
    }

    /// `name` as it is now, if it is the former name of a job or of a family's member.
    pub(super) fn current_name(&self, name: &str) -> String {
        let renamed = self.jobs.iter().find_map(|(job, resolved)| {
            let rest = name.strip_prefix(resolved.whole.renamed_from.as_deref()?)?;
            (rest.is_empty() || resolved.whole.is_family() && rest.starts_with('.'))
                .then(|| format!("{job}{rest}"))
        });
        renamed.unwrap_or_else(|| name.to_owned())
    }

    /// The job or the family that the config has under `name`.
    pub(super) fn job(self: &Arc<Self>, name: &str) -> Result<Settings, Fault> {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        require(
            is_plain && (1..=64).contains(&name.len()),
            "",
            "a job's name has up to 64 ASCII letters, digits, `_`, `-` and `.`",
        )?;
        require(
            self.member_named(name).is_none(),
            "",
            "its name starts with a family's and a dot, as those of that family's members do; \
             choose another",
        )?;
        let resolved = &self.jobs[name];
        require(
            resolved.whole.table_alias.is_none(),
            "table_alias",
            "`table_alias` belongs within an entry of `overrides`",
        )?;
        let mut others = self.jobs.keys().filter(|other| *other != name);
        if let Some(other) = others.find(|other| self.ledger_name(other) == self.ledger_name(name))
            && resolved.whole.renamed_from.is_some()
        {
            return Err((
                "renamed_from",
                format!(
                    "job {other:?} has the bookmarks of that name too; give that job a new name, \
                     or run `lakemark recover {name}` without `renamed_from`"
                ),
            ));
        }
        require(
            resolved.whole.renamed_from.as_deref() != Some(""),
            "renamed_from",
            "`renamed_from` is empty",
        )?;
        if resolved.whole.is_family() {
            return self.family(name);
        }
        let settings = self.settings(name, resolved)?;
        if settings.target.contains("{table}") {
            tracing::warn!(
                "job {name:?}: `{{table}}` in its target is only text, since it has neither `tables` \
                 nor `{{table}}` in its source"
            );
        }
        relevance::check(resolved, &settings).map(|()| settings)
    }

    pub(super) fn settings(&self, name: &str, resolved: &Resolved) -> Result<Settings, Fault> {
        let job = &resolved.whole;
        let source = self.source(name, job)?;
        let (target, work_folder) = match (&source, &job.target) {
            (Source::Nothing, None) => Default::default(),
            (Source::Nothing, Some(_)) => {
                return Err(("target", "it has a `target` but no `source`, and no `sql`".into()));
            }
            _ => self.places(job)?,
        };
        let lease = period_or(&job.lease, MINUTE);
        require(lease >= Duration::from_millis(100), "lease", "`lease` must be at least 100ms")?;
        let Reading { options, shaping, changes, partition_by } =
            reading::read(job, &self.around, self.sql(job)?)?;
        let inputs = shaping.sql.iter().flat_map(|sql| sql.tables.clone()).collect();

        let settings = Settings {
            name: name.to_owned(),
            ledger_name: self.ledger_name(name).to_owned(),
            triggers: triggers::triggers(self, job, &source, inputs)?,
            runs: triggers::limits(job),
            notify: triggers::subscriptions(job)?,
            write_mode: if matches!(source, Source::Query) {
                WriteMode::Overwrite
            } else {
                job.write_mode
            },
            source,
            target,
            work_folder,
            table_format: job.table_format,
            bookmark: job.bookmark,
            on_overwrite: job.on_overwrite,
            on_duplicate: job.on_duplicate,
            partition_by,
            target_file_size: job
                .target_file_size
                .as_ref()
                .map_or(DEFAULT_FILE_BYTES, |size| size.0.0),
            parquet_encodings: job.parquet_encodings.unwrap_or(match job.table_format {
                // Spark's Iceberg reader fails on the others.
                TableFormat::Iceberg => Encodings::Plain,
                _ => Encodings::Compact,
            }),
            glue_table: job.glue_table.as_deref().map(glue_table).transpose()?,
            lease,
            read: options,
            shaping,
            changes,
            compaction: compaction(&job.compaction),
            family: None,
            keys: Arc::new(resolved.keys.clone()),
        };
        self.check_places(&settings)?;
        check_writing(&settings)?;
        sql::check(job, &settings)?;
        Ok(settings)
    }

    /// Refuses a job whose source, target, work folder and state are not apart.
    fn check_places(&self, job: &Settings) -> Result<(), Fault> {
        check_apart(job).map_err(|message| ("target", message))?;
        let state = format!("{}/", self.state);
        require(
            job.target().is_none_or(|target| !state.starts_with(target)),
            "target",
            "the state is inside the target; move one of them",
        )?;
        let in_source = job.source_folder().and_then(|source| state.strip_prefix(source));
        require(
            in_source.is_none_or(|rest| rest.starts_with('.') || rest.contains("/.")),
            "source",
            "the state is inside the source, where it would be loaded; move it, or start its name \
             with a dot",
        )
    }
}

/// Refuses options for writing the table that do not go together.
fn check_writing(job: &Settings) -> Result<(), Fault> {
    require(
        job.target_file_size <= MAX_FILE_BYTES,
        "target_file_size",
        "`target_file_size` may be 4GiB at most",
    )?;
    require(
        job.glue_table.is_none() || job.target.starts_with("s3://"),
        "glue_table",
        "`glue_table` needs a target in S3",
    )?;
    require(
        job.write_mode != WriteMode::OverwritePartitions || !job.partition_by.is_empty(),
        "write_mode",
        "\"overwrite_partitions\" needs `partition_by`",
    )?;

    require(
        job.restated_period()
            .is_none_or(|period| job.partition_by.iter().any(|it| same_name(it, period))),
        "partition_by",
        "each manifest replaces its own period, so `partition_by` needs the column of `path_date`",
    )?;

    let is_keyed = !job.changes.primary_key.is_empty() || matches!(job.source, Source::Database(_));
    let upserts = job.write_mode == WriteMode::Upsert;
    if let Source::Table(upstream, on_removal) = &job.source {
        let rebuilds = *on_removal == OnUpstreamRemoval::Rebuild;
        require(
            !(upserts && rebuilds),
            "on_upstream_removal",
            "\"rebuild\" does not go with `write_mode = \"upsert\"`; use \"follow\", or \
             `lakemark reset` when it stops",
        )?;
        require(
            upstream.format != Some(TableFormat::Parquet)
                || rebuilds
                || job.write_mode == WriteMode::Overwrite,
            "source",
            "compaction deletes a plain Parquet table's files at once, perhaps before they are \
             read; make that table \"delta\", or set `on_upstream_removal = \"rebuild\"`",
        )?;
    }
    require(is_keyed || !upserts, "write_mode", "\"upsert\" needs `primary_key`")?;
    require(
        !job.write_mode.overwrites() || job.runs.max_files.or(job.runs.max_bytes).is_none(),
        "write_mode",
        "an overwrite must read all its files in one run; leave `max_files` and `max_bytes` out",
    )?;
    require(
        job.on_overwrite != OnOverwrite::Replace || job.write_mode == WriteMode::Append,
        "on_overwrite",
        "\"replace\" goes only with `write_mode = \"append\"`",
    )
}

fn compaction(written: &CompactionFile) -> Compaction {
    Compaction {
        min_files: written.min_files.unwrap_or(DEFAULT_MIN_FILES).max(2),
        min_age: period_or(&written.min_age, 20 * MINUTE),
        sort_by: written.sort_by.clone(),
        retention: period_or(&written.retention, 7 * DAY),
        log_retention: period_or(&written.log_retention, 30 * DAY),
        run_retention: period_or(&written.run_retention, 90 * DAY),
    }
}

/// The database's name and the table's.
pub(super) fn glue_table(written: &str) -> Result<(String, String), Fault> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-'))
    };
    let names =
        written.split_once('.').filter(|(database, table)| is_name(database) && is_name(table));
    let fault = (
        "glue_table",
        "`glue_table` is DATABASE.TABLE, in lower-case letters, digits and `_`".to_owned(),
    );
    names.map(|(database, table)| (database.to_owned(), table.to_owned())).ok_or(fault)
}
