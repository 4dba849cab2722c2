//! What follows from a job's settings: its folders, its files' keys and the digest of its options.

use super::{FileSource, Rule, Settings, Source, TableFormat};
use crate::{
    Error, Result,
    model::{CatalogName, Time, digest::digest, error::shell_word, sql::Environment},
};

const S3_KEY_BYTES: usize = 1024;
/// What Linux allows in a path.
const PATH_BYTES: usize = 4096;

/// The length of [`Settings::reading_digest`], which held bookmarks store.
const HOLD_DIGEST_LENGTH: usize = 12;

impl Settings {
    /// Puts the job and the run on every line that is logged within it.
    pub(crate) fn log_span(&self, run: &str) -> tracing::Span {
        tracing::info_span!("run", job = self.name.as_str(), run_id = run)
    }

    /// The key for what a user wrote: a key, a location, or a path below the source.
    pub(crate) fn key_of(&self, written: &str) -> Result<String> {
        let source = self.file_source()?;
        let written = written.trim_start_matches("./");
        let is_location = written.starts_with("s3://") || written.starts_with('/');
        let is_elsewhere = is_location && !written.starts_with(&source.root);
        let is_key = written.starts_with(&source.label) || is_elsewhere;
        Ok(if is_key { written.to_owned() } else { source.key(written) })
    }

    pub(crate) fn sql_environment(&self, now: Time, threads: usize) -> Environment {
        let memory_bytes = self.shaping.sql.as_ref().map_or(0, |sql| sql.memory_bytes);
        Environment { zone: self.read.time_zone, now, memory_bytes, threads }
    }

    /// Its keys, with variables and defaults filled in. A webhook's path may be its secret.
    pub fn resolved(&self) -> toml::Table {
        fn hide_webhooks(keys: &mut toml::Table) {
            for (key, value) in keys {
                match value {
                    toml::Value::String(text) if key == "webhook" => {
                        let url = url::Url::parse(text).ok().filter(url::Url::has_host);
                        if let Some(url) = url {
                            *text = format!("{}/…", url.origin().ascii_serialization());
                        }
                    }
                    toml::Value::Table(keys) => hide_webhooks(keys),
                    toml::Value::Array(items) => {
                        items.iter_mut().filter_map(|it| it.as_table_mut()).for_each(hide_webhooks)
                    }
                    _ => {}
                }
            }
        }
        let mut keys = toml::Table::clone(&self.keys);
        hide_webhooks(&mut keys);
        keys
    }

    pub fn has_table(&self) -> bool {
        !matches!(self.source, Source::Nothing | Source::Family(_))
    }

    pub(crate) fn file_source(&self) -> Result<&FileSource> {
        self.files().ok_or_else(|| {
            let advice = match self.upstream() {
                Some(upstream) => {
                    format!(". Its rows come from {}, so name that job", upstream.name)
                }
                None => {
                    format!(". `lakemark runs {}` shows what it has loaded", shell_word(&self.name))
                }
            };
            Error::config(format!("job {:?} does not load files{advice}", self.name))
        })
    }

    pub(crate) fn is_plain_parquet(&self) -> bool {
        self.table_format == TableFormat::Parquet
    }

    pub(crate) fn is_iceberg(&self) -> bool {
        self.table_format == TableFormat::Iceberg
    }

    /// Its table is in a table bucket, whose service compacts it and cleans it up.
    pub fn is_managed(&self) -> bool {
        CatalogName::is_of_table_bucket(&self.target)
    }

    pub(crate) fn work_file(&self, path: &str) -> String {
        format!("{}{path}", self.work_folder)
    }

    pub(crate) fn tombstone_root(&self) -> String {
        self.work_file("tombstones/")
    }

    pub(crate) fn quarantine_root(&self) -> String {
        self.work_file("quarantine/rows/")
    }

    /// The room that the longest path of a data file leaves for its partition's folders.
    pub(crate) fn folder_bytes(&self) -> usize {
        /// A data file's name, as it is while the file is being written.
        const FILE_NAME_BYTES: usize = 90;
        let room = |root: &str| {
            let limit: usize = if root.starts_with("s3://") { S3_KEY_BYTES } else { PATH_BYTES };
            limit.saturating_sub(root.len() + FILE_NAME_BYTES)
        };
        room(&self.target).min(room(&self.work_file("staging/")))
    }

    /// Where data files are written. A glob would read them at once, so a plain table's wait
    /// outside it.
    pub(crate) fn staging_root(&self) -> String {
        if self.is_plain_parquet() { self.work_file("staging/") } else { self.target.clone() }
    }

    /// Where an upsert keeps its changes until they are merged into the table.
    pub(crate) fn upsert_input_root(&self) -> String {
        self.work_file("changes/")
    }

    /// Changes with the options that decide which rows a source gives. It is made from the config's own
    /// words, so that it stays the same from one release to the next.
    pub(crate) fn shaping_digest(&self) -> String {
        const KEYS: &str = "path_pattern path_date preset format encoding delimiter quote escape comment \
     header column_names skip_rows skip_footer trim records_path unnest sheet member_column \
     row_element null_values infer_types date_format timestamp_format decimal_comma time_zone \
     columns new_columns select drop rename constants hash hash_key filter transforms sql \
     expect primary_key order_by delete_when query";
        let spelt =
            KEYS.split(' ').filter_map(|key| Some(format!("{key} = {}\n", self.keys.get(key)?)));
        digest(spelt.collect::<String>().as_bytes())[..8].to_owned()
    }

    /// A hold for bad content lasts while the file and this stay the same.
    pub(crate) fn reading_digest(&self) -> String {
        let shaping = &self.shaping;
        let transforms: Vec<_> =
            shaping.transforms.iter().map(|transform| transform.name()).collect();
        let filter = shaping.filter.as_ref().map(|filter| filter.text());
        let mut reading = format!("{:?}{filter:?}{:?}{transforms:?}", self.read, shaping.constants);
        if let Some(sql) = &shaping.sql {
            reading += &format!("{}{}{:?}", sql.query.text(), sql.memory_bytes, sql.options);
        }
        for Rule { name, check, action } in &shaping.rules {
            reading += &format!("{name}{}{action:?}", check.text());
        }
        digest(reading.as_bytes())[..HOLD_DIGEST_LENGTH].to_owned()
    }
}

impl FileSource {
    /// The path of `location` below the source.
    pub(crate) fn path<'a>(&self, location: &'a str) -> &'a str {
        location.strip_prefix(&self.root).unwrap_or(location)
    }

    /// The start of paths below the source that a user means by `written`.
    pub(crate) fn prefix<'a>(&self, written: &'a str) -> &'a str {
        self.path(written).trim_start_matches("./")
    }

    /// What the ledger and `_source_file` call the file at `location`.
    pub(crate) fn key(&self, location: &str) -> String {
        format!("{}{}", self.label, self.path(location))
    }

    /// Where the file was when it got `key`, as far as that can be told if the source has changed.
    pub(crate) fn former_location(&self, key: &str) -> String {
        let is_absolute = key.starts_with('/') || key.starts_with("s3://");
        if is_absolute { key.to_owned() } else { format!("{}{key}", self.home) }
    }

    /// Where the file with `key` is, unless it came from an earlier source.
    pub(crate) fn location(&self, key: &str) -> Option<String> {
        Some(format!("{}{}", self.root, key.strip_prefix(&self.label)?))
    }
}

/// DMS names its change files by their time, and its full-load files `LOAD00000001.csv`. A parallel
/// load puts the segment or partition first, as in `SEGMENT1_LOAD00000001.csv`.
pub(crate) fn is_dms_full_load(location: &str) -> bool {
    let name = location.rsplit('/').next().unwrap_or_default();
    let is_numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_hexdigit());
    name.starts_with("LOAD") || name.rsplit_once("_LOAD").is_some_and(|(_, rest)| is_numbered(rest))
}

pub(crate) fn is_hidden_folder(name: &str) -> bool {
    (name.starts_with(['.', '_']) && !name.contains('=')) || name.ends_with(".lakemark")
}
