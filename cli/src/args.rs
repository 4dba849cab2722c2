//! The command line. These comments are its help, and `docs/cli.md` is made from them.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use lakemark_core::config::{BookmarkMode, Instant, Size, WriteMode};

pub(crate) const REPORT_FILE: &str = "lakemark-report.html";

const EXAMPLES: &str = "Examples:
  lakemark run --source landing --target lake   Load what is new, with no config
  lakemark show lake                            Print the table
  lakemark init s3://bucket/orders/             Write a lakemark.toml
  lakemark rewind orders --to RUN_ID --dry-run  See what a rewind would take back

Exit codes: 0 done; 1 a file or a check failed, or the command could not finish; \
2 bad arguments or config.";

const RUN_EXAMPLES: &str = "Examples:
  lakemark run orders --prefix 2026/10/17/
  lakemark run orders --bookmark pause --from RUN_ID --to RUN_ID --target replay";

const REWIND_EXAMPLES: &str = "Examples:
  lakemark rewind orders --to RUN_ID --dry-run
  lakemark rewind orders --to 2026-10-17T09:00:00Z --yes";

const STACK_EXAMPLES: &str = "Examples:
  lakemark stack --config config/lakemark.toml --var stage=prod > parameters.yaml
  sam deploy --parameter-overrides file://parameters.yaml";

/// Loads new files and database rows into Delta, Iceberg and Parquet tables, exactly once.
#[derive(Parser)]
#[command(name = "lakemark", version, after_help = EXAMPLES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Global {
    /// The config. Default: LAKEMARK_CONFIG, or else lakemark.toml
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// A folder or s3:// prefix to load from, in place of a config; needs --target
    #[arg(long, global = true, conflicts_with = "config", value_name = "LOCATION")]
    pub(crate) source: Option<String>,
    /// The table's folder or s3:// prefix. With a config, `run` loads into it for this run only
    #[arg(long, global = true, value_name = "LOCATION")]
    pub(crate) target: Option<String>,
    /// The ledger, whatever the config says: dynamodb://TABLE or a folder
    #[arg(long, global = true, value_name = "LEDGER")]
    pub(crate) state: Option<String>,
    /// A value for ${NAME} in the config; may be repeated
    #[arg(long = "var", global = true, value_name = "NAME=VALUE")]
    pub(crate) variables: Vec<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Job {
    /// The job, a family, or FAMILY.TABLE. It may be left out if there is only one, and no other
    /// argument follows
    pub(crate) job: Option<String>,
}

#[derive(Args)]
pub(crate) struct Jobs {
    /// The job, a family, or FAMILY.TABLE. Default: every job
    pub(crate) job: Option<String>,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Consent {
    /// Say what would happen, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    pub(crate) yes: bool,
}

impl Consent {
    pub(crate) const GIVEN: Self = Self { dry_run: false, yes: true };
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Rows {
    /// Print the rows as CSV
    #[arg(long)]
    pub(crate) csv: bool,
    /// What sorts, groups and joins may hold before they spill to disk
    #[arg(long, value_name = "SIZE", default_value = "1GB")]
    pub(crate) memory: Size,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Load what is new
    #[command(after_help = RUN_EXAMPLES)]
    Run(Run),
    /// Keep running the jobs' triggers, and load files as they arrive
    Watch {
        #[command(flatten)]
        jobs: Jobs,
        /// The time between two looks at the triggers
        #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
        interval: Duration,
    },
    /// Print a table's first rows and its count
    Show {
        /// A job, or a table's location
        table: Option<String>,
        /// The most rows to print
        #[arg(long, default_value_t = 20)]
        limit: usize,
    },
    /// Query the jobs' tables
    Sql {
        /// A SELECT. A table has its job's name, and the rows that its rules set aside are in
        /// quarantine.JOB
        query: String,
        #[command(flatten)]
        output: Rows,
    },
    /// List the rows that a job's rules have set aside, or try them again
    Quarantine {
        #[command(flatten)]
        job: Job,
        /// Put them through today's query and rules, and load those that now pass
        #[arg(long, conflicts_with = "csv")]
        replay: bool,
        #[command(flatten)]
        output: Rows,
    },
    /// Show how a file would be read, and write nothing
    Preview {
        /// A path or an s3:// URL
        file: String,
        /// Read it with this job's options, against the columns that its table has
        #[arg(long)]
        job: Option<String>,
        /// The most rows to print
        #[arg(long, default_value_t = 10)]
        limit: usize,
    },
    /// Say how each job is doing
    Status {
        #[command(flatten)]
        jobs: Jobs,
        /// With --json, list only a job's first 100 held files, as the text does
        #[arg(long)]
        brief: bool,
        /// List every table of a large family, and not only those that need attention
        #[arg(long)]
        all: bool,
    },
    /// List a job's runs, or show one
    Runs {
        #[command(flatten)]
        job: Job,
        /// The run to show in full
        run_id: Option<String>,
        /// The most runs to list
        #[arg(long, default_value_t = 20)]
        limit: usize,
    },
    /// Say why a file was or was not loaded
    Explain {
        /// The job
        job: String,
        /// The file: its path below the source, or its location
        key: String,
    },
    /// Check that the source, the ledger and the table agree
    Verify {
        #[command(flatten)]
        jobs: Jobs,
        /// Compare the rows with the database's, although the job is no plain mirror of it
        #[arg(long)]
        compare: bool,
        /// Give the table the database's rows where they differ, and delete those that it lacks.
        /// This is for one job
        #[arg(long)]
        mend: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Write an HTML page on the jobs' health and history
    Report {
        #[command(flatten)]
        jobs: Jobs,
        /// Where to write it
        #[arg(long, short, default_value = REPORT_FILE, value_name = "FILE")]
        output: PathBuf,
    },
    /// Pack small files into large ones, and delete what is no longer needed
    Compact {
        #[command(flatten)]
        jobs: Jobs,
        /// Say what would happen, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take back what was loaded after a run or a time
    #[command(after_help = REWIND_EXAMPLES)]
    Rewind {
        /// The last run that stays, or a time
        #[arg(long, value_name = "RUN_ID|TIME")]
        to: String,
        #[command(flatten)]
        how: Rewind,
    },
    /// Take back everything that was loaded
    Reset(Rewind),
    /// Take one file's rows out, and keep it from being loaded again
    Unload {
        /// The job
        job: String,
        /// The file: its path below the source, or its location
        key: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Take lost data files out of the table, so that the next run loads their rows again
    Repair {
        #[command(flatten)]
        job: Job,
        /// Go ahead although some of the lost rows could not be loaded again
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Try held files again
    Retry {
        #[command(flatten)]
        job: Job,
        /// The files. Default: all that are held
        keys: Vec<String>,
    },
    /// Mark files as loaded without reading them
    Skip {
        #[command(flatten)]
        job: Job,
        /// Only files whose path below the source starts with this
        #[arg(long, default_value = "", hide_default_value = true)]
        prefix: String,
        /// Only files last modified at or before this time
        #[arg(long, value_name = "TIME")]
        until: Option<Instant>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Take over the Parquet files that are in a job's target already
    Adopt {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        consent: Consent,
    },
    /// Print a job's columns, or retype, rename and drop some in one commit
    Schema {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        changes: ColumnChanges,
        #[command(flatten)]
        consent: Consent,
    },
    /// Rewrite the table to the config's `partition_by`
    Repartition {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        consent: Consent,
    },
    /// Read loaded files again under today's options, and replace their rows in one commit
    Reload(Reload),
    /// Remove rows from a table, its history and its followers, and keep them out
    Erase {
        /// The job
        job: String,
        /// A row goes if it has any one of these, exactly as it is written
        #[arg(required = true, value_name = "COLUMN=VALUE")]
        values: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Rebuild a lost or outdated ledger from the table and its work folder
    Recover {
        #[command(flatten)]
        job: Job,
        /// Rebuild it in any case, even if the work folder has lost manifests or the record of erasures
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show a job's replication slot and the log that it holds, or drop it
    Slot {
        #[command(flatten)]
        job: Job,
        /// Drop it, so that the database frees that log. The job stops until `recopy`
        #[arg(long)]
        drop: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Copy the tables of a job that captures a log again, with a new slot if its own is lost
    Recopy {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        consent: Consent,
    },
    /// Stop a run, or all that are running or queued
    Cancel {
        #[command(flatten)]
        job: Job,
        /// The run. Default: all
        run_id: Option<String>,
    },
    /// Stop a job's triggers and file events
    Suspend(Job),
    /// Start a suspended job's triggers and file events again, and catch up
    Resume(Job),
    /// Look at a source's files and write a config for them
    Init {
        /// A folder or an s3:// prefix; or table:JOB, to add a job that follows that one
        #[arg(id = "from", value_name = "SOURCE")]
        source: String,
    },
    /// Check a config, and print each job's keys as they are resolved, and its next runs
    Check(Jobs),
    /// Check credentials, buckets, the ledger and the events, and say how to mend each
    Doctor(Jobs),
    /// Print the parameters and grants with which the SAM stack runs this config
    #[command(after_help = STACK_EXAMPLES)]
    Stack(Stack),
    /// Move dead letters back into the work queue
    Redrive {
        /// Say what would happen, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Print the config's JSON Schema, for editors
    ConfigSchema,
    /// Print a completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Run {
    /// The job. Default: every job that has a table, each after those that it reads
    pub(crate) job: Option<String>,
    /// enable loads what is new and bookmarks it. disable loads everything and pause loads what is
    /// new, both without changing a bookmark
    #[arg(long, value_name = "MODE", value_parser = named::<BookmarkMode>)]
    pub(crate) bookmark: Option<BookmarkMode>,
    /// append, overwrite or overwrite_partitions, for this run
    #[arg(long, value_name = "MODE", value_parser = named::<WriteMode>)]
    pub(crate) write_mode: Option<WriteMode>,
    /// Only files whose path below the source starts with this
    #[arg(long, default_value = "", hide_default_value = true)]
    pub(crate) prefix: String,
    /// List the whole source, whatever `look_back` says
    #[arg(long)]
    pub(crate) reconcile: bool,
    /// With --to: only what was loaded after this run
    #[arg(long, value_name = "RUN_ID")]
    pub(crate) from: Option<String>,
    /// With --bookmark pause: load again what was loaded up to and with this run
    #[arg(long, value_name = "RUN_ID")]
    pub(crate) to: Option<String>,
    /// The most files to load
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) max_files: Option<u64>,
    /// The most bytes to load, such as 10GB
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_bytes: Option<Size>,
    /// Have the deployed stack do the run, and do not wait for it
    #[arg(long, conflicts_with = "dry_run")]
    pub(crate) remote: bool,
    /// List the files that would be loaded, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Do not ask before --write-mode replaces rows
    #[arg(long, short)]
    pub(crate) yes: bool,
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct Rewind {
    #[command(flatten)]
    pub(crate) job: Job,
    /// Move only the bookmark, as Glue does, so that rows will repeat
    #[arg(long)]
    pub(crate) keep_output: bool,
    /// Go ahead although some rows could not be loaded again
    #[arg(long)]
    pub(crate) force: bool,
    /// Also take back `skip` and `unload`
    #[arg(long)]
    pub(crate) include_skipped: bool,
    /// Also take out adopted rows
    #[arg(long)]
    pub(crate) include_adopted: bool,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct ColumnChanges {
    /// Change a type, bring rescued values back, and retry the files that were held for it. A
    /// nested field is written as items[].price
    #[arg(long, value_name = "COLUMN=TYPE")]
    pub(crate) retype: Vec<String>,
    /// Change a name. Later files may use the old one or the new
    #[arg(long, value_name = "COLUMN=NAME")]
    pub(crate) rename: Vec<String>,
    /// Take a column out of the table, and out of later files
    #[arg(long, value_name = "COLUMN")]
    pub(crate) drop: Vec<String>,
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct Reload {
    #[command(flatten)]
    pub(crate) job: Job,
    /// The files. Default: all that are loaded
    pub(crate) keys: Vec<String>,
    /// Only files whose path below the source starts with this
    #[arg(long, default_value = "", hide_default_value = true)]
    pub(crate) prefix: String,
    /// Only files that were loaded at or after this time
    #[arg(long, value_name = "TIME")]
    pub(crate) since: Option<Instant>,
    /// Only files that were loaded at or before this time
    #[arg(long, value_name = "TIME")]
    pub(crate) until: Option<Instant>,
    /// Only files that were loaded under other options than today's
    #[arg(long)]
    pub(crate) outdated: bool,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct Stack {
    /// The AWS account of the stack, to which grants on Glue, secrets and buses are then limited
    #[arg(long, value_name = "ID")]
    pub(crate) account: Option<String>,
    /// The stack's region, likewise. It is needed outside AWS's commercial regions
    #[arg(long)]
    pub(crate) region: Option<String>,
    /// A further s3:// prefix that jobs read, such as the files of another team's Glue table; may
    /// be repeated
    #[arg(long, value_name = "LOCATION")]
    pub(crate) also_read: Vec<String>,
}

/// Reads a value as the config would.
fn named<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(text.into())
}
