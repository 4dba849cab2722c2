//! Another engine, which writes to the job's Iceberg table as Athena does: it appends rows, and
//! deletes them with position delete files.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use lakemark_core::arrow::{
    array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray},
    datatypes::{DataType, Field, Int64Type, Schema},
};
use lakemark_core::ports::{Creation, Race, Time};
use lakemark_formats::ParquetFile;
use serde_json::{Value, json};

use super::{
    engine::{Record, parquet_of},
    scenario::Home,
};
use crate::world::{
    FOREIGN_FILES, Row, State,
    iceberg::{by_id, location, records},
};

/// What a reader needs of a manifest list's records, with their types.
const LISTED: [(&str, &str); 6] = [
    ("manifest_path", "string"),
    ("manifest_length", "long"),
    ("partition_spec_id", "int"),
    ("content", "int"),
    ("sequence_number", "long"),
    ("added_snapshot_id", "long"),
];

fn encode(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::String(text) => {
            encode(&text.len().into(), out);
            out.extend(text.bytes());
        }
        Value::Array(fields) => fields.iter().for_each(|field| encode(field, out)),
        number => {
            let mut zigzag = number.as_u64().unwrap() << 1;
            while zigzag >= 0x80 {
                out.push(zigzag as u8 | 0x80);
                zigzag >>= 7;
            }
            out.push(zigzag as u8);
        }
    }
}

fn record(name: &str, fields: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    let fields: Vec<_> =
        fields.into_iter().map(|(name, ty)| json!({"name": name, "type": ty})).collect();
    json!({"type": "record", "name": name, "fields": fields})
}

/// Each of `rows` is an array of its fields, which are strings, numbers from 0 on, and such arrays.
fn avro(schema: &Value, rows: Vec<Value>) -> Bytes {
    let (mut file, mut body) = (b"Obj\x01".to_vec(), Vec::new());
    encode(&json!([1, "avro.schema", schema.to_string(), 0]), &mut file);
    file.extend([0; 16]);
    rows.iter().for_each(|row| encode(row, &mut body));
    encode(&json!([rows.len(), body.len()]), &mut file);
    [file, body, vec![0; 16]].concat().into()
}

/// A file's content, its bytes, its number of rows and its partition.
type NewFile = (u8, Bytes, usize, Vec<Value>);

fn two_rows(metadata: &Value, first: Row) -> NewFile {
    let schema = by_id(&metadata["schemas"], "schema-id", &metadata["current-schema-id"]);
    let id = by_id(&schema["fields"], "name", &json!("id"))["id"].to_string();
    let field = Field::new("id", DataType::Int64, true)
        .with_metadata([("PARQUET:field_id".to_owned(), id)].into());
    let ids = Arc::new(Int64Array::from(vec![first, first - 1]));
    let rows = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![ids]).unwrap();
    let fields = metadata["partition-specs"][0]["fields"].as_array().unwrap();
    (0, parquet_of(&[rows]), 2, fields.iter().map(|_| json!("theirs")).collect())
}

/// It deletes one of its own rows, which compaction may have moved to a file of the job's.
fn a_delete(state: &State) -> Option<NewFile> {
    let (file, id) = state
        .table
        .live
        .values()
        .find_map(|file| Some((file, *file.rows.iter().find(|id| **id < 0)?)))?;
    let mut parquet = ParquetFile::open(Arc::new(file.bytes.clone()), None).unwrap();
    let batches = std::iter::from_fn(|| parquet.next_batch().unwrap());
    let mut ids = batches.flat_map(|rows| rows["id"].as_primitive::<Int64Type>().values().to_vec());
    let path: ArrayRef = Arc::new(StringArray::from(vec![file.add["file_path"].as_str()]));
    let row: ArrayRef = Arc::new(Int64Array::from(vec![ids.position(|it| it == id)? as i64]));
    let rows = RecordBatch::try_from_iter([("file_path", path), ("pos", row)]).unwrap();
    let partition =
        file.add["partition"].as_object().into_iter().flat_map(|it| it.values().cloned());
    Some((1, parquet_of(&[rows]), 1, partition.collect()))
}

pub(super) fn act(state: &mut State, done: &mut Record, rng: &mut Rng, home: Home, now: Time) {
    let mut metadata = state.table.latest["metadata"].clone();
    let (version, root) =
        (state.table.history.len(), metadata["location"].as_str().unwrap().to_owned());
    let number = version + 1;
    let new = a_delete(state).filter(|_| rng.bool());
    let (content, bytes, rows, partition) =
        new.unwrap_or_else(|| two_rows(&metadata, -2 * version as Row));
    let parent =
        by_id(&metadata["snapshots"], "snapshot-id", &metadata["current-snapshot-id"]).clone();
    let earlier = records(state.files[location(&parent["manifest-list"])].1.clone());
    let mut put = |name: String, bytes: Bytes| {
        let (path, size) = (json!(format!("{root}/{name}")), bytes.len());
        state.put(location(&path), bytes, now);
        (path, size)
    };

    let (path, size) = put(format!("data/{FOREIGN_FILES}{number}.parquet"), bytes);
    let tuple = record("tuple", partition.iter().map(|_| ("file", json!("string"))));
    let file = [
        ("content", json!("int")),
        ("file_path", json!("string")),
        ("file_format", json!("string")),
        ("partition", tuple),
        ("record_count", json!("long")),
        ("file_size_in_bytes", json!("long")),
    ];
    let schema = record("entry", [("status", json!("int")), ("data_file", record("file", file))]);
    let entry = json!([1, [content, path, "PARQUET", partition, rows, size]]);
    let (path, size) = put(format!("metadata/m{number}.avro"), avro(&schema, vec![entry]));
    let listed = earlier.iter().map(|it| json!(LISTED.map(|(name, _)| &it[name])));
    let listed = listed.chain([json!([path, size, 0, content, number, number])]).collect();
    let schema = record("listed", LISTED.map(|(name, ty)| (name, json!(ty))));
    let (list, _) = put(format!("metadata/snap-{number}.avro"), avro(&schema, listed));

    let base = state.table.latest["file"].as_str().unwrap().to_owned();
    let last_time = metadata["last-updated-ms"].as_i64().unwrap();
    let time = now.timestamp_millis().max(last_time + 1);
    let snapshot = json!({
        "sequence-number": number, "snapshot-id": number, "parent-snapshot-id": parent["snapshot-id"],
        "timestamp-ms": time, "manifest-list": list, "schema-id": metadata["current-schema-id"],
        "summary": {"operation": if content == 0 { "append" } else { "foreign delete" }},
    });
    metadata["snapshots"].as_array_mut().unwrap().push(snapshot);
    metadata["metadata-log"]
        .as_array_mut()
        .unwrap()
        .push(json!({"timestamp-ms": last_time, "metadata-file": base}));
    metadata["last-updated-ms"] = time.into();
    for pointer in ["/last-sequence-number", "/current-snapshot-id", "/refs/main/snapshot-id"] {
        *metadata.pointer_mut(pointer).unwrap() = number.into();
    }

    let (root, bytes) = (root.trim_start_matches("file://"), metadata.to_string().into());
    if home == Home::Folder {
        let created = state.create(&format!("{root}/metadata/v{number}.metadata.json"), bytes, now);
        assert_eq!(created, Creation::Created);
    } else {
        let (file, name) = (
            format!("{root}/metadata/{number:05}-a.metadata.json"),
            state.catalog.keys().next().unwrap().clone(),
        );
        state.put(&file, bytes, now);
        assert_eq!(state.swap_pointer(&name, Some(&base), &file), Race::Won);
    }
    done.rows.push((version, state.table.rows().into_iter().filter(|row| *row < 0).collect()));
}
