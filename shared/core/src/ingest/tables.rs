//! Refusing to load another table's data files as loose files. Only its log says which of them
//! count, so deleted rows would come back and rewritten ones would repeat.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::select::split;
use crate::{
    Error, ErrorKind, Result,
    config::FileSource,
    ports::{Object, Store},
};

const DELTA_LOG: &str = "_delta_log/";
const ICEBERG_METADATA: &str = "metadata/";
const DATA_EXTENSIONS: [&str; 3] = [".parquet", ".orc", ".avro"];
const CONCURRENT_LISTINGS: usize = 16;

/// A table's folder, and the kind of table.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum TableFolder<'a> {
    Delta(&'a str),
    Iceberg(&'a str),
}

impl<'a> TableFolder<'a> {
    /// The table whose log has the file at `location`, if any.
    fn of_log_file(location: &'a str) -> Option<Self> {
        let (folder, name) = split(location);
        let above = |inner| folder.strip_suffix(inner).filter(|above: &&str| above.ends_with('/'));
        let delta = above(DELTA_LOG).filter(|_| name.ends_with(".json")).map(Self::Delta);
        let is_metadata = name.ends_with(".metadata.json") || name.ends_with(".metadata.json.gz");
        delta.or(above(ICEBERG_METADATA).filter(|_| is_metadata).map(Self::Iceberg))
    }

    fn root(&self) -> &'a str {
        let (Self::Delta(root) | Self::Iceberg(root)) = self;
        root
    }

    fn refusal(&self) -> Error {
        let kind = if matches!(self, Self::Delta(_)) { "a Delta" } else { "an Iceberg" };
        let remedy = format!("Follow it with `source = \"table:{}\"`", self.root());
        Error::config(format!(
            "{} is {kind} table, whose files also hold rows that were deleted or rewritten. \
             {remedy}, or leave its folder out with `exclude`",
            self.root()
        ))
    }
}

/// Fails if a listing of the source shows that a file that the job admits is a table's.
pub(crate) fn check_listing(source: &FileSource, listed: &[Object]) -> Result<()> {
    let tables: BTreeSet<_> =
        listed.iter().filter_map(|file| TableFolder::of_log_file(&file.location)).collect();
    let has_admitted = |table: &&TableFolder| {
        listed
            .iter()
            .any(|file| file.location.starts_with(table.root()) && source.admits_file(file))
    };
    tables.iter().find(has_admitted).map_or(Ok(()), |table| Err(table.refusal()))
}

/// Fails if one of the files at `locations` is a table's, going by the folders above it. An event
/// comes with no listing, and a listing may end before it reaches the log.
pub(super) async fn check_folders<'a>(
    store: &dyn Store,
    source: &FileSource,
    locations: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let mut logs = BTreeSet::new();
    for location in locations {
        if let Some(table) = TableFolder::of_log_file(location) {
            return Err(table.refusal());
        }
        if DATA_EXTENSIONS.iter().any(|extension| location.ends_with(extension)) {
            logs.extend(possible_logs(source, split(location).0));
        }
    }

    let check = async |log: String| {
        let page = match store.list(&log, None, None).await {
            // The job need not be allowed to look above its source.
            Err(error) if error.is(ErrorKind::Blocked) && !log.starts_with(&source.root) => {
                return Ok(());
            }
            page => page?,
        };
        let table = page.objects.iter().find_map(|file| TableFolder::of_log_file(&file.location));
        table.map_or(Ok(()), |table| Err(table.refusal()))
    };
    stream::iter(logs).map(check).buffered(CONCURRENT_LISTINGS).try_collect().await
}

/// Where the log would be of a table that has data files in `folder`.
fn possible_logs(source: &FileSource, mut folder: &str) -> Vec<String> {
    let mut logs = Vec::new();
    while let Some(path) = folder.strip_suffix('/').filter(|path| !path.ends_with(":/")) {
        let (above, name) = split(path);
        let is_iceberg_part = matches!(name, "data" | "metadata") && !above.ends_with("://");
        let is_partition = name.contains('=');
        if is_iceberg_part {
            logs.push(format!("{above}{ICEBERG_METADATA}"));
        }
        if !is_partition {
            logs.push(format!("{folder}{DELTA_LOG}"));
        }
        // A source may be one partition of a table.
        if folder.len() <= source.root.len() && !is_partition {
            break;
        }
        folder = above;
    }
    logs
}
