//! One version of an Iceberg table, as a [`Snapshot`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lakemark_formats::{Field, FieldNames};
use serde_json::Value;

use super::{
    deletes::DeleteIndex,
    home::{MetadataFile, damaged, location_of},
    manifest::{Content, Entry, Manifest, Status},
    metadata::Metadata,
    metrics,
    schema::{self, Node},
    spec::{PartitionField, Spec},
};
use crate::{
    Error, Result,
    model::{CatalogName, DataFile, DatePart, Deletes, Time},
    table::{
        Removal, Snapshot,
        snapshot::{Description, JOB_PROPERTY},
    },
};

/// What precedes an application's id in the property that has its last transaction. A snapshot's
/// summary would not do, since other engines expire snapshots.
pub(super) const TXN_PROPERTY: &str = "lakemark.txn.";
/// The number of the last commit that retired a field id and replaced every file.
pub(super) const RETYPED_PROPERTY: &str = "lakemark.retyped";
const NAME_MAPPING_PROPERTY: &str = "schema.name-mapping.default";

/// What a [`Snapshot`] of an Iceberg table has besides its files.
#[derive(Debug)]
pub(in crate::table) struct Header {
    pub(super) file: MetadataFile,
    /// The current schema.
    pub(super) nodes: Vec<Node>,
    pub(super) spec: Spec,
    pub(super) manifests: Vec<Arc<Manifest>>,
    pub(super) names: Arc<FieldNames>,
    partition_columns: Vec<String>,
    /// The location that the paths of data files start from, if the table lies where it is read.
    base: Option<String>,
}

impl Header {
    /// `root` is what the table's reader takes for its folder.
    pub(super) fn new(
        file: MetadataFile,
        manifests: Vec<Arc<Manifest>>,
        root: &str,
    ) -> Result<Self> {
        let metadata = &file.metadata;
        let lacks = |what| damaged(&file.location, format_args!("it lacks its current {what}"));
        let nodes = metadata.schema(metadata.current_schema_id).ok_or_else(|| lacks("schema"))?;
        let spec =
            metadata.spec(metadata.default_spec_id).ok_or_else(|| lacks("partitions"))?.clone();
        let base = format!("{}/", location_of(&metadata.location).trim_end_matches('/'));
        let is_at_root = base == root
            || matches!(CatalogName::split(root), Some((CatalogName::S3Tables { .. }, _)));

        let names = Arc::new(schema::names(&nodes));
        let (base, partition_columns) = (is_at_root.then_some(base), Vec::new());
        let mut header = Self { file, nodes, spec, manifests, names, partition_columns, base };
        header.partition_columns =
            header.partition_fields().map(|(_, column)| column.name).collect();
        Ok(header)
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.file.metadata
    }

    /// Another team's hidden partitions stay hidden.
    fn partition_fields(&self) -> impl Iterator<Item = (&PartitionField, Field)> {
        let shown =
            self.spec.fields.iter().filter(|field| !field.is_hidden() || self.job().is_some());
        shown.filter_map(|field| Some((field, field.column(&self.nodes)?)))
    }

    /// The partition columns that are no columns to other engines.
    pub(in crate::table) fn hidden_columns(&self) -> impl Iterator<Item = Field> {
        self.partition_fields().filter(|(field, _)| field.is_hidden()).map(|(_, column)| column)
    }

    pub(super) fn hidden_parts(&self) -> impl Iterator<Item = DatePart> {
        let part = |field: &PartitionField| {
            DatePart::hidden(&field.source(&self.nodes)?.name, &field.transform)
        };
        self.spec.fields.iter().filter_map(part)
    }

    pub(in crate::table) fn other_ref(&self) -> Option<&str> {
        self.metadata().other_refs().next().map(String::as_str)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.manifests.iter().flat_map(|manifest| &manifest.entries)
    }

    /// The path that a [`DataFile`] has for one in a manifest.
    pub(super) fn path_of(&self, path: &str) -> String {
        let location = location_of(path);
        match self.base.as_ref().and_then(|base| location.strip_prefix(base)) {
            Some(relative) => DataFile::escape(relative),
            None => location.replace('%', "%25"),
        }
    }

    /// The data files among `entries`, each with the delete files among them that may apply to it.
    /// `earlier` spares the work for those that it has.
    pub(super) fn data_files<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry> + Clone,
        earlier: Option<&Snapshot>,
    ) -> Vec<(DataFile, u64)> {
        let index = DeleteIndex::of(entries.clone());
        let earlier = earlier
            .filter(|earlier| earlier.iceberg.as_ref().is_some_and(|it| it.nodes == self.nodes));
        let data_file = |entry: &Entry| {
            let applying = index.applying_to(entry).into_iter();
            let files: Vec<_> = applying.map(|file| (location_of(&file.path), file.size)).collect();
            let deletes =
                (!files.is_empty()).then(|| Deletes { of: entry.file.path.clone(), files });
            let file =
                DataFile { path: self.path_of(&entry.file.path), deletes, ..DataFile::default() };
            let known = earlier.and_then(|earlier| earlier.live(&file));
            let file = known.cloned().unwrap_or_else(|| self.describe(file, entry));
            (DataFile { modification_time: self.time_of(entry), ..file }, entry.sequence)
        };
        entries.filter(|entry| entry.file.content == Content::Data).map(data_file).collect()
    }

    fn describe(&self, file: DataFile, Entry { file: described, .. }: &Entry) -> DataFile {
        let mut stats = metrics::bounds(&described.metrics, &self.nodes);
        stats.num_records = Some(described.rows).filter(|_| file.deletes.is_none());
        let spec = self.metadata().spec(described.spec_id);
        let values =
            |spec: &Spec| spec.values(&described.partition, &self.nodes, self.job().is_some());
        DataFile {
            partition_values: spec.map(values).unwrap_or_default(),
            size: described.size,
            data_change: true,
            stats: serde_json::to_string(&stats).ok(),
            field_names: Some(self.names.clone()),
            ..file
        }
    }

    /// An entry has no time of its own. Once its commit has expired, its number still orders it.
    fn time_of(&self, entry: &Entry) -> i64 {
        let commit = self.metadata().commit(entry.commit);
        commit.map_or(entry.sequence.cast_signed(), |commit| commit.timestamp_ms)
    }

    pub(super) fn into_snapshot(self, root: &str, earlier: Option<&Snapshot>) -> Snapshot {
        let files = self.data_files(self.entries().filter(|entry| entry.is_live()), earlier);
        Snapshot {
            root: root.to_owned(),
            version: self.metadata().current().map_or(0, |commit| commit.sequence_number),
            files: files.into_iter().map(|file| (file.0.name().into_owned(), file)).collect(),
            iceberg: Some(Arc::new(self)),
            ..Snapshot::default()
        }
    }

    /// The names for reading the files of earlier commits. A field that has been retyped or dropped
    /// since keeps the name that it had, unless a field beside it has been given that.
    pub(super) fn names_of_history(&self) -> FieldNames {
        let (mut names, mut displaced) = (FieldNames::new(), Vec::new());
        let ids = self.metadata().schemas.iter().filter_map(|schema| schema["schema-id"].as_i64());
        for nodes in ids.filter_map(|id| self.metadata().schema(id as i32)) {
            names.extend(schema::names(&nodes));
            let within = schema::all(&nodes).into_iter().map(|node| &node.children);
            for siblings in within.chain([&nodes]) {
                let taken: BTreeSet<_> =
                    siblings.iter().filter_map(|it| self.names.get(&it.id)).collect();
                displaced
                    .extend(siblings.iter().filter(|it| taken.contains(&it.name)).map(|it| it.id));
            }
        }
        for id in displaced {
            names.remove(&id);
        }
        names.extend(FieldNames::clone(&self.names));
        names
    }

    /// Whether a field of the schema with this id has another name now.
    pub(super) fn has_renamed(&self, schema_id: i32) -> bool {
        let then = self.metadata().schema(schema_id).map(|nodes| schema::names(&nodes));
        then.into_iter()
            .flatten()
            .any(|(id, name)| self.names.get(&id).is_some_and(|now| *now != name))
    }

    /// Whether files without ids have other names for their fields than the table has.
    fn maps_other_names(&self, mapping: &Value) -> bool {
        mapping.as_array().into_iter().flatten().any(|field| {
            let name =
                field["field-id"].as_i64().and_then(|id| self.names.get(&i32::try_from(id).ok()?));
            let mut mapped = field["names"].as_array().into_iter().flatten();
            let differs = name.is_some_and(|name| !name.is_empty() && mapped.any(|it| it != name));
            differs || self.maps_other_names(&field["fields"])
        })
    }

    fn refusal(&self, what: &str, verb: &str, remedy: &str) -> Error {
        let location = &self.metadata().location;
        Error::blocked(format!(
            "the Iceberg table at {location} has {what}, which Lakemark cannot {verb}. {remedy}"
        ))
    }
}

const REWRITE: &str = "Have another engine rewrite its data files, as Athena's OPTIMIZE does";

impl Description for Header {
    fn id(&self) -> &str {
        &self.metadata().table_uuid
    }

    fn job(&self) -> Option<&str> {
        self.metadata().properties.get(JOB_PROPERTY).map(String::as_str)
    }

    fn txn(&self, app_id: &str) -> u64 {
        let txn = self.metadata().properties.get(&format!("{TXN_PROPERTY}{app_id}"));
        txn.and_then(|txn| txn.parse().ok()).unwrap_or(0)
    }

    fn partition_columns(&self) -> &[String] {
        &self.partition_columns
    }

    fn columns(&self, _: &Snapshot) -> Result<Vec<Field>> {
        let columns = self.nodes.iter().map(Node::field).chain(self.hidden_columns().map(Ok));
        columns
            .collect::<Result<_, _>>()
            .map_err(|what| self.refusal(&what, "read", "Drop that column"))
    }

    fn removals(&self, root: &str) -> BTreeMap<String, Removal> {
        let removal = |entry: &Entry| {
            let at =
                Time::from_timestamp_millis(self.metadata().commit(entry.commit)?.timestamp_ms);
            let file = DataFile { path: self.path_of(&entry.file.path), ..DataFile::default() };
            Some((file.location(root), Removal { at, size: Some(entry.file.size) }))
        };
        self.entries().filter(|entry| entry.status == Status::Deleted).filter_map(removal).collect()
    }

    fn check_readable(&self, _: &Snapshot) -> Result<()> {
        let retyped =
            self.metadata().properties.get(RETYPED_PROPERTY).and_then(|it| it.parse().ok());
        for Entry { file, file_sequence, .. } in self.entries().filter(|entry| entry.is_live()) {
            if retyped > Some(*file_sequence) {
                let remedy =
                    "It was rolled back past that change, so set its later snapshot current again";
                return Err(self.refusal(
                    "files from before a column's type changed",
                    "read",
                    remedy,
                ));
            }
            if file.content == Content::EqualityDeletes {
                return Err(self.refusal("equality deletes", "read", REWRITE));
            }
            if !file.format.eq_ignore_ascii_case("parquet") {
                return Err(self.refusal(&format!("{} files", file.format), "read", REWRITE));
            }
        }
        let mapping = self.metadata().properties.get(NAME_MAPPING_PROPERTY);
        let mapping = mapping.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        if self.maps_other_names(&mapping) {
            let remedy = format!("{REWRITE}, and then unset {NAME_MAPPING_PROPERTY}");
            return Err(self.refusal("a name mapping with renamed columns", "read", &remedy));
        }
        Ok(())
    }

    fn check_writable(&self, table: &Snapshot) -> Result<()> {
        self.check_readable(table)?;
        if self.base.is_none() {
            return Err(Error::blocked(format!(
                "the Iceberg table of {} was written at {}, and its paths are absolute. Move it \
                 back, or set `target` to that",
                table.root,
                self.metadata().location
            )));
        }
        let unknown = self.spec.fields.iter().find(|field| field.column(&self.nodes).is_none());
        let unknown =
            unknown.map(|field| format!("the partition {:?} by {}", field.name, field.transform));
        if let Some(what) =
            unknown.or_else(|| schema::all(&self.nodes).into_iter().find_map(Node::obstacle))
        {
            return Err(self.refusal(&what, "write", "Drop that with the engine that added it"));
        }
        if !table.files().all(|file| table.has_layout_of(file)) {
            return Err(self.refusal(
                "files of an earlier partitioning",
                "rewrite",
                &format!("{REWRITE}, or undo its change of partitions"),
            ));
        }
        Ok(())
    }
}
