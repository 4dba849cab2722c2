//! A family: one entry of the config that stands for a job for each of many tables.

mod folders;
mod names;

use std::{sync::Arc, time::Duration};

pub(crate) use folders::FolderPattern;
pub(crate) use names::TablePattern;
use names::{SCHEMA, TABLE, filled, in_glue, in_job_name, in_path};
use toml::{Table, Value};

use super::{
    DatabaseSource, Fault, JobFile, Rows, Settings, Source,
    file::Preset,
    job::Reader,
    needs::ANY,
    places::overlap,
    relevance, require,
    resolve::{Resolved, TRIGGER_KEYS, layered},
    values::DAY,
};
use crate::{
    Error, Result,
    model::{EventKind, TableName, digest::digest},
};

/// The keys that are about the family, and none of its members.
const OWN_KEYS: [&str; 4] = ["tables", "exclude_tables", "overrides", "table_alias"];
/// The keys by which a family finds and reads all of its tables.
const SHARED_KEYS: [&str; 12] = [
    "source",
    "renamed_from",
    "table",
    "query",
    "tables",
    "exclude_tables",
    "overrides",
    "capture",
    "publication",
    "password",
    "tls",
    "tls_ca",
];
/// DMS keeps its own state in tables beside the user's.
const DMS_OWN_TABLES: &str = "awsdms_";

pub(crate) struct Family {
    pub(crate) name: String,
    pub(crate) tables: Tables,
    /// Changes whenever the settings of a member may.
    pub(crate) digest: String,
    reader: Arc<Reader>,
}

/// Where a family's tables are.
pub(crate) enum Tables {
    Folders(FolderPattern),
    Database(Box<DatabaseSource>),
}

impl JobFile {
    pub(super) fn is_family(&self) -> bool {
        !self.tables.is_empty() || self.source.as_ref().is_some_and(|it| it.contains(TABLE))
    }

    /// The entry of `overrides` for `table`.
    fn override_of(&self, table: &TableName) -> Option<(&String, &Self)> {
        let find = |key: &str| self.overrides.get_key_value(key);
        find(&table.to_string()).or_else(|| find(&table.name))
    }

    /// `table` under the name that its job and its target have.
    fn aliased(&self, table: &TableName) -> TableName {
        let alias = self.override_of(table).and_then(|(_, own)| own.table_alias.clone());
        TableName { name: alias.unwrap_or_else(|| table.name.clone()), ..table.clone() }
    }

    /// Whether its members' names have their schemas in them, as their targets do.
    fn names_schemas(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.contains(SCHEMA))
    }
}

impl Reader {
    /// The settings of the job that finds the family's tables.
    pub(super) fn family(self: &Arc<Self>, name: &str) -> Result<Settings, Fault> {
        let Resolved { keys, whole: job, .. } = &self.jobs[name];
        check_templates(job)?;
        let any = TableName { schema: Some(SCHEMA.into()), name: TABLE.into() };
        let mut settings = self.member_settings(name, &any, Checks::All)?;
        for (key, own) in &job.overrides {
            self.check_override(name, key, own)
                .map_err(|(_, message)| ("overrides", format!("overrides.{key:?}: {message}")))?;
        }

        let tables = match settings.source {
            Source::Database(source) => Tables::Database(source),
            _ => Tables::Folders(self.folder_pattern(job)?),
        };
        if job.captures_log() {
            settings.triggers = super::triggers::triggers(self, job, &Source::Query, Vec::new())?;
        } else {
            // Its own runs only look for tables. What is loaded, the members tell.
            for subscription in &mut settings.notify {
                subscription.on.retain(|kind| EventKind::PROBLEMS.contains(kind));
            }
        }
        if matches!(tables, Tables::Folders(_)) {
            settings.triggers.reconcile.get_or_insert(Duration::from_secs(DAY));
        }
        settings.triggers.stale_after = None;

        let digest = digest(format!("{keys}{}", self.defaults).as_bytes())[..8].to_owned();
        let family = Family { name: name.to_owned(), tables, digest, reader: self.clone() };
        Ok(Settings {
            name: name.to_owned(),
            ledger_name: self.ledger_name(name).to_owned(),
            source: Source::Family(Arc::new(family)),
            target: String::new(),
            work_folder: String::new(),
            glue_table: None,
            family: None,
            keys: Arc::new(keys.clone()),
            ..settings
        })
    }

    fn folder_pattern(&self, job: &JobFile) -> Result<FolderPattern, Fault> {
        let source = job.source.as_deref().unwrap_or_default();
        require(
            source.contains(TABLE) && !source.starts_with("table:"),
            "source",
            "a family's `source` is a database, or a folder or prefix with `{table}` in it",
        )?;
        let pattern = FolderPattern::parse(source, &self.around)?;
        let target = folders::root_of(job.target.as_deref().unwrap_or_default(), &self.around);
        require(
            !pattern.takes_every_folder() || !target.is_ok_and(|it| it.starts_with(&pattern.root)),
            "target",
            "the targets are inside the source, where they would be taken for tables to load. \
             Choose a target outside it",
        )?;
        Ok(pattern)
    }

    fn check_override(&self, family: &str, key: &str, own: &JobFile) -> Result<(), Fault> {
        let keys = self.override_keys(family, key);
        let is_log = self.jobs[family].whole.captures_log();
        let mut shared = SHARED_KEYS.iter().chain(TRIGGER_KEYS.iter().filter(|_| is_log));
        if let Some(shared) = shared.find(|shared| keys.contains_key(**shared)) {
            let message = format!("`{shared}` is the same for a whole family; move it to the job");
            return Err(("", message));
        }
        require(own.table_alias.as_deref() != Some(""), "", "`table_alias` is empty")?;
        let table = TableName { schema: Some(SCHEMA.into()), name: key.to_owned() };
        self.member_settings(family, &table, Checks::All).map(drop)
    }

    fn override_keys(&self, family: &str, key: &str) -> Table {
        let overrides = self.jobs[family].keys.get("overrides");
        overrides.and_then(|all| all.get(key)?.as_table().cloned()).unwrap_or_default()
    }

    /// The keys of the member for `table`, as if the config had them as a job.
    fn member_job(&self, family: &str, table: &TableName) -> Result<Resolved, Fault> {
        let job = &self.jobs[family].whole;
        let own = job.override_of(table).map(|(key, _)| self.override_keys(family, key));
        let mut keys = layered(&self.written[family], &own.unwrap_or_default());
        if job.is_of_database() {
            keys.insert("table".to_owned(), table.to_string().into());
        }
        let mut defaults = self.defaults.clone();
        let aliased = job.aliased(table);
        for keys in [&mut keys, &mut defaults] {
            keys.retain(|key, _| !OWN_KEYS.contains(&key));
            for (key, value) in keys.iter_mut() {
                let Value::String(text) = value else { continue };
                match key.as_str() {
                    "source" | "moved_from" => *text = filled(text, table, str::to_owned),
                    "target" | "work_folder" => *text = filled(text, &aliased, in_path),
                    "glue_table" => *text = filled(text, &aliased, in_glue),
                    _ => {}
                }
            }
        }
        Resolved::of(&defaults, &keys).map_err(|error| ("", error.message().to_owned()))
    }

    fn member_settings(
        &self,
        family: &str,
        table: &TableName,
        checks: Checks,
    ) -> Result<Settings, Fault> {
        let job = self.member_job(family, table)?;
        let mut settings = self.settings(family, &job)?;
        if checks == Checks::All {
            relevance::check(&job, &settings)?;
        }
        if let Source::Database(source) = &mut settings.source {
            source.rows = Rows::Table(table.clone());
            if source.log.is_some() {
                // The family reads the log for all of them.
                let triggers = &mut settings.triggers;
                (triggers.schedule, triggers.on_update, triggers.reconcile) = (None, None, None);
                triggers.continuous = false;
            }
        }
        let name = self.member_name(family, table);
        let ledger_name = name.replacen(family, self.ledger_name(family), 1);
        Ok(Settings { name, ledger_name, family: Some(family.to_owned()), ..settings })
    }

    fn member_name(&self, family: &str, table: &TableName) -> String {
        let job = &self.jobs[family].whole;
        let own = if job.names_schemas() { "{schema}.{table}" } else { TABLE };
        format!("{family}.{}", filled(own, &job.aliased(table), in_job_name))
    }

    /// The member that would have this name. Whether there is one, only its source can tell.
    pub(super) fn member_named(&self, name: &str) -> Option<Result<JobFile, Fault>> {
        let mut families = self.jobs.iter().filter(|(_, job)| job.whole.is_family());
        let (family, job, own) = families.find_map(|(family, job)| {
            Some((family, &job.whole, name.strip_prefix(family)?.strip_prefix('.')?))
        })?;
        let own = percent_encoding::percent_decode_str(own).decode_utf8_lossy();
        let named = match job.names_schemas() {
            true => TableName::parse(&own),
            false => TableName { schema: None, name: own.into_owned() },
        };
        let overridden = job.overrides.keys().map(|key| match TableName::parse(key) {
            TableName { schema: None, name } => TableName { name, ..named.clone() },
            table => table,
        });
        let table = overridden.into_iter().find(|table| self.member_name(family, table) == name);
        Some(self.member_job(family, &table.unwrap_or(named)).map(|job| job.whole))
    }

    /// The job or family of the config that has a place where the member `settings` would write.
    fn neighbour_of(&self, family: &str, settings: &Settings) -> Option<&str> {
        let ours = [&settings.target, &settings.work_folder];
        let clashes = |job: &JobFile| match (&job.target, job.is_family()) {
            (Some(target), true) => folders::root_of(target, &self.around)
                .is_ok_and(|root| ours.iter().any(|ours| root.starts_with(*ours))),
            _ => self.places(job).is_ok_and(|(target, work)| {
                ours.iter().any(|ours| overlap(ours, &target) || overlap(ours, &work))
            }),
        };
        let mut others = self.jobs.iter().filter(|(name, _)| *name != family);
        others.find(|(_, job)| clashes(&job.whole)).map(|(name, _)| name.as_str())
    }
}

/// Idle keys are reported when the config is read, and not again for each member.
#[derive(Clone, Copy, PartialEq)]
enum Checks {
    All,
    Refusals,
}

fn check_templates(job: &JobFile) -> Result<(), Fault> {
    require(
        job.table.is_none() && job.query.is_none(),
        "tables",
        "set one of `tables`, `table` and `query`",
    )?;
    require(job.target.is_some(), "", "it needs a `target`")?;
    let has_schemas = job.is_of_database() || job.source.iter().any(|it| it.contains(SCHEMA));
    let templates = [
        ("target", &job.target),
        ("work_folder", &job.work_folder),
        ("glue_table", &job.glue_table),
    ];
    for (key, template) in templates {
        let Some(template) = template else { continue };
        if !template.contains(TABLE) {
            return Err((key, format!("each table needs its own `{key}`; put `{TABLE}` in it")));
        }
        if template.contains(SCHEMA) && !has_schemas {
            return Err((key, format!("`{key}` has `{SCHEMA}`, so `source` needs it too")));
        }
    }
    Ok(())
}

impl Family {
    fn job(&self) -> &JobFile {
        &self.reader.jobs[&self.name].whole
    }

    pub(crate) fn database(&self) -> Option<&DatabaseSource> {
        if let Tables::Database(source) = &self.tables { Some(source) } else { None }
    }

    pub(crate) fn folders(&self) -> Option<&FolderPattern> {
        if let Tables::Folders(pattern) = &self.tables { Some(pattern) } else { None }
    }

    /// A pattern in `tables` that names no schema is about the database's default one.
    fn selects(&self, pattern: &TablePattern, table: &TableName) -> bool {
        let default = self.database().map(DatabaseSource::default_schema);
        let is_in_default = default.is_none() || table.schema.as_deref() == default;
        pattern.matches_in_full(table) || (is_in_default && pattern.matches_text(&table.name))
    }

    pub(crate) fn admits(&self, table: &TableName) -> bool {
        let job = self.job();
        let is_asked_for = job.tables.iter().any(|pattern| self.selects(&pattern.0, table));
        let is_dms_own = job.preset == Some(Preset::Dms) && table.name.starts_with(DMS_OWN_TABLES);
        let mut exclusions = job.exclude_tables.iter().map(|pattern| &pattern.0);
        (is_asked_for || (job.tables.is_empty() && !is_dms_own))
            && !exclusions.any(|it| it.matches_in_full(table) || it.matches_text(&table.name))
    }

    /// A warning for each entry of `tables` and `overrides` that none of `tables` answers to.
    pub(crate) fn unmatched(&self, tables: &[TableName]) -> Vec<String> {
        let job = self.job();
        let patterns = job.tables.iter().map(|pattern| &pattern.0);
        let patterns = patterns.filter(|it| !tables.iter().any(|table| self.selects(it, table)));
        let used: Vec<_> = tables.iter().filter_map(|it| Some(job.override_of(it)?.0)).collect();
        let keys = job.overrides.keys().filter(|key| !used.contains(key));
        let entries = patterns.map(|it| ("tables", it.as_str()));
        let entries = entries.chain(keys.map(|key| ("overrides", key.as_str())));
        entries.map(|(key, entry)| format!("{entry:?} in `{key}` matches no table")).collect()
    }

    /// The location of the file that a user means: `written` may be its key, or its path below the
    /// family's source.
    pub(crate) fn locate(&self, written: &str) -> String {
        let (home, written) = (self.reader.home(), written.trim_start_matches("./"));
        let root = self.folders().map_or("", |pattern| &pattern.root);
        let spellings = [written.to_owned(), format!("{home}{written}")];
        let location = spellings.into_iter().find(|location| location.starts_with(root));
        location.unwrap_or_else(|| format!("{root}{written}"))
    }

    pub(crate) fn member_name(&self, table: &TableName) -> String {
        self.reader.member_name(&self.name, table)
    }

    /// A member for each entry of `overrides`, and one whose table is named [`ANY`].
    pub(super) fn sample_members(&self) -> Result<Vec<Settings>> {
        let names = self.job().overrides.keys().map(String::as_str).chain([ANY]);
        let member = |name| {
            let TableName { schema, name } = TableName::parse(name);
            self.member(&TableName { schema: schema.or(Some(ANY.to_owned())), name })
        };
        names.map(member).collect()
    }

    pub(crate) fn member(&self, table: &TableName) -> Result<Settings> {
        let refuse = |message: String| {
            Error::config(format!(
                "{message}. Leave the table out with `exclude_tables`, or mend that under \
                 [jobs.{}.overrides.{:?}]",
                self.name,
                table.to_string()
            ))
        };
        let settings = self.reader.member_settings(&self.name, table, Checks::Refusals);
        let settings = settings.map_err(|(_, message)| refuse(message))?;
        match self.reader.neighbour_of(&self.name, &settings) {
            Some(other) => Err(refuse(format!(
                "its target overlaps that of job {other:?}, unless it has a `table_alias`"
            ))),
            None => Ok(settings),
        }
    }
}
