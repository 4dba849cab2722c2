//! A table's `metadata.json`. Members that mean nothing to Lakemark are kept as they are.

use std::collections::{BTreeMap, BTreeSet};

use lakemark_formats::FieldNames;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    schema::{self, Node, Spellings},
    spec::Spec,
};

pub(super) const SPELLINGS_PROPERTY: &str = "lakemark.fields";
/// Every commit writes the metadata whole, so these bound its cost. Followers reach older snapshots
/// through earlier metadata files.
const MAX_SNAPSHOTS: usize = 100;
const MAX_SCHEMAS: usize = 16;
const MAX_EARLIER_FILES: usize = 100;
/// Iceberg's own property for keeping more.
const MIN_SNAPSHOTS_PROPERTY: &str = "history.expire.min-snapshots-to-keep";
const MAIN: &str = "main";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub(super) struct Metadata {
    pub(super) format_version: u32,
    pub(super) table_uuid: String,
    pub(super) location: String,
    pub(super) last_sequence_number: u64,
    pub(super) last_updated_ms: i64,
    pub(super) last_column_id: i32,
    pub(super) current_schema_id: i32,
    pub(super) schemas: Vec<Value>,
    pub(super) default_spec_id: i32,
    pub(super) partition_specs: Vec<Spec>,
    pub(super) last_partition_id: i32,
    pub(super) properties: BTreeMap<String, String>,
    pub(super) current_snapshot_id: Option<i64>,
    refs: Map<String, Value>,
    pub(super) snapshots: Vec<Commit>,
    snapshot_log: Vec<Value>,
    pub(super) metadata_log: Vec<EarlierFile>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// What Iceberg calls a snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub(super) struct Commit {
    pub(super) sequence_number: u64,
    pub(super) snapshot_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) parent_snapshot_id: Option<i64>,
    pub(super) timestamp_ms: i64,
    pub(super) summary: BTreeMap<String, String>,
    pub(super) manifest_list: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) schema_id: Option<i32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct EarlierFile {
    pub(super) timestamp_ms: i64,
    pub(super) metadata_file: String,
}

fn unsorted() -> Value {
    json!({"order-id": 0, "fields": []})
}

impl Commit {
    pub(super) fn says(&self, key: &str) -> Option<&str> {
        self.summary.get(key).map(String::as_str)
    }
}

impl Metadata {
    /// That of a table before its first schema and commit.
    pub(super) fn new(id: &str, location: String) -> Self {
        let order = [("default-sort-order-id", json!(0)), ("sort-orders", json!([unsorted()]))];
        Self {
            format_version: 2,
            table_uuid: id.to_owned(),
            location,
            // Partition fields count from 1000.
            last_partition_id: 999,
            rest: order.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            ..Self::default()
        }
    }

    pub(super) fn commit(&self, id: i64) -> Option<&Commit> {
        self.snapshots.iter().rfind(|commit| commit.snapshot_id == id)
    }

    pub(super) fn current(&self) -> Option<&Commit> {
        self.commit(self.current_snapshot_id?)
    }

    /// The current commit, and those before it that are still here.
    pub(super) fn ancestry(&self) -> impl Iterator<Item = &Commit> {
        let parent = |commit: &&Commit| self.commit(commit.parent_snapshot_id?);
        std::iter::successors(self.current(), parent).take(self.snapshots.len())
    }

    pub(super) fn schema_json(&self, id: i32) -> Option<&Value> {
        self.schemas.iter().find(|schema| schema["schema-id"] == id)
    }

    pub(super) fn schema(&self, id: i32) -> Option<Vec<Node>> {
        let spellings = self.properties.get(SPELLINGS_PROPERTY).map(|it| serde_json::from_str(it));
        let spellings: Spellings = spellings.transpose().ok()?.unwrap_or_default();
        schema::parse(self.schema_json(id)?, &spellings)
    }

    pub(super) fn spec(&self, id: i32) -> Option<&Spec> {
        self.partition_specs.iter().find(|spec| spec.spec_id == id)
    }

    /// The names of its tags, and of its branches but the main one.
    pub(super) fn other_refs(&self) -> impl Iterator<Item = &String> {
        self.refs.keys().filter(|name| *name != MAIN)
    }

    /// Drops the sort orders that name a field other than `fields`, as engines fail on those.
    pub(super) fn keep_sort_orders_of(&mut self, fields: &FieldNames) {
        let Some(Value::Array(orders)) = self.rest.get_mut("sort-orders") else { return };
        let exists = |field: &Value| {
            field["source-id"].as_i64().is_some_and(|id| fields.contains_key(&(id as i32)))
        };
        let count = orders.len();
        orders.retain(|order| order["fields"].as_array().into_iter().flatten().all(exists));
        if orders.len() < count {
            orders.retain(|order| order["order-id"] != 0);
            orders.push(unsorted());
            self.rest.insert("default-sort-order-id".to_owned(), 0.into());
        }
    }

    /// Makes `commit` the current one. `earlier` is the file that this metadata came from.
    pub(super) fn push(&mut self, commit: Commit, earlier: Option<&str>) {
        let Commit { snapshot_id: id, timestamp_ms: now, .. } = commit;
        let timestamp_ms = std::mem::replace(&mut self.last_updated_ms, now);
        self.metadata_log.extend(
            earlier.map(|file| EarlierFile { timestamp_ms, metadata_file: file.to_owned() }),
        );
        self.metadata_log.drain(..self.metadata_log.len().saturating_sub(MAX_EARLIER_FILES));
        self.snapshot_log.push(json!({"timestamp-ms": now, "snapshot-id": id}));
        self.refs.entry(MAIN).or_insert(json!({"type": "branch"}))["snapshot-id"] = id.into();
        (self.current_snapshot_id, self.last_sequence_number) = (Some(id), commit.sequence_number);
        self.snapshots.push(commit);
    }

    /// Drops the commits that were outdated before `expiry_ms`, and those beyond the limits.
    pub(super) fn expire(&mut self, expiry_ms: i64) {
        let least =
            self.properties.get(MIN_SNAPSHOTS_PROPERTY).and_then(|count| count.parse().ok());
        let (mut kept, mut schemas, mut outdated_at) = (BTreeSet::new(), BTreeSet::new(), i64::MAX);
        for commit in self.ancestry() {
            schemas.insert(commit.schema_id);
            let is_wanted = outdated_at > expiry_ms
                && kept.len() < MAX_SNAPSHOTS
                && schemas.len() <= MAX_SCHEMAS;
            if !is_wanted && kept.len() >= least.unwrap_or(1) {
                break;
            }
            kept.insert(commit.snapshot_id);
            outdated_at = commit.timestamp_ms;
        }
        // A commit that is staged, or on another branch, is not an ancestor.
        let ancestors: BTreeSet<_> = self.ancestry().map(|commit| commit.snapshot_id).collect();
        let is_named = |id: i64| self.refs.values().any(|named| named["snapshot-id"] == id);
        let stays = |&Commit { snapshot_id: id, timestamp_ms, .. }: &Commit| {
            kept.contains(&id)
                || is_named(id)
                || (!ancestors.contains(&id) && timestamp_ms > expiry_ms)
        };
        let staying = self.snapshots.iter().filter(|commit| stays(commit));
        self.keep_only(&staying.map(|commit| commit.snapshot_id).collect());
    }

    /// Drops the other commits, and what only they needed.
    pub(super) fn keep_only(&mut self, ids: &BTreeSet<i64>) {
        self.snapshots.retain(|commit| ids.contains(&commit.snapshot_id));
        let is_kept =
            |entry: &Value| entry["snapshot-id"].as_i64().is_some_and(|id| ids.contains(&id));
        // A gap in this log would send a query by time to the wrong commit.
        let gone = self.snapshot_log.iter().rposition(|entry| !is_kept(entry));
        self.snapshot_log.drain(..gone.map_or(0, |last| last + 1));
        for key in ["statistics", "partition-statistics"] {
            if let Some(Value::Array(files)) = self.rest.get_mut(key) {
                files.retain(is_kept);
            }
        }

        // A batch that is under way may have been written under a recent schema.
        let recent = i64::from(self.current_schema_id) - MAX_SCHEMAS as i64;
        let used: BTreeSet<_> =
            self.snapshots.iter().filter_map(|it| it.schema_id.map(i64::from)).collect();
        self.schemas.retain(|schema| {
            schema["schema-id"].as_i64().is_some_and(|id| id > recent || used.contains(&id))
        });
    }
}
