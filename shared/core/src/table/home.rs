//! The one folder of each partition. A catalog keeps a single location for a partition of a plain
//! Parquet table, so its readers miss the files in any other.

use std::collections::BTreeMap;

use super::{
    Snapshot,
    partition::{self, Partition},
};
use crate::model::DataFile;

/// Where a partition's files go.
#[derive(Clone, PartialEq)]
pub(crate) struct Home {
    /// Below the table's root, such as `year=2026/month=10/`.
    pub(crate) folder: String,
    /// The partition as the log and the catalog spell it.
    pub(crate) values: BTreeMap<String, Option<String>>,
}

impl Home {
    /// The folder that Lakemark itself would make.
    pub(crate) fn new(columns: &[String], values: &[Option<String>]) -> Self {
        Self {
            folder: partition::folder(columns, values),
            values: partition::values(columns, values),
        }
    }

    /// The folder of a partition that has these `files`. If another writer spelt it otherwise, as
    /// `city=New York/` or `month=01/`, that is the one which the catalog already has.
    pub(crate) fn of(table: &Snapshot, partition: &Partition, files: &[&DataFile]) -> Self {
        let own = Self::new(table.partition_columns(), partition);
        let adopted = files.iter().find(|file| !own.has(file));
        adopted.map_or(own, |file| Self {
            folder: partition_folder(&file.name()).to_owned(),
            values: file.partition_values.clone(),
        })
    }

    pub(crate) fn has(&self, file: &DataFile) -> bool {
        partition_folder(&file.name()) == self.folder
    }
}

/// `path` up to and with its last `key=value` folder.
fn partition_folder(path: &str) -> &str {
    let folders = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
    let last = folders.rfind('=').and_then(|at| Some(at + folders[at..].find('/')? + 1));
    &folders[..last.unwrap_or(0)]
}
