//! A reader that follows an Iceberg table commit by commit. It finds columns by their ids, as other
//! engines do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use lakemark_core::arrow::{array::AsArray, datatypes::Int64Type};
use lakemark_formats::{Footer, Overlay, ParquetFile, read_avro, render};
use serde_json::Value;

use super::{LiveFile, Row, State, name};

/// Where the file is that a table's metadata names.
pub(crate) fn location(path: &Value) -> &str {
    path.as_str().unwrap().trim_start_matches("file://")
}

pub(crate) fn records(bytes: Bytes) -> Vec<Value> {
    let batches = read_avro(bytes).unwrap();
    let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
    let record = |(batch, row)| {
        let mut json = String::new();
        render::record(batch, row, &mut json);
        serde_json::from_str(&json).unwrap()
    };
    rows.map(record).collect()
}

pub(crate) fn by_id<'a>(items: &'a Value, key: &str, id: &Value) -> &'a Value {
    items.as_array().unwrap().iter().find(|item| item[key] == *id).unwrap()
}

/// The `id` of each row. It fails if the file has a column under another id than the table, or the
/// table has another column under that id.
fn ids(bytes: &Bytes, schema: &Value) -> Result<Vec<Row>, String> {
    let fields = schema["fields"].as_array().unwrap().iter();
    let names: BTreeMap<_, _> = fields
        .map(|it| (it["id"].as_i64().unwrap() as i32, it["name"].as_str().unwrap().to_owned()))
        .collect();
    let input = Arc::new(bytes.clone());
    let stored = ParquetFile::open(input.clone(), None).unwrap().columns();
    let overlay = Overlay { names: Some(Arc::new(names.clone())), ..Overlay::default() };
    let mut file = Footer::read(input.clone())
        .unwrap()
        .under(&overlay)
        .unwrap()
        .open_all(input, None)
        .unwrap();
    for ((own, _), (found, _)) in stored.iter().zip(file.columns()) {
        if *own != found && names.values().any(|name| name == own || *name == found) {
            return Err(format!("has {own} under the id of {found:?}"));
        }
    }
    let batches = std::iter::from_fn(|| file.next_batch().unwrap());
    Ok(batches.flat_map(|rows| rows["id"].as_primitive::<Int64Type>().values().to_vec()).collect())
}

/// Pairs of a data file's path and a row's number.
fn deleted(bytes: Bytes) -> Vec<(String, usize)> {
    let rows = ParquetFile::open(Arc::new(bytes), None).unwrap().next_batch().unwrap().unwrap();
    let pairs =
        rows["file_path"].as_string::<i32>().iter().zip(rows["pos"].as_primitive::<Int64Type>());
    pairs.map(|(path, row)| (path.unwrap().to_owned(), row.unwrap() as usize)).collect()
}

impl State {
    fn stored(&self, path: &Value) -> Result<Bytes, String> {
        let found = self.files.get(location(path));
        found.map(|(_, bytes)| bytes.clone()).ok_or(format!("names {path}, which is gone"))
    }

    /// The metadata file at `file` has become the current one.
    pub(super) fn see_iceberg_commit(&mut self, file: &str) {
        let metadata: Value = serde_json::from_slice(&self.files[file].1).unwrap();
        let version = self.table.history.len();
        match self.live_files(&metadata) {
            _ if metadata["last-sequence-number"] != version + 1 => {
                return self
                    .table
                    .violations
                    .push(format!("{file} was committed after {version} commits"));
            }
            Ok(live) => self.table.live = live,
            Err(fault) => self.table.violations.push(format!("{file} {fault}")),
        }
        self.table.latest.insert("file".to_owned(), file.into());
        self.table.latest.insert("metadata".to_owned(), metadata);
        self.table.history.push(self.table.rows());
    }

    fn live_files(&mut self, metadata: &Value) -> Result<BTreeMap<String, LiveFile>, String> {
        let snapshot =
            by_id(&metadata["snapshots"], "snapshot-id", &metadata["current-snapshot-id"]);
        let schema = by_id(&metadata["schemas"], "schema-id", &metadata["current-schema-id"]);
        self.table
            .operations
            .insert(format!("Iceberg {}", snapshot["summary"]["operation"].as_str().unwrap()));
        let (mut data, mut gone) = (Vec::new(), BTreeSet::new());
        for manifest in records(self.stored(&snapshot["manifest-list"])?) {
            let entries = records(self.stored(&manifest["manifest_path"])?).into_iter();
            for file in entries.filter(|it| it["status"] != 2).map(|mut it| it["data_file"].take())
            {
                let bytes = self.stored(&file["file_path"])?;
                match file["content"] == 0 {
                    true => data.push((file, bytes)),
                    false => gone.extend(deleted(bytes)),
                }
            }
        }

        let mut live = BTreeMap::new();
        for (add, bytes) in data {
            let path = add["file_path"].as_str().unwrap().to_owned();
            let rows =
                ids(&bytes, schema).map_err(|fault| format!("names {path}, which {fault}"))?;
            let rows = rows
                .into_iter()
                .enumerate()
                .filter(|(row, _)| !gone.contains(&(path.clone(), *row)));
            let file = LiveFile { add, bytes, rows: rows.map(|(_, id)| id).collect() };
            if live.insert(name(&path).to_owned(), file).is_some() {
                return Err(format!("names {path} twice"));
            }
        }
        Ok(live)
    }
}
