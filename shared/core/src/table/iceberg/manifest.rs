//! Manifests, which list data files or delete files, and the list of a commit's manifests.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use lakemark_formats::{Metrics, Type};
use serde_json::{Value, json};

use super::{
    avro::{self, Encoder, Record, optional, record, required},
    metadata::Commit,
    spec::{Datum, Spec, Tuple},
};

/// The id of the column of a position delete file that names a data file.
pub(super) const DELETED_PATH_ID: i32 = 2_147_483_546;

/// An entry's maps of counts by field id: each one's id, name and key's id.
const COUNTS: [(i32, &str, i32); 4] = [
    (108, "column_sizes", 117),
    (109, "value_counts", 119),
    (110, "null_value_counts", 121),
    (137, "nan_value_counts", 138),
];
const BOUNDS: [(i32, &str, i32); 2] = [(125, "lower_bounds", 126), (128, "upper_bounds", 129)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Data = 0,
    PositionDeletes = 1,
    EqualityDeletes = 2,
}

/// A data file or a delete file.
#[derive(Clone, Debug)]
pub(super) struct Described {
    pub(super) content: Content,
    pub(super) path: String,
    pub(super) format: String,
    pub(super) spec_id: i32,
    pub(super) partition: Tuple,
    pub(super) rows: u64,
    pub(super) size: u64,
    pub(super) metrics: BTreeMap<i32, Metrics>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) status: Status,
    /// The id of the commit that added the file, or deleted it.
    pub(super) commit: i64,
    /// Deletes apply to the data files whose number is no greater than theirs.
    pub(super) sequence: u64,
    pub(super) file_sequence: u64,
    pub(super) file: Arc<Described>,
}

/// What a manifest list says of a manifest, but for what follows from its entries.
#[derive(Clone, Debug)]
pub(super) struct Listed {
    pub(super) path: String,
    pub(super) length: u64,
    pub(super) spec_id: i32,
    pub(super) has_deletes: bool,
    /// The number and the id of the commit that wrote it.
    pub(super) sequence: u64,
    pub(super) commit: i64,
}

#[derive(Debug)]
pub(super) struct Manifest {
    pub(super) listed: Listed,
    pub(super) entries: Vec<Entry>,
    /// Its record in a list, once it has been written to one.
    record: OnceLock<Vec<u8>>,
}

/// What a manifest's header must repeat of its table.
pub(super) struct Layout<'a> {
    pub(super) schema: &'a Value,
    pub(super) spec: &'a Spec,
    /// Those of the values of `spec`.
    pub(super) types: Vec<Type>,
}

impl Entry {
    pub(super) fn is_live(&self) -> bool {
        self.status != Status::Deleted
    }

    fn parse(entry: Record, listed: &Listed) -> Option<Self> {
        let file = entry.record("data_file")?;
        let mut metrics = BTreeMap::<i32, Metrics>::new();
        let pairs =
            |name| file.records(name).filter_map(|pair| Some((pair.long("key")? as i32, pair)));
        for (place, (_, name, _)) in COUNTS.into_iter().enumerate() {
            for (id, pair) in pairs(name) {
                let Metrics { bytes, values, nulls, nans, .. } = metrics.entry(id).or_default();
                *[bytes, values, nulls, nans][place] = pair.count("value");
            }
        }
        for (place, (_, name, _)) in BOUNDS.into_iter().enumerate() {
            for (id, pair) in pairs(name) {
                let Metrics { least, greatest, .. } = metrics.entry(id).or_default();
                *[least, greatest][place] = pair.bytes("value").map(Vec::from);
            }
        }
        if let Some(path) = file.text("referenced_data_file") {
            let bounds = metrics.entry(DELETED_PATH_ID).or_default();
            (bounds.least, bounds.greatest) = (Some(path.into()), Some(path.into()));
        }

        let values =
            |tuple: Record| tuple.columns().iter().map(|it| Datum::of(it, tuple.row)).collect();
        let contents = [Content::Data, Content::PositionDeletes, Content::EqualityDeletes];
        let statuses = [Status::Existing, Status::Added, Status::Deleted];
        let described = Described {
            content: *contents.get(file.count("content").unwrap_or(0) as usize)?,
            path: file.text("file_path")?.to_owned(),
            format: file.text("file_format")?.to_owned(),
            spec_id: listed.spec_id,
            partition: file.record("partition").map(values).unwrap_or_default(),
            rows: file.count("record_count")?,
            size: file.count("file_size_in_bytes")?,
            metrics,
        };
        // What an entry leaves out is its manifest's.
        let sequence = entry.count("sequence_number").unwrap_or(listed.sequence);
        Some(Self {
            status: *statuses.get(entry.count("status")? as usize)?,
            commit: entry.long("snapshot_id").unwrap_or(listed.commit),
            sequence,
            file_sequence: entry.count("file_sequence_number").unwrap_or(sequence),
            file: Arc::new(described),
        })
    }

    fn encode(&self, types: &[Type], out: &mut Encoder) {
        let Described { content, path, format, partition, rows, size, metrics, .. } = &*self.file;
        let unless_added = |number| Some(number).filter(|_| self.status != Status::Added);
        out.long(self.status as i64).optional(Some(self.commit), Encoder::long);
        out.optional(unless_added(self.sequence), Encoder::count);
        out.optional(unless_added(self.file_sequence), Encoder::count);
        out.long(*content as i64).bytes(path).bytes(format);
        for (place, ty) in types.iter().enumerate() {
            let datum = partition.get(place).and_then(Option::as_ref);
            out.optional(datum, |out, datum| datum.encode(ty, out));
        }
        out.count(*rows).count(*size);
        for place in 0..COUNTS.len() {
            let pairs = metrics.iter().filter_map(|(id, it)| {
                Some((*id, [it.bytes, it.values, it.nulls, it.nans][place]?))
            });
            out.optional(Some(pairs.collect()), |out, pairs| {
                out.array(pairs, |out, (id, count)| out.long(id).count(count))
            });
        }
        for place in 0..BOUNDS.len() {
            let pairs = metrics
                .iter()
                .filter_map(|(id, it)| Some((*id, [&it.least, &it.greatest][place].as_ref()?)));
            out.optional(Some(pairs.collect()), |out, pairs| {
                out.array(pairs, |out, (id, bound)| out.long(id).bytes(bound))
            });
        }
        // No key metadata, split offsets, equality ids or sort order.
        out.fixed(&[0; 4]);
    }
}

impl Manifest {
    /// Fails with the sign of damage.
    pub(super) fn read(listed: Listed, bytes: Bytes) -> Result<Self, String> {
        if (bytes.len() as u64) < listed.length {
            return Err(format!("it has {} of its {} bytes", bytes.len(), listed.length));
        }
        let entries = avro::read(bytes, |entry| Entry::parse(entry, &listed))?;
        Ok(Self { listed, entries, record: OnceLock::new() })
    }

    /// The manifest and its file. `listed` is given its length.
    pub(super) fn write(listed: Listed, entries: Vec<Entry>, layout: &Layout) -> (Self, Bytes) {
        let mut body = Encoder::default();
        entries.iter().for_each(|entry| entry.encode(&layout.types, &mut body));
        let header = vec![
            ("schema", layout.schema.to_string()),
            ("schema-id", layout.schema["schema-id"].to_string()),
            ("partition-spec", json!(layout.spec.fields).to_string()),
            ("partition-spec-id", layout.spec.spec_id.to_string()),
            ("format-version", "2".to_owned()),
            ("content", if listed.has_deletes { "deletes" } else { "data" }.to_owned()),
        ];
        let bytes = avro::file(&entry_schema(layout), header, entries.len(), &body.0);
        let listed = Listed { length: bytes.len() as u64, ..listed };
        (Self { listed, entries, record: OnceLock::new() }, bytes)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_live())
    }

    /// Without the `types` of its partitions' values, it says nothing of those.
    fn encode(&self, types: Option<Vec<Type>>) -> Vec<u8> {
        let Listed { path, length, spec_id, has_deletes, sequence, commit } = &self.listed;
        let least_sequence = self.live().map(|entry| entry.sequence).min().unwrap_or(*sequence);
        let mut out = Encoder::default();
        out.bytes(path).count(*length).long(*spec_id).long(*has_deletes);
        out.count(*sequence).count(least_sequence).long(*commit);

        let statuses = [Status::Added, Status::Existing, Status::Deleted];
        let with = |status| self.entries.iter().filter(move |entry| entry.status == status);
        statuses.iter().fold(&mut out, |out, status| out.count(with(*status).count() as u64));
        statuses
            .iter()
            .fold(&mut out, |out, status| out.count(with(*status).map(|it| it.file.rows).sum()));

        let types = types.map(|types| types.into_iter().enumerate().collect());
        out.optional(types, |out, types| {
            out.array(types, |out, (place, ty)| self.summarise(place, &ty, out))
        });
        // No key metadata.
        out.long(0);
        out.0
    }

    /// The range of the partitions' values at `place`.
    fn summarise<'a>(&self, place: usize, ty: &Type, out: &'a mut Encoder) -> &'a mut Encoder {
        let values = || self.entries.iter().map(|entry| entry.file.partition.get(place)?.as_ref());
        let ordered = || values().flatten().filter(|datum| !datum.is_nan());
        let least = ordered().reduce(|a, b| if b < a { b } else { a });
        let greatest = ordered().reduce(|a, b| if b > a { b } else { a });
        out.fixed(&[values().any(|datum| datum.is_none()).into()]);
        out.optional(Some(values().flatten().any(Datum::is_nan)), |out, has| {
            out.fixed(&[has.into()])
        });
        out.optional(least.map(|datum| datum.bound(ty)), Encoder::bytes);
        out.optional(greatest.map(|datum| datum.bound(ty)), Encoder::bytes)
    }
}

/// Fails with the sign of damage.
pub(super) fn read_list(bytes: Bytes) -> Result<Vec<Listed>, String> {
    avro::read(bytes, |record| {
        Some(Listed {
            path: record.text("manifest_path")?.to_owned(),
            length: record.count("manifest_length")?,
            spec_id: record.long("partition_spec_id")?.try_into().ok()?,
            has_deletes: record.long("content") == Some(1),
            // A table that was upgraded from format version 1 has older lists.
            sequence: record.count("sequence_number").unwrap_or(0),
            commit: record.long("added_snapshot_id")?,
        })
    })
}

/// `types` gives those of the values of a spec, by its id.
pub(super) fn write_list(
    commit: &Commit,
    manifests: &[Arc<Manifest>],
    types: impl Fn(i32) -> Option<Vec<Type>>,
) -> Bytes {
    let records = manifests
        .iter()
        .map(|it| &it.record.get_or_init(|| it.encode(types(it.listed.spec_id)))[..]);
    let header = vec![
        ("snapshot-id", commit.snapshot_id.to_string()),
        ("parent-snapshot-id", json!(commit.parent_snapshot_id).to_string()),
        ("sequence-number", commit.sequence_number.to_string()),
        ("format-version", "2".to_owned()),
    ];
    avro::file(&list_schema(), header, manifests.len(), &records.collect::<Vec<_>>().concat())
}

fn array(element_id: i32, items: impl Into<Value>) -> Value {
    json!({"type": "array", "items": items.into(), "element-id": element_id})
}

fn entry_schema(Layout { spec, types, .. }: &Layout) -> Value {
    let map = |(id, name, key): (i32, &str, i32), values: &str| {
        let pair = [required(key, "key", "int"), required(key + 1, "value", values)];
        let items = record(&format!("k{key}_v{}", key + 1), pair);
        optional(id, name, json!({"type": "array", "logicalType": "map", "items": items}))
    };
    let partition = spec.fields.iter().zip(types).map(|(field, ty)| field.avro(ty));
    let first = [
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", partition)),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
    ];
    let last = [
        optional(131, "key_metadata", "bytes"),
        optional(132, "split_offsets", array(133, "long")),
        optional(135, "equality_ids", array(136, "int")),
        optional(140, "sort_order_id", "int"),
    ];
    let maps =
        COUNTS.map(|it| map(it, "long")).into_iter().chain(BOUNDS.map(|it| map(it, "bytes")));
    let entry = [
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record("r2", first.into_iter().chain(maps).chain(last))),
    ];
    record("manifest_entry", entry)
}

fn list_schema() -> Value {
    let summary = [
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let manifest = [
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", array(508, record("r508", summary))),
        optional(519, "key_metadata", "bytes"),
    ];
    record("manifest_file", manifest)
}
