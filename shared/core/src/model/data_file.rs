//! A table's data file. Manifests store it, in the form of a Delta log's `add`, so that form is
//! fixed.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use lakemark_formats::{FieldNames, Stats};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const ESCAPED_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'=').remove(b'-').remove(b'_').remove(b'.');

/// Rows by `_batch`, then by `_source_file`. Adopted rows have neither, and count under the empty
/// names.
pub(crate) type RowCounts = BTreeMap<String, BTreeMap<String, u64>>;

pub(crate) fn add_counts(counts: &mut RowCounts, more: RowCounts) {
    for (batch, files) in more {
        let ours = counts.entry(batch).or_default();
        for (file, count) in files {
            *ours.entry(file).or_default() += count;
        }
    }
}

/// A data file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct DataFile {
    /// A URI, so escaped once more than the file's name.
    pub(crate) path: String,
    pub(crate) partition_values: BTreeMap<String, Option<String>>,
    pub(crate) size: u64,
    pub(crate) modification_time: i64,
    pub(crate) data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tags: Option<BTreeMap<String, Option<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) deletion_vector: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) deletes: Option<Deletes>,
    /// Those of its Iceberg table, by which it is read. A file that is saved does not keep them.
    #[serde(skip)]
    pub(crate) field_names: Option<Arc<FieldNames>>,
}

/// The Iceberg position delete files that may take rows out of one data file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Deletes {
    /// What they call that file.
    pub(crate) of: String,
    /// The location and the size of each.
    pub(crate) files: Vec<(String, u64)>,
}

/// A path in the log as the file is really named. Engines differ in what they escape.
pub(crate) fn unescaped(path: &str) -> Cow<'_, str> {
    percent_decode_str(path).decode_utf8_lossy()
}

/// Whether a path in the log ignores the table's root, as other engines' may.
fn is_absolute(path: &str) -> bool {
    path.starts_with('/') || path.split_once(":/").is_some_and(|(scheme, _)| !scheme.contains('='))
}

/// Where the file is that the log of the table at `root` calls `path`.
pub(crate) fn locate(path: &str, root: &str) -> String {
    let name = unescaped(path);
    match path.split_once(":/") {
        Some(("file", _)) => format!("/{}", name["file:".len()..].trim_start_matches('/')),
        Some((scheme @ ("s3" | "s3a" | "s3n"), _)) => format!("s3{}", &name[scheme.len()..]),
        _ if is_absolute(path) => name.into_owned(),
        _ => format!("{root}{name}"),
    }
}

impl DataFile {
    /// A file's name as a path in the log.
    pub(crate) fn escape(name: &str) -> String {
        utf8_percent_encode(name, ESCAPED_IN_PATHS).to_string()
    }

    pub(crate) fn name(&self) -> Cow<'_, str> {
        unescaped(&self.path)
    }

    pub(crate) fn location(&self, root: &str) -> String {
        locate(&self.path, root)
    }

    /// `None` unless `column` is one of the file's partition columns, in any letter case.
    pub(crate) fn partition_value(&self, column: &str) -> Option<Option<&str>> {
        let mut values = self.partition_values.iter();
        let (_, value) = values.find(|(name, _)| name.eq_ignore_ascii_case(column))?;
        Some(value.as_deref())
    }

    pub(crate) fn tag(&self, name: &str) -> Option<&str> {
        self.tags.as_ref()?.get(name)?.as_deref()
    }

    pub(crate) fn set_tag(&mut self, (name, value): (String, String)) {
        self.tags.get_or_insert_default().insert(name, Some(value));
    }

    pub(crate) fn has_absolute_path(&self) -> bool {
        is_absolute(&self.path)
    }

    /// Empty where they are absent or unreadable, which rules nothing out.
    pub(crate) fn stats(&self) -> Stats {
        self.stats.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}
