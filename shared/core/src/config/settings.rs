//! A job's config once it is checked, with every default filled in.

use std::{sync::Arc, time::Duration};

use lakemark_formats::{Encodings, ReadOptions};

use super::{
    BookmarkMode, Family, Glob, OnDuplicate, OnOverwrite, OnUpstreamRemoval, RuleAction, SecretRef,
    TableFormat, Tls, When, WriteMode,
};
use crate::model::{
    CatalogName, DatePart, EventKind, PathPattern, Schedule, TableName, Time, Transform,
    sql::{Condition, Query},
};

/// Everything that the config says of one job.
#[derive(Clone)]
pub struct Settings {
    pub name: String,
    /// The name that its items have in the ledger, which is the first that it had.
    pub(crate) ledger_name: String,
    pub(crate) source: Source,
    /// Empty for a job that only has a trigger.
    pub(crate) target: String,
    pub(crate) work_folder: String,
    pub(crate) table_format: TableFormat,
    pub(crate) bookmark: BookmarkMode,
    pub(crate) write_mode: WriteMode,
    pub(crate) on_overwrite: OnOverwrite,
    pub(crate) on_duplicate: OnDuplicate,
    pub(crate) partition_by: Vec<String>,
    pub(crate) target_file_size: u64,
    pub(crate) parquet_encodings: Encodings,
    pub(crate) glue_table: Option<(String, String)>,
    pub(crate) lease: Duration,
    pub(crate) read: Arc<ReadOptions>,
    pub(crate) shaping: Shaping,
    pub(crate) changes: Changes,
    pub(crate) triggers: Triggers,
    pub(crate) runs: RunLimits,
    pub(crate) notify: Vec<Subscription>,
    pub(crate) compaction: Compaction,
    /// The name of the family that it is a member of.
    pub(crate) family: Option<String>,
    /// As they are written, with variables and defaults filled in.
    pub(crate) keys: Arc<toml::Table>,
}

/// Where a job's rows come from.
#[derive(Clone)]
pub(crate) enum Source {
    Files(Box<FileSource>),
    Database(Box<DatabaseSource>),
    Table(Upstream, OnUpstreamRemoval),
    /// The job's table is derived from others by its query.
    Query,
    /// The job has no table of its own, but a member for each table of its source.
    Family(Arc<Family>),
    /// The job only has a trigger and notifications.
    Nothing,
}

/// A folder or an S3 prefix, and which of its files to load.
#[derive(Clone)]
pub(crate) struct FileSource {
    pub(crate) root: String,
    /// Stands for `root` in keys. For a folder it is relative where it can be, so that a project
    /// may move.
    pub(crate) label: String,
    /// `label` is where the files were, and not where they are.
    pub(crate) has_moved: bool,
    /// The folder that holds the state, to which keys are relative.
    pub(crate) home: String,
    /// The job's target, work folder and state, which no link may bring into the source.
    pub(crate) own_folders: Vec<String>,
    pub(crate) include: Vec<Glob>,
    pub(crate) exclude: Vec<Glob>,
    pub(crate) pattern: Option<PathPattern>,
    /// The column for the date in a file's location.
    pub(crate) path_date: Option<String>,
    pub(crate) start_after: Option<Time>,
    pub(crate) look_back: Option<Duration>,
    pub(crate) delivery: Option<Delivery>,
}

/// What announces that a set of files is complete.
#[derive(Clone)]
pub(crate) enum Delivery {
    Marker(String),
    Manifest(Glob),
}

/// A table or query, and how to reach it.
#[derive(Clone, Debug)]
pub struct DatabaseSource {
    /// It holds no password.
    pub url: String,
    pub rows: Rows,
    pub tls: Tls,
    pub tls_ca: Option<String>,
    /// The column to divide parallel reads by, and their number.
    pub parallel: Option<(String, u8)>,
    /// Rows that row-level security hides from the user are meant to be left out.
    pub allow_row_security: bool,
    /// `None` if changes are found by a cursor.
    pub log: Option<LogSource>,
    pub(crate) password: Option<SecretRef>,
    pub(crate) bookmark_keys: Vec<String>,
    pub(crate) overlap: Duration,
    pub(crate) overlap_rows: u64,
}

/// How a database's log is read.
#[derive(Clone, Debug)]
pub struct LogSource {
    pub publication: String,
    /// The job or family whose ledger has the slot.
    pub(crate) owner: String,
    /// See [`Settings::ledger_name`].
    pub(crate) owner_in_ledger: String,
    /// The name for its slot, if it has none yet.
    pub(crate) new_slot: String,
}

/// What is read from a database.
#[derive(Clone, Debug)]
pub enum Rows {
    Table(TableName),
    Query(String),
}

/// A table that a job reads or waits for.
#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    /// As the config wrote it.
    pub(crate) name: String,
    /// `None` for a folder that may hold either Delta or Iceberg.
    pub(crate) format: Option<TableFormat>,
    /// See [`Settings::log_root`].
    pub(crate) log_root: String,
    pub(crate) data_root: String,
}

impl Upstream {
    /// The table in a folder, or with a [`CatalogName`].
    pub(crate) fn at(name: &str, root: String) -> Self {
        let format = CatalogName::split(&root).map(|_| TableFormat::Iceberg);
        Self { name: name.to_owned(), format, log_root: root.clone(), data_root: root }
    }
}

/// What is done to rows between decoding and writing.
#[derive(Clone, Default)]
pub(crate) struct Shaping {
    pub(crate) constants: Vec<(String, String)>,
    pub(crate) filter: Option<Arc<dyn Condition>>,
    /// The columns to hash, and the key.
    pub(crate) hash: Option<(Vec<String>, SecretRef)>,
    pub(crate) transforms: Vec<Arc<dyn Transform>>,
    pub(crate) sql: Option<Sql>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) date_parts: Vec<DatePart>,
}

impl Shaping {
    pub(crate) fn has_quarantine(&self) -> bool {
        self.rules.iter().any(|rule| rule.action == RuleAction::Quarantine)
    }
}

/// The query that makes a job's rows.
#[derive(Clone)]
pub(crate) struct Sql {
    pub(crate) query: Arc<dyn Query>,
    /// Those that it reads besides its job's source.
    pub(crate) tables: Vec<Upstream>,
    pub(crate) memory_bytes: usize,
    /// What the config says of the columns of its result. [`Settings::read`] is about its input.
    pub(crate) options: Arc<ReadOptions>,
}

/// One entry of `expect`.
#[derive(Clone)]
pub(crate) struct Rule {
    pub(crate) name: String,
    pub(crate) check: Arc<dyn Condition>,
    pub(crate) action: RuleAction,
}

/// How rows relate to earlier versions of themselves.
#[derive(Clone, Default)]
pub(crate) struct Changes {
    pub(crate) primary_key: Vec<String>,
    pub(crate) order_by: Option<String>,
    pub(crate) delete_when: Option<Arc<dyn Condition>>,
    /// The files are DMS output; these are the options for its full-load files.
    pub(crate) dms_full_load: Option<Arc<ReadOptions>>,
}

impl Changes {
    /// Where nothing else orders a key's versions, the order of loading does. One worker must then
    /// load the files, in the order of their names.
    pub(crate) fn need_order(&self, mode: WriteMode) -> bool {
        mode == WriteMode::Upsert && self.order_by.is_none() && self.dms_full_load.is_none()
    }
}

/// What starts a run, and when a job is late.
#[derive(Clone, Default)]
pub(crate) struct Triggers {
    pub(crate) schedule: Option<Schedule>,
    pub(crate) on_arrival: Option<Waits>,
    pub(crate) on_update: Option<OnUpdate>,
    pub(crate) continuous: bool,
    pub(crate) reconcile: Option<Duration>,
    pub(crate) slow_after: Option<Duration>,
    pub(crate) stale_after: Option<Duration>,
}

/// How long a trigger holds back, to gather more into one run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Waits {
    pub(crate) quiet: Duration,
    pub(crate) min_interval: Duration,
}

/// The tables whose new data starts a run.
#[derive(Clone)]
pub(crate) struct OnUpdate {
    pub(crate) tables: Vec<Upstream>,
    pub(crate) when: When,
    pub(crate) waits: Waits,
}

/// How many runs there may be, and how much each may do.
#[derive(Clone)]
pub(crate) struct RunLimits {
    pub(crate) concurrent: usize,
    /// How long a run may wait its turn, or `None` if it is skipped.
    pub(crate) queue: Option<Duration>,
    pub(crate) retries: u8,
    pub(crate) retry_delay: Duration,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_files: Option<u64>,
    pub(crate) max_bytes: Option<u64>,
}

/// One `notify` entry.
#[derive(Clone)]
pub(crate) struct Subscription {
    pub(crate) on: Vec<EventKind>,
    pub(crate) destination: Destination,
}

/// Where a notification goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Sns { topic: String },
    Slack { url: SecretRef },
    Webhook { url: WebhookUrl, signing_key: Option<SecretRef> },
    EventBridge { bus: String },
}

/// A webhook's address, which may itself be a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WebhookUrl {
    Plain(String),
    Secret(SecretRef),
}

/// When files are packed, and how long what is dead is kept.
#[derive(Clone)]
pub(crate) struct Compaction {
    pub(crate) min_files: usize,
    pub(crate) min_age: Duration,
    pub(crate) sort_by: Vec<String>,
    pub(crate) retention: Duration,
    pub(crate) log_retention: Duration,
    pub(crate) run_retention: Duration,
}

impl Settings {
    /// The folder or prefix that the job loads files from, if it does.
    pub fn source_folder(&self) -> Option<&str> {
        let of_family = || Some(&self.as_family()?.folders()?.root);
        self.files().map(|files| &files.root).or_else(of_family).map(String::as_str)
    }

    pub fn target(&self) -> Option<&str> {
        Some(self.target.as_str()).filter(|target| !target.is_empty())
    }

    pub fn loads_on_arrival(&self) -> bool {
        self.triggers.on_arrival.is_some()
    }

    pub(crate) fn files(&self) -> Option<&FileSource> {
        match &self.source {
            Source::Files(files) => Some(files),
            _ => None,
        }
    }

    pub(crate) fn as_family(&self) -> Option<&Arc<Family>> {
        if let Source::Family(family) = &self.source { Some(family) } else { None }
    }

    pub fn is_family(&self) -> bool {
        self.as_family().is_some()
    }

    /// The name of the family that it is a member of.
    pub fn family(&self) -> Option<&str> {
        self.family.as_deref()
    }

    /// The database that it reads, or that its members do.
    pub(crate) fn database(&self) -> Option<&DatabaseSource> {
        match &self.source {
            Source::Database(source) => Some(source),
            _ => self.as_family()?.database(),
        }
    }

    pub fn log(&self) -> Option<&LogSource> {
        self.database()?.log.as_ref()
    }

    /// Whether it is the job or the family that a replication slot belongs to.
    pub fn has_slot(&self) -> bool {
        self.log().is_some_and(|log| log.owner == self.name)
    }

    /// Whether its table is meant to have the rows that its database's table has now. A job of one
    /// table that only appends may be an archive of rows that the database has let go.
    pub(crate) fn is_mirror(&self) -> bool {
        let Source::Database(source) = &self.source else { return false };
        let is_by_key =
            self.family.is_some() && source.log.is_none() && source.bookmark_keys.is_empty();
        let is_plain = self.shaping.sql.is_none() && self.shaping.transforms.is_empty();
        matches!(source.rows, Rows::Table(_))
            && is_plain
            && self.bookmark == BookmarkMode::Enable
            && (self.write_mode == WriteMode::Upsert
                || is_by_key && self.write_mode == WriteMode::Append)
    }

    /// Whether it keeps the current rows of a table, by applying that table's log.
    pub(crate) fn mirrors_log(&self) -> bool {
        self.log().is_some() && self.write_mode == WriteMode::Upsert
    }

    pub(crate) fn upstream(&self) -> Option<&Upstream> {
        match &self.source {
            Source::Table(upstream, _) => Some(upstream),
            _ => None,
        }
    }

    /// The tables that it reads: its upstream table, and those of its query.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Upstream> {
        self.upstream().into_iter().chain(self.shaping.sql.iter().flat_map(|sql| &sql.tables))
    }

    /// Whether a load in `mode` takes a manifest for the whole truth about what it replaces. Its
    /// files are then all read, even those that have not changed.
    pub(crate) fn restates(&self, mode: WriteMode) -> bool {
        let delivery = self.files().and_then(|files| files.delivery.as_ref());
        mode.overwrites() && matches!(delivery, Some(Delivery::Manifest(_)))
    }

    /// The column for the period that each manifest replaces, if the job is of that kind.
    pub(crate) fn restated_period(&self) -> Option<&str> {
        let is_so =
            self.write_mode == WriteMode::OverwritePartitions && self.restates(self.write_mode);
        Some(self.read.renamed(self.files()?.path_date.as_ref().filter(|_| is_so)?))
    }

    pub(crate) fn is_derived(&self) -> bool {
        matches!(self.source, Source::Query)
    }

    /// Whether it corrects its rows when those of its upstream table change.
    pub(crate) fn follows(&self) -> bool {
        matches!(self.source, Source::Table(_, OnUpstreamRemoval::Follow))
    }

    /// Whether a run without a cursor gives its table exactly the rows that it should have.
    pub(crate) fn can_recompute(&self) -> bool {
        self.is_derived() || self.follows()
    }

    /// Whether a run takes out the rows whose inputs have gone.
    pub(crate) fn corrects_itself(&self) -> bool {
        let rebuilds = matches!(self.source, Source::Table(_, OnUpstreamRemoval::Rebuild))
            || (self.upstream().is_some() && self.write_mode == WriteMode::Overwrite);
        self.can_recompute() || rebuilds
    }

    /// Whether its table is made of the files that it has bookmarks for.
    pub(crate) fn can_reload(&self) -> bool {
        self.files().is_some()
            && self.bookmark == BookmarkMode::Enable
            && !self.write_mode.overwrites()
    }

    /// The options that speak of the table's columns.
    pub(crate) fn table_options(&self) -> &Arc<ReadOptions> {
        self.shaping.sql.as_ref().map_or(&self.read, |sql| &sql.options)
    }

    pub fn rule_names(&self) -> impl Iterator<Item = &str> {
        self.shaping.rules.iter().map(|rule| rule.name.as_str())
    }

    /// Those of notifications and of hashing.
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &SecretRef> {
        let of_destinations =
            self.notify.iter().flat_map(|subscription| match &subscription.destination {
                Destination::Slack { url } => [Some(url), None],
                Destination::Webhook { url: WebhookUrl::Secret(url), signing_key } => {
                    [Some(url), signing_key.as_ref()]
                }
                Destination::Webhook { signing_key, .. } => [signing_key.as_ref(), None],
                Destination::Sns { .. } | Destination::EventBridge { .. } => [None, None],
            });
        of_destinations.flatten().chain(self.shaping.hash.iter().map(|(_, key)| key))
    }

    /// Where the table's versions are found: a folder, or a [`CatalogName`]. A plain Parquet table
    /// keeps its log to itself.
    pub(crate) fn log_root(&self) -> String {
        log_root(self.table_format, &self.target, &self.work_folder, self.glue_table.as_ref())
    }
}

pub(super) fn log_root(
    format: TableFormat,
    target: &str,
    work_folder: &str,
    glue_table: Option<&(String, String)>,
) -> String {
    match (format, glue_table) {
        (TableFormat::Parquet, _) => work_folder.to_owned(),
        (TableFormat::Iceberg, Some((database, name))) => format!("glue:{database}.{name}/"),
        _ => target.to_owned(),
    }
}

pub(crate) fn default_work_folder(target: &str) -> String {
    format!("{}.lakemark/", target.trim_end_matches('/'))
}

impl DatabaseSource {
    /// The schema of the tables that are named without one.
    pub(crate) fn default_schema(&self) -> &str {
        let database = self.url.rsplit('/').next().unwrap_or_default();
        if self.url.starts_with("postgres") { "public" } else { database }
    }
}
