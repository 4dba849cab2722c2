//! What a Delta log's actions add up to.

use std::collections::BTreeMap;

use lakemark_formats::Field;

use super::{
    action::{Action, Metadata, Protocol, Remove, Txn},
    entry::ENGINE,
    schema,
};
use crate::{
    Error, Result,
    model::{Time, data_file::unescaped},
    table::{
        Removal, Snapshot,
        snapshot::{Description, JOB_PROPERTY},
    },
};

/// Set, it would let the record of the last commit expire.
const TXN_RETENTION_PROPERTY: &str = "delta.setTransactionRetentionDuration";

/// A table may list these. Column mapping and deletion vectors are refused only once they are used.
const READER_FEATURES: [&str; 4] =
    ["timestampNtz", "vacuumProtocolCheck", "columnMapping", "deletionVectors"];
const WRITER_FEATURES: [&str; 2] = ["appendOnly", "invariants"];

/// What a [`Snapshot`] of a Delta table has besides its files.
#[derive(Clone, Debug, Default)]
pub(in crate::table) struct Header {
    /// The version of the latest checkpoint that is known.
    pub(super) checkpoint: Option<u64>,
    /// The latest checkpoint is damaged, which stops other engines until a new one is written.
    pub(super) has_bad_checkpoint: bool,
    pub(super) protocol: Protocol,
    pub(super) metadata: Metadata,
    pub(super) txns: BTreeMap<String, Txn>,
    pub(super) tombstones: BTreeMap<String, Remove>,
}

impl Header {
    fn property(&self, name: &str) -> Option<&str> {
        self.metadata.configuration.get(name)?.as_deref()
    }
}

fn refusal(table: &Snapshot, what: &str, verb: &str) -> Error {
    Error::blocked(format!(
        "the Delta table at {} uses {what}, which Lakemark cannot {verb}. Drop that from the \
         table, or use another table",
        table.root
    ))
}

impl Snapshot {
    pub(super) fn apply(&mut self, version: u64, actions: impl IntoIterator<Item = Action>) {
        self.version = version;
        for action in actions {
            if let Some(protocol) = action.protocol {
                self.delta.protocol = protocol;
            }
            if let Some(metadata) = action.meta_data {
                self.delta.metadata = metadata;
            }
            if let Some(txn) = action.txn {
                self.delta.txns.insert(txn.app_id.clone(), txn);
            }
            if let Some(remove) = action.remove {
                let name = unescaped(&remove.path).into_owned();
                // A commit that gives a file a deletion vector both adds and removes it, in either
                // order.
                if self.files.get(&name).is_none_or(|(_, added)| *added < version) {
                    self.files.remove(&name);
                    self.delta.tombstones.insert(name, remove);
                }
            }
            if let Some(add) = action.add {
                let name = add.name().into_owned();
                self.delta.tombstones.remove(&name);
                self.files.insert(name, (add, version));
            }
        }
    }

    /// Fails if `actions` show that a commit of Lakemark's is missing before them: each raises the
    /// job's `txn` by one.
    pub(super) fn check_next(&self, actions: &[Action]) -> Result<(), String> {
        let app_id = format!("{ENGINE}{}", self.delta.metadata.id);
        let mut txns = actions.iter().filter_map(|action| action.txn.as_ref());
        match txns.find(|txn| txn.app_id == app_id).zip(self.delta.txns.get(&app_id)) {
            Some((next, last)) if next.version != last.version.saturating_add(1) => Err(format!(
                "it or an entry before it is not as it was written: the job's commit {} follows \
                 commit {}",
                next.version, last.version
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn needs_checkpoint(&self, interval: u64) -> bool {
        let Header { checkpoint, has_bad_checkpoint, .. } = self.delta;
        self.iceberg.is_none()
            && (has_bad_checkpoint || self.version >= checkpoint.unwrap_or(0) + interval)
    }

    pub(crate) fn has_removals_before(&self, time: Time) -> bool {
        let mut removals = self.delta.tombstones.values();
        removals.any(|file| file.deletion_timestamp.unwrap_or(0) < time.timestamp_millis())
    }

    pub(crate) fn is_append_only(&self) -> bool {
        self.delta
            .property("delta.appendOnly")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(crate) fn check_removable(&self) -> Result<()> {
        if self.is_append_only() {
            Err(refusal(self, "delta.appendOnly", "remove rows under"))
        } else {
            Ok(())
        }
    }
}

impl Description for Header {
    fn id(&self) -> &str {
        &self.metadata.id
    }

    fn job(&self) -> Option<&str> {
        self.property(JOB_PROPERTY)
    }

    fn txn(&self, app_id: &str) -> u64 {
        self.txns.get(app_id).map_or(0, |txn| txn.version.max(0).cast_unsigned())
    }

    fn partition_columns(&self) -> &[String] {
        &self.metadata.partition_columns
    }

    fn columns(&self, table: &Snapshot) -> Result<Vec<Field>> {
        schema::parse(&self.metadata.schema_string).map_err(|cause| refusal(table, &cause, "read"))
    }

    fn removals(&self, root: &str) -> BTreeMap<String, Removal> {
        let removal = |file: &Remove| {
            let at = file.deletion_timestamp.and_then(Time::from_timestamp_millis);
            (file.location(root), Removal { at, size: file.size })
        };
        self.tombstones.values().map(removal).collect()
    }

    fn check_readable(&self, table: &Snapshot) -> Result<()> {
        let mut features = self.protocol.reader_features.iter().flatten();
        let unknown =
            if self.property("delta.columnMapping.mode").is_some_and(|mode| mode != "none") {
                Some("columnMapping")
            } else if table.files().any(|file| file.deletion_vector.is_some()) {
                Some("deletionVectors")
            } else if self.protocol.min_reader_version > 3 {
                Some("a reader version above 3")
            } else {
                features
                    .find(|feature| !READER_FEATURES.contains(&feature.as_str()))
                    .map(String::as_str)
            };
        unknown.map_or(Ok(()), |feature| Err(refusal(table, feature, "read")))
    }

    fn check_writable(&self, table: &Snapshot) -> Result<()> {
        let listed = self.protocol.writer_features.iter().flatten().map(String::as_str);
        let mut unknown: Vec<_> =
            listed.filter(|feature| !WRITER_FEATURES.contains(feature)).collect();
        unknown.extend(match self.protocol.min_writer_version {
            0..=2 | 7 => None,
            3 => Some("checkConstraints (writer version 3)"),
            4 => Some("changeDataFeed or generatedColumns (writer version 4)"),
            5 => Some("columnMapping (writer version 5)"),
            6 => Some("identityColumns (writer version 6)"),
            _ => Some("a writer version above 7"),
        });
        if schema::has_invariants(&self.metadata.schema_string) {
            unknown.push("column invariants or NOT NULL columns");
        }
        if self.property(TXN_RETENTION_PROPERTY).is_some() {
            unknown.push(TXN_RETENTION_PROPERTY);
        }

        if unknown.is_empty() { Ok(()) } else { Err(refusal(table, &unknown.join(", "), "write")) }
    }
}
