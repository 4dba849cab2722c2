//! `lakemark.toml` as it is written. These comments are the config reference and the editor's help.

use std::{collections::BTreeMap, num::NonZero};

use lakemark_formats::{BadRecords, Encodings, Format, Glob, NewColumns};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    TablePattern,
    values::{
        Between, Charset, Column, DateFormat, Instant, Mark, Period, SecretRef, Size, Text,
        TimeFormat, Zone,
    },
};
use crate::model::{EventKind, PathPattern, Schedule};

/// Lakemark's config. Paths are relative to this file.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "lakemark.toml")]
pub(crate) struct File {
    /// The ledger: `dynamodb://TABLE`, or a folder for SQLite. Default: `LAKEMARK_STATE`, else
    /// `.lakemark`.
    pub(crate) state: Option<String>,
    /// The URL of the SQS queue that feeds `ingest`, for `status`, `doctor` and `redrive`.
    pub(crate) queue_url: Option<String>,
    /// Folders that stand in for S3 buckets, by bucket name.
    #[serde(default)]
    pub(crate) local_buckets: BTreeMap<String, String>,
    /// Values for `${name}` in any string. `--var name=VALUE` and `LAKEMARK_VAR_NAME` take their place.
    #[serde(default)]
    #[expect(dead_code, reason = "they are filled in before the rest is read")]
    vars: BTreeMap<String, String>,
    /// Keys for every job to which they apply, unless it sets them itself.
    #[serde(default)]
    #[expect(dead_code, reason = "they are checked here, and merged as they are written")]
    defaults: JobFile,
    /// The jobs, by name.
    #[serde(default)]
    pub(crate) jobs: BTreeMap<String, JobFile>,
}

/// One job.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a job, as a table under [jobs.NAME]")]
pub(crate) struct JobFile {
    /// A folder, an `s3://` prefix, a `postgres://` or `mysql://` URL, or `table:` before a job's
    /// name, a table's location or `glue:DATABASE.TABLE`. With `{table}` in a folder or prefix,
    /// each folder there is a job of its own.
    pub(crate) source: Option<String>,
    /// The table's folder or `s3://` prefix, or for Iceberg `TABLE_BUCKET_ARN/NAMESPACE/TABLE`. A
    /// family's has `{table}` in it, and may have `{schema}`.
    pub(crate) target: Option<String>,
    /// Where manifests, quarantine and staging go. Default: `<target>.lakemark/`.
    pub(crate) work_folder: Option<String>,
    /// The name under which the job first ran. It keeps that name's bookmarks, history and
    /// followers for as long as this is set.
    pub(crate) renamed_from: Option<String>,
    /// Where the source's files were before they moved, as `_source_file` spells that. They keep
    /// their bookmarks for as long as this is set.
    pub(crate) moved_from: Option<String>,
    /// The table's format. Default: `delta`.
    pub(crate) table_format: TableFormat,
    /// What a scan does with the bookmark. Default: `enable`.
    pub(crate) bookmark: BookmarkMode,
    /// What new rows do to those already there. Default: `append`, and `upsert` for `capture = "log"`.
    pub(crate) write_mode: WriteMode,
    /// What becomes of a loaded file that has new content. Default: `append`.
    pub(crate) on_overwrite: OnOverwrite,
    /// What becomes of a new file whose content is already loaded. Default: `load`.
    pub(crate) on_duplicate: OnDuplicate,
    /// Columns, or `year(c)`, `month(c)`, `day(c)` or `hour(c)` of one, that divide the table into
    /// folders.
    pub(crate) partition_by: Vec<String>,
    /// The size at which a data file is closed. An upserted table's are smaller until it has 64 of
    /// this size. Default: `128MB`.
    pub(crate) target_file_size: Option<Text<Size>>,
    /// With `plain`, data files use only the encodings that Spark before 3.3 reads. Default:
    /// `compact`, and `plain` for Iceberg.
    pub(crate) parquet_encodings: Option<Encodings>,
    /// `DATABASE.TABLE` in the Glue Data Catalog, created and kept current. An Iceberg table
    /// commits through it.
    pub(crate) glue_table: Option<String>,

    /// Globs: only files, and members of archives, that match one are loaded.
    pub(crate) include: Vec<Text<Glob>>,
    /// Globs: files, and members of archives, that match one are ignored.
    pub(crate) exclude: Vec<Text<Glob>>,
    /// Such as `{year}/{month}/{day}/*`: only matching files are loaded, and each name becomes a column.
    pub(crate) path_pattern: Option<Text<PathPattern>>,
    /// The name of a column for the date in each file's location, such as `2026/10/17`; `""` for none.
    pub(crate) path_date: Option<String>,
    /// Files last modified at or before this time count as loaded.
    pub(crate) start_after: Option<Text<Instant>>,
    /// Scans list only the `{year}/{month}/{day}` folders of this much time. The reconciling scan
    /// lists all.
    pub(crate) look_back: Option<Text<Period>>,
    /// A marker's name, such as `_SUCCESS`: a folder loads only once it has one, in one commit.
    pub(crate) wait_for: Option<String>,
    /// A glob for manifests: files load only once one lists them, in one commit.
    pub(crate) manifest: Option<Text<Glob>>,
    /// Defaults for what another service writes.
    pub(crate) preset: Option<Preset>,
    /// The most files that one run loads.
    pub(crate) max_files: Option<NonZero<u64>>,
    /// The most bytes that one run loads; it always loads one file.
    pub(crate) max_bytes: Option<Text<Size>>,

    /// The files' format. Default: detected.
    pub(crate) format: Option<Format>,
    /// Such as `shift_jis` or `windows-1252`. Default: detected.
    pub(crate) encoding: Option<Text<Charset>>,
    /// The character, or several, between cells. Default: detected.
    pub(crate) delimiter: Option<Text<Between>>,
    /// The character around cells, or `""` for none. Default: detected.
    pub(crate) quote: Option<Text<Mark>>,
    /// The character that protects the next one, or `""` for none. Default: detected.
    pub(crate) escape: Option<Text<Mark>>,
    /// Lines that start with this character are left out.
    pub(crate) comment: Option<Text<Mark>>,
    /// Whether the first row names the columns. Default: detected.
    pub(crate) header: Option<bool>,
    /// The columns' names, for files without a header.
    pub(crate) column_names: Vec<String>,
    /// The lines above the header. Default: detected.
    pub(crate) skip_rows: Option<usize>,
    /// The trailer rows to leave out. Default: 0.
    pub(crate) skip_footer: Option<usize>,
    /// Whether spaces around cells are padding. Default: detected.
    pub(crate) trim: Option<bool>,
    /// The keys, joined by dots, that lead to the records of a JSON document, such as `Records`.
    pub(crate) records_path: Option<String>,
    /// A list in each JSON or XML record. Each element makes a row, with the record's other members.
    pub(crate) unnest: Option<String>,
    /// The sheet of a workbook to load, or a glob for several. Default: the first with data.
    pub(crate) sheet: Option<String>,
    /// The name of a column for each row's member of an archive, or its sheet.
    pub(crate) member_column: Option<String>,
    /// The XML element that is a row. Default: detected.
    pub(crate) row_element: Option<String>,
    /// Unquoted cells that mean null, beside the empty one.
    pub(crate) null_values: Vec<String>,
    /// With `false`, new columns of text formats are strings. Default: `true`.
    pub(crate) infer_types: Option<bool>,
    /// A strftime pattern for dates, such as `%d/%m/%Y`.
    pub(crate) date_format: Option<Text<DateFormat>>,
    /// A strftime pattern for timestamps.
    pub(crate) timestamp_format: Option<Text<TimeFormat>>,
    /// Whether numbers are written as `1.234,5`. Default: `false`, but a doubtful `12.000` is reported.
    pub(crate) decimal_comma: Option<bool>,
    /// The IANA zone of times that name none, of date partitions and of the schedule. Default: `UTC`.
    pub(crate) time_zone: Option<Text<Zone>>,

    /// Columns and nested fields known up front, each with a type or `{ type, format, required,
    /// nullable, if_present }`. A type here is also a cast.
    pub(crate) columns: BTreeMap<String, Column>,
    /// Whether a column takes a wider type when values need one, which rewrites the table. Default:
    /// `false`.
    pub(crate) widen: bool,
    /// What becomes of a column that the table lacks. Default: `add`.
    pub(crate) new_columns: NewColumns,
    /// The share of a file's rows that may have values that do not fit; above it the file is held.
    /// Default: 0.05, and 1 for a database.
    pub(crate) max_rescued: Option<f64>,
    /// What becomes of a record that cannot be parsed. Default: `hold`.
    pub(crate) bad_records: BadRecords,
    /// The only columns to keep.
    pub(crate) select: Vec<String>,
    /// Columns to leave out.
    pub(crate) drop: Vec<String>,
    /// New names, by the name in the source.
    pub(crate) rename: BTreeMap<String, String>,
    /// Columns with one value, as text, for files that lack them.
    pub(crate) constants: BTreeMap<String, String>,
    /// Columns to store as their HMAC-SHA256 under `hash_key`.
    pub(crate) hash: Vec<String>,
    /// The secret key for `hash`: `env:NAME` or `secretsmanager:ID`.
    pub(crate) hash_key: Option<Text<SecretRef>>,
    /// Only rows for which this SQL condition holds are kept, such as `amount > 0 and country in
    /// ('JP', 'US')`.
    pub(crate) filter: Option<String>,
    /// The names of your own Rust functions to apply, in order.
    pub(crate) transforms: Vec<String>,
    /// A query that makes the table's rows: from each row of `source`, or without one from other
    /// jobs' tables.
    pub(crate) sql: Option<String>,
    /// The memory for the query's lookups, or for its sorts, groups and joins. Default: `256MB`.
    pub(crate) sql_memory: Option<Text<Size>>,
    /// Rules for the table's rows by name, each as `{ check, action }`.
    pub(crate) expect: BTreeMap<String, RuleFile>,

    /// The columns that identify a row, for `write_mode = "upsert"`. Default for a database table:
    /// its primary key.
    pub(crate) primary_key: Vec<String>,
    /// The column whose greatest value marks a row's latest version. Default: the order of loading.
    pub(crate) order_by: Option<String>,
    /// Changes for which this SQL condition holds delete their row, such as `Op = 'D'`.
    pub(crate) delete_when: Option<String>,
    /// Whether headerless DMS full-load files start with `Op` too. Default: `false`.
    pub(crate) op_in_full_load: bool,

    /// The database table to read, as `name` or `schema.name`.
    pub(crate) table: Option<String>,
    /// A query to read in place of `table`.
    pub(crate) query: Option<String>,
    /// Globs such as `public.*`: each table of the database that matches one is a job of its own.
    /// For a source with `{table}`, the folders to load.
    pub(crate) tables: Vec<Text<TablePattern>>,
    /// Globs for the tables to leave out of a family.
    pub(crate) exclude_tables: Vec<Text<TablePattern>>,
    /// Other keys for single tables of a family, by `table` or `schema.table`.
    pub(crate) overrides: BTreeMap<String, JobFile>,
    /// Within `overrides`: what `{table}` stands for in the table's job name, target and Glue table.
    pub(crate) table_alias: Option<String>,
    /// How a database's changes are found: by `bookmark_keys`, or in PostgreSQL's log. Default: `cursor`.
    pub(crate) capture: Capture,
    /// The publication that has the tables, for `capture = "log"`. Default: `lakemark`.
    pub(crate) publication: Option<String>,
    /// The database password: `env:NAME` or `secretsmanager:ID`.
    pub(crate) password: Option<Text<SecretRef>>,
    /// How the database connection is protected. Default: `verify`.
    pub(crate) tls: Tls,
    /// A PEM file of the authorities to trust for the database. Default: the system's.
    pub(crate) tls_ca: Option<String>,
    /// Whether rows that PostgreSQL's row-level security hides may be left out. Default: `false`.
    pub(crate) allow_row_security: bool,
    /// The columns by which new rows sort last, each with ` desc` if it falls. Default: the primary key.
    pub(crate) bookmark_keys: Vec<String>,
    /// How long rows are read again, to find those that commit late. Default: `5m`.
    pub(crate) overlap: Option<Text<Period>>,
    /// The most rows that are read again. Default: 500000.
    pub(crate) overlap_rows: Option<NonZero<u64>>,
    /// The column by whose hash parallel reads divide the rows.
    pub(crate) hash_field: Option<String>,
    /// The number of parallel reads, up to 32. Default: 4 with `hash_field`.
    pub(crate) hash_partitions: Option<NonZero<u8>>,
    /// What to do when a `table:` source has lost or changed rows. Default: `stop`.
    pub(crate) on_upstream_removal: OnUpstreamRemoval,

    /// `every 15m`, `daily 06:00`, five-field cron, `cron(…)` or `rate(…)`.
    pub(crate) schedule: Option<Text<Schedule>>,
    /// Load when files arrive; `{}` means at once. Default: at once, unless the job has another trigger.
    pub(crate) on_arrival: Option<ArrivalFile>,
    /// Run when tables gain data. Default for a `table:` source or a derived table with no other
    /// trigger: the tables that it reads.
    pub(crate) on_update: Option<UpdateFile>,
    /// Whether the next run starts when the last ends. Default: `false`.
    pub(crate) continuous: bool,
    /// The time between scans of everything, which find what events and `look_back` missed.
    /// Default: `24h`.
    pub(crate) reconcile: Option<Text<Period>>,
    /// How many scans may run at once. Default: 1.
    pub(crate) max_concurrent_runs: Option<NonZero<u16>>,
    /// Whether a run over that limit waits its turn, or is skipped. Default: `true`.
    pub(crate) queue: Option<bool>,
    /// How long a run may wait. Default: `48h`.
    pub(crate) queue_timeout: Option<Text<Period>>,
    /// How often a triggered run that could not finish is tried again. Default: 0.
    pub(crate) retries: u8,
    /// The wait before the first retry, doubled for each later one. Default: `1m`.
    pub(crate) retry_delay: Option<Text<Period>>,
    /// How long a run may take before it is stopped.
    pub(crate) timeout: Option<Text<Period>>,
    /// How long a silent worker keeps its claims. Default: `60s`.
    pub(crate) lease: Option<Text<Period>>,

    /// Who hears of what.
    pub(crate) notify: Vec<NotifyFile>,
    /// How long a run may take before a `slow` notification.
    pub(crate) slow_after: Option<Text<Period>>,
    /// How long the table may go without new rows before a `stale` notification.
    pub(crate) stale_after: Option<Text<Period>>,

    /// Compaction and clean-up.
    pub(crate) compaction: CompactionFile,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { check = \"total > 0\", action = \"warn\" }"
)]
pub(crate) struct RuleFile {
    /// A SQL condition. A row breaks the rule if it is false or null.
    pub(crate) check: String,
    /// What becomes of such a row. Default: `warn`.
    #[serde(default)]
    pub(crate) action: RuleAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RuleAction {
    #[default]
    Warn,
    Drop,
    Quarantine,
    Hold,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { quiet = \"1m\" }")]
pub(crate) struct ArrivalFile {
    /// Wait until no file has arrived for this long. Default: `0s`.
    pub(crate) quiet: Option<Text<Period>>,
    /// The least time between two such runs. Default: `0s`.
    pub(crate) min_interval: Option<Text<Period>>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { tables = [\"raw\"] }")]
pub(crate) struct UpdateFile {
    /// Names of jobs, or tables as `table:` names them.
    pub(crate) tables: Vec<String>,
    /// Whether one table or every table must have gained data. Default: `any`.
    pub(crate) when: When,
    /// Wait until no table has gained data for this long. Default: `0s`.
    pub(crate) quiet: Option<Text<Period>>,
    /// The least time between two such runs. Default: `0s`.
    pub(crate) min_interval: Option<Text<Period>>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a table under [[jobs.NAME.notify]]")]
pub(crate) struct NotifyFile {
    /// The occasions. Default: all but `start` and `success`; for a job without a table, `success` too.
    pub(crate) on: Vec<EventKind>,
    /// An SNS topic's ARN.
    pub(crate) sns: Option<String>,
    /// The secret that holds a Slack incoming webhook's URL.
    pub(crate) slack: Option<Text<SecretRef>>,
    /// A URL to post JSON to, or the secret that holds one.
    pub(crate) webhook: Option<String>,
    /// The secret with which webhook requests are signed.
    pub(crate) signing_key: Option<Text<SecretRef>>,
    /// An EventBridge bus's name or ARN.
    pub(crate) eventbridge: Option<String>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { min_files = 8 }")]
pub(crate) struct CompactionFile {
    /// The small files that a partition needs before it is compacted. Default: 8.
    pub(crate) min_files: Option<usize>,
    /// How old a file must be to be compacted. Default: `20m`.
    pub(crate) min_age: Option<Text<Period>>,
    /// Columns to sort compacted files by.
    pub(crate) sort_by: Vec<String>,
    /// How long files that left a Delta or Iceberg table stay readable. Default: `7d`.
    pub(crate) retention: Option<Text<Period>>,
    /// How long Delta's log entries and Iceberg's earlier metadata are kept. Default: `30d`.
    pub(crate) log_retention: Option<Text<Period>>,
    /// How long runs stay in the history. Default: `90d`.
    pub(crate) run_retention: Option<Text<Period>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TableFormat {
    #[default]
    Delta,
    Parquet,
    Iceberg,
}

impl TableFormat {
    /// As the config spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Delta => "delta",
            Self::Parquet => "parquet",
            Self::Iceberg => "iceberg",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(extend("enum" = ["enable", "disable", "pause", "job-bookmark-enable", "job-bookmark-disable", "job-bookmark-pause"]))]
pub enum BookmarkMode {
    #[default]
    #[serde(alias = "job-bookmark-enable")]
    Enable,
    #[serde(alias = "job-bookmark-disable")]
    Disable,
    #[serde(alias = "job-bookmark-pause")]
    Pause,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WriteMode {
    #[default]
    Append,
    Overwrite,
    #[serde(alias = "overwrite-partitions")]
    OverwritePartitions,
    Upsert,
}

impl WriteMode {
    pub(crate) fn overwrites(self) -> bool {
        matches!(self, Self::Overwrite | Self::OverwritePartitions)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnOverwrite {
    #[default]
    Append,
    Replace,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnDuplicate {
    #[default]
    Load,
    Skip,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnUpstreamRemoval {
    #[default]
    Stop,
    Skip,
    Rebuild,
    Follow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Preset {
    RedshiftUnload,
    Dms,
    Cloudtrail,
    CloudwatchLogs,
    VpcFlow,
    Alb,
    Cloudfront,
    S3Access,
    CostAndUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tls {
    #[default]
    Verify,
    Disable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum When {
    #[default]
    Any,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Capture {
    #[default]
    Cursor,
    Log,
}
