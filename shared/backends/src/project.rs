//! A config, joined to the back ends that it names.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use lakemark_core::{
    Error, Job, Result, Transform,
    config::{Config, Surroundings, Variables, suggest},
    ports::{CatalogName, Compute, Ledger, Ports, Queue, Tuning},
};
use lakemark_sql::DataFusion;

use crate::{
    Aws, DynamoLedger, S3Store, SqliteLedger, Sqs, SystemClock,
    aws::{Catalogs, S3Tables, TableBuckets},
    database::Servers,
    notifier::Destinations,
    router::Router,
    secrets::SecretStore,
    system::SystemRandom,
};

const DEFAULT_CONFIG: &str = "lakemark.toml";
const DEFAULT_STATE: &str = ".lakemark";
const MAX_NAME_CHARS: usize = 64;

/// An environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// What the program, as opposed to the config, decides.
#[derive(Clone, Default)]
pub struct Setup {
    /// Takes the place of the config's.
    pub state: Option<String>,
    /// Values for the config's variables, each as `name=value`.
    pub variables: Vec<String>,
    pub transforms: Vec<Arc<dyn Transform>>,
    pub tuning: Tuning,
    /// Work may be handed to the queue. Otherwise this process does all that it finds.
    pub uses_queue: bool,
}

/// A job that has no config file.
#[derive(Clone, Debug, Default)]
pub struct OneJob {
    /// Default: the last part of the target.
    pub name: Option<String>,
    pub source: String,
    pub target: String,
    /// Further keys, as in a TOML inline table.
    pub options: String,
}

/// A config's jobs, ready to run.
pub struct Project {
    pub jobs: Vec<Job>,
    pub ports: Ports,
    /// Where the ledger is: a folder, or `dynamodb://TABLE`.
    pub state: String,
    pub aws: Arc<Aws>,
    /// The configured queue, even if `ports` hands no work to it.
    pub queue: Option<Arc<Sqs>>,
    local_buckets: BTreeMap<String, String>,
    /// See [`Config::machine_keys`].
    pub(crate) machine_keys: Vec<&'static str>,
    /// How messages name the config.
    origin: String,
}

/// `path` from `base`, with no `..` and no link in the part of it that exists.
fn absolute(base: &Path, path: &str) -> String {
    let joined = std::env::current_dir().unwrap_or_default().join(base).join(path);
    let mut resolved = PathBuf::new();
    for component in joined.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    resolved.to_string_lossy().into_owned()
}

fn variables(given: &[String]) -> Result<Variables> {
    let pair = |text: &String| match text.split_once('=') {
        Some((name, value)) => Ok((name.trim().to_owned(), value.to_owned())),
        None => Err(Error::config("give a variable as NAME=VALUE, such as stage=prod")),
    };
    Ok(Variables {
        given: given.iter().map(pair).collect::<Result<_>>()?,
        ambient: ambient_variables(),
    })
}

/// The environment's values for the variables of configs, by their names in upper case.
pub fn ambient_variables() -> BTreeMap<String, String> {
    let own = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?.strip_prefix("LAKEMARK_VAR_")?.to_ascii_uppercase();
        Some((name, value.into_string().ok()?))
    });
    own.collect()
}

impl Project {
    /// Reads `path`, or else the file that `LAKEMARK_CONFIG` names, or else `lakemark.toml`.
    pub fn from_file(path: Option<&Path>, setup: &Setup) -> Result<Self> {
        let path = Self::config_path(path);
        let remedy = "Name one with --config, write one with `lakemark init SOURCE`, or give \
                      --source and --target";
        let text = std::fs::read_to_string(&path).map_err(|cause| {
            Error::config(format!("cannot read the config {}: {cause}. {remedy}", path.display()))
        })?;
        Self::from_text(&text, &path.to_string_lossy(), path.parent().unwrap_or(&path), setup)
    }

    /// The file that [`Self::from_file`] reads.
    pub fn config_path(given: Option<&Path>) -> PathBuf {
        given
            .map(Path::to_owned)
            .or_else(|| variable("LAKEMARK_CONFIG").map(PathBuf::from))
            .unwrap_or_else(|| DEFAULT_CONFIG.into())
    }

    /// Spells `job` as a config, so that it is checked as any other is.
    pub fn of_one_job(job: &OneJob, setup: &Setup) -> Result<Self> {
        let name = job.name.clone().unwrap_or_else(|| Self::name_after(&job.target));
        let quoted = |text: &str| toml::Value::from(text);
        let comma = if job.options.trim().is_empty() { "" } else { "," };
        let text = format!(
            "jobs.{} = {{ source = {}, target = {}{comma} {} }}",
            serde_json::Value::from(name),
            quoted(&job.source),
            quoted(&job.target),
            job.options
        );
        Self::from_text(&text, "the job's options", Path::new(""), setup)
    }

    /// A job's name that is made from the last part of a location.
    pub fn name_after(location: &str) -> String {
        let location = Self::locate(location);
        let last = location.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        if last.is_empty() {
            return "job".to_owned();
        }

        let legal = |c: char| {
            if c.is_ascii_alphanumeric() || "_-.".contains(c) {
                c.to_string()
            } else {
                format!("_{:x}", u32::from(c))
            }
        };
        let name: String = last.chars().map(legal).collect();
        name.chars().take(MAX_NAME_CHARS).collect()
    }

    /// What a function is configured by: a file if `LAKEMARK_CONFIG` is set, and otherwise one
    /// job's variables.
    pub fn from_environment(setup: &Setup) -> Result<Self> {
        let given = variable("LAKEMARK_VARS").unwrap_or_default();
        let variables = given.split_terminator(',').map(str::to_owned).collect();
        let setup = &Setup { variables, ..setup.clone() };
        let (None, Some(source), Some(target)) =
            (variable("LAKEMARK_CONFIG"), variable("LAKEMARK_SOURCE"), variable("LAKEMARK_TARGET"))
        else {
            return Self::from_file(None, setup);
        };

        let glue_table = variable("LAKEMARK_GLUE_TABLE")
            .map(|table| format!("glue_table = {}", toml::Value::from(table)));
        let options = glue_table
            .into_iter()
            .chain(variable("LAKEMARK_OPTIONS"))
            .collect::<Vec<_>>()
            .join(", ");
        Self::of_one_job(&OneJob { name: variable("LAKEMARK_JOB"), source, target, options }, setup)
    }

    /// Paths in `text` are relative to `base`.
    pub fn from_text(text: &str, origin: &str, base: &Path, setup: &Setup) -> Result<Self> {
        let default_state = variable("LAKEMARK_STATE")
            .map_or_else(|| DEFAULT_STATE.to_owned(), |state| Self::locate(&state));
        let state = setup.state.as_deref().map(Self::locate);
        let base = base.to_owned();
        let around = Surroundings {
            origin: origin.to_owned(),
            absolute: Box::new(move |path| absolute(&base, path)),
            default_state,
            state,
            variables: variables(&setup.variables)?,
            transforms: setup.transforms.clone(),
            sql: Box::new(DataFusion),
        };
        Self::of_config(Config::parse(text, around)?, origin, setup)
    }

    /// Builds the back ends. None of them connects before it is used.
    fn of_config(config: Config, origin: &str, setup: &Setup) -> Result<Self> {
        let Config { state, queue_url, local_buckets, machine_keys, jobs } = config;
        let aws = Arc::new(Aws::default());
        let ledger: Arc<dyn Ledger> = match state.strip_prefix("dynamodb://") {
            Some(table) => Arc::new(DynamoLedger::new(aws.clone(), table)),
            None => Arc::new(SqliteLedger::new(&state)),
        };
        let queue = queue_url
            .or_else(|| variable("LAKEMARK_QUEUE_URL"))
            .map(|url| Arc::new(Sqs::new(aws.clone(), url)));
        let work_queue: Option<Arc<dyn Queue>> = match &queue {
            Some(queue) if setup.uses_queue => Some(queue.clone()),
            _ => None,
        };
        let secrets = Arc::new(SecretStore::new(aws.clone()));

        let router = Router {
            s3: S3Store::new(aws.clone()),
            folders: crate::FolderStore::default(),
            local_buckets: local_buckets.clone(),
        };
        let tables = Arc::new(S3Tables::new(aws.clone()));
        let ports = Ports {
            ledger,
            store: Arc::new(TableBuckets { store: router, tables: tables.clone() }),
            clock: Arc::new(SystemClock),
            random: Arc::new(SystemRandom::new()?),
            queue: work_queue,
            notifier: Arc::new(Destinations { aws: aws.clone(), secrets: secrets.clone() }),
            catalog: Arc::new(Catalogs::new(aws.clone(), tables)),
            secrets,
            database: Arc::new(Servers),
            compute: Compute::threads(),
            tuning: setup.tuning,
            progress: Arc::default(),
        };
        let jobs = jobs.into_iter().map(|settings| Job::new(settings, ports.clone())).collect();
        Ok(Self {
            jobs,
            ports,
            state,
            aws,
            queue,
            local_buckets,
            machine_keys,
            origin: origin.to_owned(),
        })
    }

    /// The location of what a user wrote on a command line.
    pub fn locate(written: &str) -> String {
        let is_remote = written.contains("://") || CatalogName::is_of_table_bucket(written);
        if is_remote { written.to_owned() } else { absolute(Path::new(""), written) }
    }

    /// As [`Self::locate`], for a folder: the result ends with one slash.
    pub fn locate_folder(written: &str) -> String {
        format!("{}/", Self::locate(written).trim_end_matches('/'))
    }

    /// The folder on this machine that is `location`, or that stands in for it.
    pub fn local_folder(&self, location: &str) -> Option<PathBuf> {
        let Some((bucket, key)) =
            location.strip_prefix("s3://").and_then(|rest| rest.split_once('/'))
        else {
            return Some(location.into());
        };
        self.local_buckets.get(bucket).map(|folder| Path::new(folder).join(key))
    }

    /// The job, the family or the member with this name. The error suggests a similar one.
    pub async fn job(&self, name: &str) -> Result<Job> {
        match self.owner(name)? {
            job if job.is_called(name) || !job.settings().is_family() => Ok(job.clone()),
            family => family.member(name).await,
        }
    }

    /// The job with this name, or the family that would have a member with it.
    pub fn owner(&self, name: &str) -> Result<&Job> {
        let unknown = || {
            Error::config(format!(
                "{} has no job {name:?}{}",
                self.origin,
                suggest(name, self.jobs.iter().map(Job::name))
            ))
        };
        self.jobs.iter().find(|job| job.answers_to(name)).ok_or_else(unknown)
    }

    /// The job with this name, or without one every job.
    pub async fn select(&self, name: Option<&str>) -> Result<Vec<Job>> {
        match name {
            Some(name) => Ok(vec![self.job(name).await?]),
            None => Ok(self.jobs.clone()),
        }
    }
}
