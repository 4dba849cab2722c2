//! Another engine, which writes to the job's Delta table while the job does. Each of its commits
//! happens in an instant, between two calls of a worker.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use lakemark_core::{
    arrow::{
        array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch},
        compute::filter_record_batch,
        datatypes::{Field, Int64Type, Schema},
        json::ReaderBuilder,
    },
    ports::{Creation, Time},
};
use lakemark_formats::{Encodings, ParquetFile, ParquetWriter, RowGroup, Type};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    iceberg_engine,
    scenario::{ARRIVALS, Home},
};
use crate::world::{FOREIGN_FILES, LiveFile, Row, State, TARGET, World};

const CHECKPOINT_COLUMNS: [(&str, &str); 5] = [
    ("protocol", "struct<minReaderVersion:int,minWriterVersion:int>"),
    (
        "metaData",
        "struct<id:string,format:struct<provider:string>,schemaString:string,\
         partitionColumns:array<string>,configuration:map<string,string>>",
    ),
    ("txn", "struct<appId:string,version:long>"),
    ("add", "struct<path:string,partitionValues:map<string,string>,size:long,stats:string>"),
    ("remove", "struct<path:string,deletionTimestamp:long,size:long>"),
];

/// What the engine has done.
#[derive(Default)]
pub(super) struct Record {
    /// Its rows as of each of its commits, by version.
    pub(super) rows: Vec<(usize, Vec<Row>)>,
    /// It wrote a checkpoint without the removals, so some are no longer known.
    pub(super) has_dropped_removals: bool,
}

struct Engine<'a> {
    state: &'a mut State,
    record: &'a mut Record,
    rng: &'a mut Rng,
    now: Time,
}

pub(super) async fn live(world: &World, iceberg: Option<Home>) -> Record {
    let mut rng = world.with(|state| state.rng.fork());
    let mut record = Record::default();
    let end = world.now() + ARRIVALS;
    while world.now() < end {
        sleep(Duration::from_millis(rng.u64(..2000))).await;
        let now = world.now();
        world.with(|state| match iceberg {
            _ if state.table.history.is_empty() => {}
            Some(home) => iceberg_engine::act(state, &mut record, &mut rng, home, now),
            None => Engine { state, record: &mut record, rng: &mut rng, now }.act(),
        });
    }
    record
}

fn read(file: &LiveFile) -> Vec<RecordBatch> {
    let mut parquet = ParquetFile::open(Arc::new(file.bytes.clone()), None).unwrap();
    std::iter::from_fn(|| parquet.next_batch().unwrap()).collect()
}

pub(super) fn parquet_of(batches: &[RecordBatch]) -> Bytes {
    let schema = batches[0].schema();
    let mut writer = ParquetWriter::new(schema.clone()).unwrap();
    let body =
        writer.append(RowGroup::encode(&schema, batches, Encodings::Plain).unwrap()).unwrap();
    [body, writer.finish().unwrap().0].concat().into()
}

impl Engine<'_> {
    fn act(&mut self) {
        match self.rng.u8(..5) {
            0 => self.change_columns(),
            1 => self.append(),
            2 => self.delete_a_row(),
            3 => self.compact(),
            _ => self.checkpoint(),
        }
    }

    fn version(&self) -> usize {
        self.state.table.history.len()
    }

    fn commit(&mut self, operation: &str, actions: Vec<Value>) {
        let info = json!({"commitInfo": {"operation": operation}});
        let lines: String = [info].iter().chain(&actions).map(|one| format!("{one}\n")).collect();
        let version = self.version();
        self.state.put(&format!("{TARGET}_delta_log/{version:020}.json"), lines.into(), self.now);
        let own = self.state.table.rows().into_iter().filter(|row| *row < 0);
        self.record.rows.push((version, own.collect()));
    }

    fn write(&mut self, batches: &[RecordBatch], partition: Value, data_change: bool) -> Value {
        let path = format!("{FOREIGN_FILES}{}.zstd.parquet", self.version());
        let bytes = parquet_of(batches);
        let size = bytes.len();
        self.state.put(&format!("{TARGET}{path}"), bytes, self.now);
        let add = json!({"path": path, "partitionValues": partition, "size": size, "dataChange": data_change});
        json!({"add": add})
    }

    fn remove(&self, file: &LiveFile, data_change: bool) -> Value {
        json!({"remove": {
            "path": file.add["path"],
            "size": file.add["size"],
            "deletionTimestamp": self.now.timestamp_millis(),
            "dataChange": data_change,
        }})
    }

    /// Source files bring columns of the first two names too, with text in them. The third stays
    /// empty, so it is dropped again without a rewrite.
    fn change_columns(&mut self) {
        let choices = [("extra0", "double"), ("EXTRA1", "string"), ("theirs", "date")];
        let (name, ty) = self.rng.choice(choices).unwrap();
        let mut schema = self.state.table.schema();
        let fields = schema["fields"].as_array_mut().unwrap();
        let is_it = |field: &Value| field["name"].as_str().unwrap().eq_ignore_ascii_case(name);
        let columns = &mut self.state.table.foreign_columns;
        let operation = if !fields.iter().any(is_it) {
            fields.push(json!({"name": name, "type": ty, "nullable": true, "metadata": {}}));
            columns.push((name.to_owned(), ty.to_owned()));
            "ADD COLUMNS"
        } else if name == "theirs" {
            fields.retain(|field| !is_it(field));
            columns.retain(|(other, _)| other != name);
            "DROP COLUMNS"
        } else {
            return;
        };

        let mut action = self.state.table.latest["metaData"].clone();
        action["metaData"]["schemaString"] = schema.to_string().into();
        self.commit(operation, vec![action]);
    }

    fn append(&mut self) {
        let first = -2 * self.version() as Row;
        let ids: ArrayRef = Arc::new(Int64Array::from(vec![first, first - 1]));
        let rows = RecordBatch::try_from_iter_with_nullable([("id", ids, true)]).unwrap();
        let metadata = &self.state.table.latest["metaData"]["metaData"];
        let is_divided = metadata["partitionColumns"] != json!([]);
        let partition = if is_divided { json!({"file": "theirs"}) } else { json!({}) };
        let add = self.write(&[rows], partition, true);
        self.commit("FOREIGN WRITE", vec![add]);
    }

    /// It deletes one of its own, which compaction may have moved to a file of the job's.
    fn delete_a_row(&mut self) {
        let mut files = self.state.table.live.values();
        let found =
            files.find_map(|file| Some((file.clone(), *file.rows.iter().find(|id| **id < 0)?)));
        let Some((file, deleted)) = found else { return };
        let without_it = |batch: &RecordBatch| {
            let ids = batch.column_by_name("id").unwrap().as_primitive::<Int64Type>();
            filter_record_batch(batch, &BooleanArray::from_unary(ids, |id| id != deleted)).unwrap()
        };

        let mut actions = vec![self.remove(&file, true)];
        if file.rows.len() > 1 {
            let kept: Vec<_> = read(&file).iter().map(without_it).collect();
            actions.push(self.write(&kept, file.add["partitionValues"].clone(), true));
        }
        self.commit("FOREIGN DELETE", actions);
    }

    /// Packs the files that have the partition and the columns of one that it picks.
    fn compact(&mut self) {
        let mut files: Vec<_> = self.state.table.live.values().cloned().collect();
        let kind = |file: &LiveFile| (file.add["partitionValues"].clone(), read(file)[0].schema());
        let Some(picked) = self.rng.choice(&files).map(kind) else { return };
        files.retain(|file| kind(file) == picked);

        let rows: Vec<_> = files.iter().flat_map(read).collect();
        let mut actions: Vec<_> = files.iter().map(|file| self.remove(file, false)).collect();
        actions.push(self.write(&rows, picked.0, false));
        self.commit("FOREIGN OPTIMIZE", actions);
    }

    fn checkpoint(&mut self) {
        let table = &self.state.table;
        let keeps_removals = self.rng.bool();
        let removes = table.removed.values().filter(|_| keeps_removals).cloned();
        let adds = table.live.values().map(|file| json!({"add": file.add}));
        let actions: Vec<_> = table.latest.values().cloned().chain(adds).chain(removes).collect();

        let field = |(name, ty): (&str, &str)| {
            Field::new(name, ty.parse::<Type>().unwrap().to_arrow().unwrap(), true)
        };
        let schema = Arc::new(Schema::new(CHECKPOINT_COLUMNS.map(field).to_vec()));
        let mut decoder = ReaderBuilder::new(schema).build_decoder().unwrap();
        decoder.serialize(&actions).unwrap();
        let bytes = parquet_of(&[decoder.flush().unwrap().unwrap()]);

        let version = self.version() - 1;
        let location = format!("{TARGET}_delta_log/{version:020}.checkpoint.parquet");
        if self.state.create(&location, bytes, self.now) == Creation::Created {
            let hint = json!({"version": version, "size": actions.len()}).to_string();
            self.state.put(&format!("{TARGET}_delta_log/_last_checkpoint"), hint.into(), self.now);
            self.record.has_dropped_removals |= !keeps_removals;
        }
    }
}
