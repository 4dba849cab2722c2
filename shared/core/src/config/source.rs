//! Checking where a job's rows come from.

use std::{num::NonZero, path::Path};

use super::{
    Fault, JobFile,
    file::Preset,
    job::{Reader, glue_table},
    require,
    settings::{DatabaseSource, Delivery, FileSource, Rows, Source, Upstream, log_root},
    suggest,
    values::{MINUTE, period_or},
};
use crate::model::TableName;

const DATABASE_SCHEMES: [&str; 4] = ["postgres://", "postgresql://", "mysql://", "mariadb://"];
const DEFAULT_HASH_PARTITIONS: u8 = 4;
const MAX_HASH_PARTITIONS: u8 = 32;
const DEFAULT_OVERLAP_ROWS: u64 = 500_000;

impl JobFile {
    pub(super) fn is_of_database(&self) -> bool {
        let is_url = |url: &String| DATABASE_SCHEMES.iter().any(|scheme| url.starts_with(scheme));
        self.source.as_ref().is_some_and(is_url)
    }

    pub(super) fn is_of_table(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.starts_with("table:"))
    }

    pub(super) fn is_of_files(&self) -> bool {
        self.source.is_some() && !self.is_of_database() && !self.is_of_table()
    }
}

impl Reader {
    /// `name` is that of the job's entry in the config.
    pub(super) fn source(&self, name: &str, job: &JobFile) -> Result<Source, Fault> {
        let Some(written) = job.source.as_deref() else {
            return Ok(if job.sql.is_some() { Source::Query } else { Source::Nothing });
        };
        if job.is_of_database() {
            return Ok(Source::Database(Box::new(self.database(name, written, job)?)));
        }
        require(
            job.table.is_none() && job.query.is_none(),
            "source",
            "`table` and `query` need a postgres:// or mysql:// source",
        )?;
        if let Some(table) = written.strip_prefix("table:") {
            let upstream = self.upstream(table).map_err(|message| ("source", message))?;
            return Ok(Source::Table(upstream, job.on_upstream_removal));
        }
        Ok(Source::Files(Box::new(self.files(written, job)?)))
    }

    fn files(&self, written: &str, job: &JobFile) -> Result<FileSource, Fault> {
        let root = self.around.folder(written).map_err(|message| ("source", message))?;
        let home = self.home();
        let former = job
            .moved_from
            .as_deref()
            .map(|it| format!("{}/", it.trim_start_matches("./").trim_end_matches('/')));
        require(
            former.is_none() || job.start_after.is_none(),
            "moved_from",
            "a moved file is new to `start_after`, so it would be loaded. With the old `source`, \
             run `lakemark skip --until` with that time, and then take `start_after` out",
        )?;
        let named = former.as_ref().unwrap_or(&root);
        let label = named.strip_prefix(&home).unwrap_or(named).to_owned();
        let (target, work_folder) = self.places(job)?;
        let delivery = delivery(job)?;
        let pattern = job.path_pattern.clone().map(|pattern| pattern.0);
        let is_dated = pattern.as_ref().is_some_and(|pattern| pattern.is_dated());
        require(
            job.look_back.is_none() || is_dated,
            "look_back",
            "`look_back` needs a `path_pattern` that starts with dated folders, such as \
             \"{year}/{month}/{day}/*\"",
        )?;

        Ok(FileSource {
            root,
            label,
            has_moved: former.is_some(),
            home,
            own_folders: vec![target, work_folder, format!("{}/", self.state)],
            include: job.include.iter().map(|glob| glob.0.clone()).collect(),
            exclude: job.exclude.iter().map(|glob| glob.0.clone()).collect(),
            pattern,
            path_date: job.path_date.clone().filter(|name| !name.is_empty()),
            start_after: job.start_after.as_ref().map(|time| time.0.0),
            look_back: job.look_back.as_ref().map(|period| period.0.0),
            delivery,
        })
    }

    /// The folder that holds the state, with its last slash. Empty if there is none, or it is `/`.
    pub(super) fn home(&self) -> String {
        let home = Path::new(&self.state)
            .parent()
            .and_then(Path::to_str)
            .filter(|home| home.starts_with('/') && *home != "/");
        home.map(|home| format!("{home}/")).unwrap_or_default()
    }

    fn database(&self, name: &str, url: &str, job: &JobFile) -> Result<DatabaseSource, Fault> {
        check_database_url(url)?;
        let rows = match (&job.table, &job.query) {
            (Some(table), None) => Rows::Table(TableName::parse(table)),
            (None, Some(query)) => Rows::Query(query.trim().trim_end_matches(';').to_owned()),
            _ => {
                return Err((
                    "source",
                    "a database source needs one of `table`, `tables` and `query`".into(),
                ));
            }
        };
        let partitions = job.hash_partitions.map_or(DEFAULT_HASH_PARTITIONS, NonZero::get);
        require(
            partitions <= MAX_HASH_PARTITIONS
                && (job.hash_field.is_some() || job.hash_partitions.is_none()),
            "hash_partitions",
            "`hash_partitions` needs `hash_field`, and may be 32 at most",
        )?;

        Ok(DatabaseSource {
            url: url.to_owned(),
            rows,
            tls: job.tls,
            tls_ca: job.tls_ca.as_deref().map(&self.around.absolute),
            log: self.log(name, job)?,
            parallel: job.hash_field.clone().map(|field| (field, partitions)),
            allow_row_security: job.allow_row_security,
            password: job.password.clone().map(|secret| secret.0),
            bookmark_keys: job.bookmark_keys.clone(),
            overlap: period_or(&job.overlap, 5 * MINUTE),
            overlap_rows: job.overlap_rows.map_or(DEFAULT_OVERLAP_ROWS, NonZero::get),
        })
    }

    /// A job's table if `name` has no `/`, and otherwise the table there or in Glue.
    pub(super) fn upstream(&self, name: &str) -> Result<Upstream, String> {
        if let Some(table) = name.strip_prefix("glue:") {
            glue_table(table)
                .map_err(|_| format!("write {name:?} as glue:DATABASE.TABLE, in lower case"))?;
            return Ok(Upstream::at(name, format!("{name}/")));
        }
        if name.contains('/') {
            return Ok(Upstream::at(name, self.around.table_folder(name)?));
        }
        let (written, name) = (name, &*self.current_name(name));
        let member = self.member_named(name).transpose().map_err(|(_, message)| message)?;
        let Some(job) = self.jobs.get(name).map(|job| &job.whole).or(member.as_ref()) else {
            let nearest = suggest(name, self.jobs.keys().map(String::as_str));
            return Err(format!(
                "there is no job {name:?} (a table's location has a `/` in it){nearest}"
            ));
        };
        if job.is_family() {
            return Err(format!("{name:?} is a family; name one of its tables, as {name}.TABLE"));
        }
        let (target, work_folder) =
            self.places(job).map_err(|_| format!("job {name:?} has no usable `target`"))?;
        let glue_table = job.glue_table.as_deref().and_then(|written| glue_table(written).ok());
        Ok(Upstream {
            name: written.to_owned(),
            format: Some(job.table_format),
            log_root: log_root(job.table_format, &target, &work_folder, glue_table.as_ref()),
            data_root: target,
        })
    }
}

/// What announces that files are complete, if the job waits for that.
fn delivery(job: &JobFile) -> Result<Option<Delivery>, Fault> {
    let delivery = match (&job.wait_for, &job.manifest) {
        (Some(_), Some(_)) => {
            return Err(("manifest", "set `wait_for` or `manifest`, not both".into()));
        }
        (Some(marker), None) => {
            require(
                !marker.is_empty() && !marker.contains(['/', '*', '?']),
                "wait_for",
                "`wait_for` is a file's name, not a path or a glob, such as \"_SUCCESS\"",
            )?;
            Some(Delivery::Marker(marker.clone()))
        }
        (None, Some(glob)) => Some(Delivery::Manifest(glob.0.clone())),
        (None, None) if job.preset == Some(Preset::RedshiftUnload) => {
            "*manifest".parse().ok().map(Delivery::Manifest)
        }
        (None, None) => None,
    };
    Ok(delivery)
}

fn check_database_url(url: &str) -> Result<(), Fault> {
    let address = url.split_once("://").map_or("", |(_, rest)| rest);
    let has_password = address.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'));
    require(
        !has_password,
        "source",
        "the URL holds a password; take it out, and set `password = \"env:NAME\"` or \
         \"secretsmanager:ID\"",
    )?;
    require(
        !address.contains('?'),
        "source",
        "the URL takes no parameters; use `password`, `tls` and `tls_ca`",
    )?;
    let names_all = address.split_once('@').and_then(|(_, rest)| rest.split_once('/'));
    require(
        names_all.is_some_and(|(host, database)| !host.is_empty() && !database.is_empty()),
        "source",
        "write the URL as SCHEME://USER@HOST[:PORT]/DATABASE",
    )
}
