//! Reading `lakemark.toml`. Whatever can be refused is refused here, with its line.

mod column;
mod derived;
mod document;
mod family;
mod file;
mod graph;
mod hints;
mod job;
pub(crate) mod log;
mod needs;
mod places;
mod preset;
mod reading;
mod relevance;
mod resolve;
mod settings;
mod source;
mod sql;
mod triggers;
mod values;
mod variables;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use derived::{is_dms_full_load, is_hidden_folder};
use document::Document;
use family::TablePattern;
pub(crate) use family::{Family, FolderPattern, Tables};
pub use file::{BookmarkMode, TableFormat, Tls, WriteMode};
use file::{File, JobFile};
pub(crate) use file::{OnDuplicate, OnOverwrite, OnUpstreamRemoval, RuleAction, When};
pub use graph::in_dependency_order;
pub use hints::suggest;
use job::Reader;
pub(crate) use lakemark_formats::Glob;
pub use needs::Needs;
pub(crate) use places::{check_apart, check_folder};
pub use preset::known_presets;
use resolve::Resolved;
pub use settings::{DatabaseSource, Destination, LogSource, Rows, Settings, WebhookUrl};
pub(crate) use settings::{
    Delivery, FileSource, OnUpdate, Rule, Source, Sql, Subscription, Upstream, Waits,
    default_work_folder,
};
pub(crate) use sql::job_named;
pub use variables::Variables;

pub use values::{Instant, SecretRef, Size};

use crate::{
    Result, Transform,
    model::{CatalogName, sql::Engine},
};

/// A checked config.
#[derive(Clone)]
pub struct Config {
    /// `dynamodb://TABLE`, or a folder.
    pub state: String,
    pub queue_url: Option<String>,
    pub local_buckets: BTreeMap<String, String>,
    /// Those of its top-level keys that are set, and say where it runs and not what its jobs do.
    pub machine_keys: Vec<&'static str>,
    pub jobs: Vec<Settings>,
}

/// What a config is read against.
pub struct Surroundings {
    /// What to call the config in errors.
    pub origin: String,
    /// Makes a path absolute, with no links or `..` in it.
    pub absolute: Box<dyn Fn(&str) -> String + Send + Sync>,
    /// The state to use if the config names none.
    pub default_state: String,
    /// The state to use whatever the config names.
    pub state: Option<String>,
    pub variables: Variables,
    pub transforms: Vec<Arc<dyn Transform>>,
    pub sql: Box<dyn Engine>,
}

impl Surroundings {
    /// Surroundings in which paths mean what they say, and nothing comes from outside the config.
    pub fn bare(origin: &str, state: &str, sql: impl Engine + 'static) -> Self {
        Self {
            origin: origin.to_owned(),
            absolute: Box::new(str::to_owned),
            default_state: state.to_owned(),
            state: None,
            variables: Variables::default(),
            transforms: Vec::new(),
            sql: Box::new(sql),
        }
    }

    /// As [`Self::folder`] for a table, which may also be in a table bucket.
    pub(crate) fn table_folder(&self, written: &str) -> Result<String, String> {
        if !CatalogName::is_of_table_bucket(written) {
            return self.folder(written);
        }
        let location = format!("{}/", written.trim_end_matches('/'));
        match CatalogName::split(&location) {
            Some((_, "")) => Ok(location),
            _ => Err(format!(
                "write {written:?} as arn:aws:s3tables:REGION:ACCOUNT:bucket/BUCKET/NAMESPACE/TABLE"
            )),
        }
    }

    /// The location of a folder or an S3 prefix, ending in `/`.
    pub fn folder(&self, written: &str) -> Result<String, String> {
        check_folder(written)?;
        let location = if written.starts_with("s3://") {
            written.to_owned()
        } else {
            (self.absolute)(written)
        };
        Ok(if location.ends_with('/') { location } else { location + "/" })
    }
}

/// A job's key that cannot stand, and why.
type Fault = (&'static str, String);

/// `Ok` if `holds`.
fn require(holds: bool, key: &'static str, message: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((key, message.to_owned())) }
}

impl Config {
    /// Reads and checks a config, and fills in its defaults.
    pub fn parse(text: &str, around: Surroundings) -> Result<Self> {
        let origin = around.origin.clone();
        let document = Document::parse(text, &origin, &around.variables)?;
        let file: File = document.read()?;
        let state = state_location(file.state.as_deref(), &around).ok_or_else(|| {
            document.key_error(&["state"], "`state` must be \"dynamodb://TABLE\" or a folder")
        })?;

        let reader = Arc::new(Reader::new(around, state.clone(), document.read()?)?);
        let mut jobs: Vec<Settings> = Vec::new();
        for (name, resolved) in &reader.jobs {
            let refuse = |fault: Fault| document.job_error(name, &resolved.written, fault);
            let job = reader.job(name).map_err(refuse)?;
            places::check_neighbours(&job, &jobs).map_err(refuse)?;
            jobs.push(job);
        }

        if let Some(cycle) = graph::find_cycle(&jobs) {
            let has_sql = file.jobs[cycle[0]].sql.is_some();
            let (key, fault) = if has_sql {
                ("sql", "jobs read each other's tables in a cycle")
            } else {
                ("on_update", "jobs would start each other for ever")
            };
            let message = format!("{fault}: {}. Remove one link", cycle.join(" → "));
            return Err(document.key_error(&["jobs", cycle[0], key], &message));
        }

        let local_buckets = file
            .local_buckets
            .iter()
            .map(|(bucket, path)| (bucket.clone(), (reader.around.absolute)(path)))
            .collect();
        let machine_keys = [
            file.state.is_some().then_some("state"),
            file.queue_url.is_some().then_some("queue_url"),
            (!file.local_buckets.is_empty()).then_some("local_buckets"),
        ];
        let machine_keys = machine_keys.into_iter().flatten().collect();
        Ok(Self { state, queue_url: file.queue_url, local_buckets, machine_keys, jobs })
    }

    /// The JSON Schema of the config file.
    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(File).to_value()
    }
}

/// The ledger's location, or `None` if what applies is neither a DynamoDB table nor a folder.
fn state_location(written: Option<&str>, around: &Surroundings) -> Option<String> {
    match around.state.as_deref().or(written).unwrap_or(&around.default_state) {
        table if table.strip_prefix("dynamodb://").is_some_and(|name| !name.is_empty()) => {
            Some(table.trim_end_matches('/').to_owned())
        }
        other if other.contains("://") || other.is_empty() => None,
        folder => Some((around.absolute)(folder)),
    }
}
