//! A transaction as the metadata of an Iceberg commit.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use lakemark_formats::Schema;
use serde_json::json;

use super::{
    Header, Options,
    header::{RETYPED_PROPERTY, TXN_PROPERTY},
    home::{location_of, path_of},
    ids,
    manifest::{self, Manifest},
    metadata::{Commit, Metadata, SPELLINGS_PROPERTY},
    schema::{self, Node, Spellings},
    spec::{PartitionField, Spec},
};
use crate::{
    Error, Result,
    model::{DataFile, DatePart},
    table::{
        Operation, Transaction, partition,
        snapshot::{JOB_PROPERTY, schema_mark_id},
    },
};

/// Keys of a commit's summary. With the first, it is Lakemark's and has changed no stored value.
pub(super) const KEEPS_VALUES: &str = "lakemark.keeps-values";
pub(super) const CHANGES_SCHEMA: &str = "lakemark.changes-schema";
/// See [`Transaction::erasure`].
pub(super) const ERASURE: &str = "lakemark.erasure";
/// Its manifests do not say which files it removed.
pub(super) const RESTARTS: &str = "lakemark.restarts";

/// A commit, ready to be written.
pub(super) struct Change {
    pub(super) metadata: Metadata,
    pub(super) nodes: Vec<Node>,
    pub(super) manifests: Vec<Arc<Manifest>>,
    /// The manifests that are new, and their list, by location.
    pub(super) files: Vec<(String, Bytes)>,
    /// A UUID that no other attempt has.
    pub(super) unique: String,
}

pub(super) fn adds<'a>(
    transaction: &Transaction<'a>,
) -> impl Iterator<Item = &'a DataFile> + use<'a> {
    transaction.edits.iter().flat_map(|edit| edit.adds)
}

/// The schema after `transaction` and its last id, or `None` if its files have other ids.
pub(super) fn next_schema(
    transaction: &Transaction,
    base: Option<&Header>,
    options: &Options,
) -> Option<(Vec<Node>, i32)> {
    let mut nodes = match &transaction.schema {
        Some((schema, _)) => {
            let hidden = hidden(transaction, schema, base, options);
            let is_shown = |name: &str| !hidden.iter().any(|(part, _)| part.column() == name);
            schema
                .stored()
                .iter()
                .filter(|field| is_shown(field.name()))
                .map(|field| Node::of(field))
                .collect()
        }
        None => base?.nodes.clone(),
    };
    let last_id = ids::agree(&mut nodes, base, adds(transaction))?;
    schema::keep_comments(&mut nodes, base.map_or(&[], |base| &base.nodes));
    Some((nodes, last_id))
}

/// The date parts that are no columns, each with the name of its source. One that is a column stays
/// one. A worker may finish the commit of one with another config, so its own adds to the table's.
fn hidden(
    transaction: &Transaction,
    schema: &Schema,
    base: Option<&Header>,
    options: &Options,
) -> Vec<(DatePart, String)> {
    let parts: Vec<_> = match transaction.repartition {
        Some(hidden) => hidden.iter().filter_map(|(of, unit)| DatePart::hidden(of, unit)).collect(),
        None => base
            .iter()
            .flat_map(|base| base.hidden_parts())
            .chain(options.date_parts.clone())
            .collect(),
    };
    let stored = schema.stored();
    let is_column = |part: &DatePart| {
        base.is_some_and(|base| base.nodes.iter().any(|node| node.name == part.column()))
    };
    let with_source =
        |part: DatePart| part.hidden_source(&stored).map(|source| (part, source.to_owned()));
    parts.into_iter().filter(|part| !is_column(part)).filter_map(with_source).collect()
}

impl Change {
    /// `metadata` is that of `base`, or of a new table.
    pub(super) fn new(
        transaction: &Transaction,
        base: Option<&Header>,
        mut metadata: Metadata,
        options: &Options,
    ) -> Result<Self> {
        let (nodes, last_column_id) = next_schema(transaction, base, options)
            .ok_or_else(|| Error::bug("a commit's files have other ids than its table"))?;
        let nonce = transaction.runtime.random();
        let unique = format!(
            "{:08x}-{:04x}-4000-8{:03x}-{:012x}",
            nonce >> 32,
            nonce >> 16 & 0xffff,
            nonce & 0xfff,
            transaction.txn
        );
        metadata.last_column_id = last_column_id;
        let mut change = Self { metadata, nodes, manifests: Vec::new(), files: Vec::new(), unique };

        let mut summary = BTreeMap::new();
        let mut restarts = false;
        if let Some((schema, mark)) = &transaction.schema {
            change.set_txn(&schema_mark_id(transaction.table_id), *mark);
            change.set_schema(base, options);
            restarts = change.set_spec(transaction, schema, base, options)?;
        }
        change.set_txn(&transaction.plan_mark.0, transaction.plan_mark.1);
        for id in [&transaction.app_id].into_iter().chain(&transaction.outcome_id) {
            change.set_txn(id, transaction.txn);
        }
        let metadata = &mut change.metadata;
        metadata.properties.entry(JOB_PROPERTY.to_owned()).or_insert(transaction.job.to_owned());

        let parent = metadata.current();
        let flags = [
            (
                KEEPS_VALUES,
                transaction.edits.iter().all(|edit| edit.operation != Operation::ChangeColumn),
            ),
            (
                CHANGES_SCHEMA,
                parent.is_none_or(|parent| parent.schema_id != Some(metadata.current_schema_id)),
            ),
            (RESTARTS, restarts),
        ];
        summary.extend(
            flags
                .into_iter()
                .filter(|(_, is_so)| *is_so)
                .map(|(key, _)| (key.to_owned(), "true".to_owned())),
        );
        summary.extend(transaction.erasure.map(|id| (ERASURE.to_owned(), id.to_owned())));
        let id = (nonce >> 1).cast_signed();
        let mut commit = Commit {
            sequence_number: metadata.last_sequence_number + 1,
            snapshot_id: id,
            parent_snapshot_id: parent.map(|parent| parent.snapshot_id),
            // Earlier metadata files are found by their times, so no two have the same.
            timestamp_ms: transaction.now.timestamp_millis().max(metadata.last_updated_ms + 1),
            summary,
            manifest_list: format!(
                "{}/metadata/snap-{id}-{}.avro",
                metadata.location, change.unique
            ),
            schema_id: Some(metadata.current_schema_id),
        };
        change.set_files(transaction, base, &commit)?;
        change.note_retype(base, commit.sequence_number);
        commit.summary.extend(change.summary(transaction, id));
        let list = manifest::write_list(&commit, &change.manifests, |spec| change.types(spec));
        change.files.push((location_of(&commit.manifest_list), list));

        let earlier = base.map(|base| path_of(&base.file.location));
        change.metadata.push(commit, earlier.as_deref());
        if restarts || transaction.erasure.is_some() {
            change.metadata.keep_only(&[id].into());
        } else if let Some(retention) = options.retention {
            change.metadata.expire((transaction.now - retention).timestamp_millis());
        }
        Ok(change)
    }

    /// A rollback brings files back and not their schema, so they would seem to lack the field.
    fn note_retype(&mut self, base: Option<&Header>, sequence: u64) {
        let names = schema::names(&self.nodes);
        let retires = base.is_some_and(|base| base.names.keys().any(|id| !names.contains_key(id)));
        if retires
            && self.manifests.iter().flat_map(|it| it.live()).all(|it| it.file_sequence == sequence)
        {
            self.metadata.properties.insert(RETYPED_PROPERTY.to_owned(), sequence.to_string());
        }
    }

    fn set_txn(&mut self, app_id: &str, txn: u64) {
        self.metadata.properties.insert(format!("{TXN_PROPERTY}{app_id}"), txn.to_string());
    }

    /// Another engine may have put the same fields in another order, which then stays.
    fn set_schema(&mut self, base: Option<&Header>, options: &Options) {
        let by_id = |nodes| {
            let alone = |node: &Node| (node.id, node.without_children());
            schema::all(nodes).into_iter().map(alone).collect::<BTreeMap<_, _>>()
        };
        if let Some(base) = base.filter(|base| by_id(&base.nodes) == by_id(&self.nodes)) {
            self.nodes = base.nodes.clone();
            return;
        }
        let (metadata, mut spellings) = (&mut self.metadata, Spellings::new());
        let mut json = schema::to_json(&self.nodes, options.in_lower_case, &mut spellings);
        let ids = metadata.schemas.iter().filter_map(|schema| schema["schema-id"].as_i64());
        metadata.current_schema_id = ids.max().map_or(0, |last| last as i32 + 1);
        json["schema-id"] = metadata.current_schema_id.into();
        metadata.schemas.push(json);
        metadata.keep_sort_orders_of(&schema::names(&self.nodes));
        metadata.properties.remove(SPELLINGS_PROPERTY);
        metadata.properties.extend(
            (!spellings.is_empty())
                .then(|| (SPELLINGS_PROPERTY.to_owned(), json!(spellings).to_string())),
        );
    }

    /// Returns whether the table's history must start anew. Engines fail on a spec whose source
    /// column is gone, as it is once that has a new type and so a new id.
    fn set_spec(
        &mut self,
        transaction: &Transaction,
        schema: &Schema,
        base: Option<&Header>,
        options: &Options,
    ) -> Result<bool> {
        let hidden = hidden(transaction, schema, base, options);
        let names = partition::columns(schema, transaction.partition_by)?;
        let mut fields: Vec<_> = names
            .iter()
            .map(|name| PartitionField::of(name, &hidden, &self.nodes))
            .collect::<Result<_>>()?;
        let meaning = |field: &PartitionField| (field.source_id, field.transform.clone());
        if base
            .is_some_and(|base| base.spec.fields.iter().map(meaning).eq(fields.iter().map(meaning)))
        {
            return Ok(false);
        }

        let metadata = &mut self.metadata;
        for field in &mut fields {
            let mut earlier = metadata.partition_specs.iter().flat_map(|spec| &spec.fields);
            field.field_id = earlier
                .find(|it| meaning(it) == meaning(field))
                .map_or(metadata.last_partition_id + 1, |it| it.field_id);
            metadata.last_partition_id = metadata.last_partition_id.max(field.field_id);
            if options.in_lower_case {
                field.name = field.name.to_lowercase();
            }
        }
        let specs = &mut metadata.partition_specs;
        metadata.default_spec_id = specs.iter().map(|spec| spec.spec_id + 1).max().unwrap_or(0);
        let count = specs.len();
        specs.retain(|spec| spec.fields.iter().all(|field| field.source(&self.nodes).is_some()));
        let restarts = specs.len() < count;
        specs.push(Spec { spec_id: metadata.default_spec_id, fields });
        match metadata.other_refs().next().filter(|_| restarts) {
            Some(name) => Err(Error::blocked(format!(
                "a partition's column changes its type, which ends the table's earlier snapshots. \
                 Drop its tag or branch {name:?}, and run again"
            ))),
            None => Ok(restarts),
        }
    }
}
