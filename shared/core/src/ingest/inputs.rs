//! The tables that a job's query reads.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use arrow::{
    array::{ArrayRef, RecordBatch, new_null_array},
    compute::concat_batches,
    datatypes::SchemaRef,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    Error, ErrorKind, Result,
    config::{Settings, Sql, Upstream},
    model::{lock, sql::Relation},
    ports::FileIo,
    table::{self, Snapshot, Table, View},
};

/// It lives as long as its job, so a warm function reads a lookup again only when that changes.
pub(crate) struct Inputs {
    sql: Sql,
    io: FileIo,
    /// One for each of `sql.tables`.
    tables: Vec<Arc<dyn Table>>,
    /// By name.
    loaded: Mutex<BTreeMap<String, Arc<Lookup>>>,
}

/// One of the tables, as it is now.
pub(super) struct Input {
    pub(super) table: Arc<dyn Table>,
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) view: View,
}

impl Inputs {
    pub(super) fn of(settings: &Settings, io: &FileIo) -> Option<Self> {
        let sql = settings.shaping.sql.clone()?;
        let table = |table: &Upstream| table::at(io, table);
        let tables = sql.tables.iter().map(table).collect();
        Some(Self { sql, io: io.clone(), tables, loaded: Mutex::default() })
    }

    /// Each table at its latest version, or else the name of a job that has none yet.
    pub(super) async fn latest(&self) -> Result<Result<Vec<Input>, &str>> {
        let mut inputs = Vec::new();
        for (Upstream { name, data_root, .. }, table) in self.sql.tables.iter().zip(&self.tables) {
            let Some(snapshot) = table.latest().await? else { return Ok(Err(name)) };
            let view = View::of(name, data_root, &snapshot)?.for_query(&*self.sql.query);
            inputs.push(Input { table: table.clone(), snapshot, view });
        }
        Ok(Ok(inputs))
    }

    /// The versions of its lookups that a new batch is to read.
    pub(super) async fn latest_lookups(&self) -> Result<Vec<View>> {
        let inputs = self.latest().await?.map_err(|job| {
            if job.contains(['/', ':']) {
                return Error::blocked(format!(
                    "`sql` reads {job:?}, where there is no table. Correct it"
                ));
            }
            Error::blocked(format!(
                "`sql` reads the table of job {job:?}, which has none yet. Load that first, with \
                 `lakemark run {job}`"
            ))
        })?;
        Ok(inputs.into_iter().map(|input| input.view).collect())
    }

    /// The rows of `views`, in memory. Indexing them takes about as much again.
    pub(super) async fn load(&self, views: &[View]) -> Result<Vec<Arc<dyn Relation>>> {
        let mut room = self.sql.memory_bytes / 2;
        let mut lookups: Vec<Arc<dyn Relation>> = Vec::new();
        for view in views {
            let version = (view.table_id.clone(), view.version);
            let known =
                lock(&self.loaded).remove(&view.name).filter(|known| known.version == version);
            let lookup = match known {
                Some(known) => known,
                None => Arc::new(Lookup {
                    name: view.name.clone(),
                    version,
                    rows: self.read(view, room).await?,
                }),
            };
            room = room.saturating_sub(lookup.rows.get_array_memory_size());
            lock(&self.loaded).insert(view.name.clone(), lookup.clone());
            lookups.push(lookup);
        }
        Ok(lookups)
    }

    async fn read(&self, view: &View, room: usize) -> Result<RecordBatch> {
        let relation = view.clone().relation(&self.io);
        let files: Vec<_> = (0..view.files.len()).collect();
        let columns: Vec<_> = (0..relation.schema().fields().len()).collect();
        let mut rows = relation.read(&files, &columns).map_err(|error| moved_on(&view.name, error));
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = rows.try_next().await? {
            let sizes =
                batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
            bytes += sizes.sum::<Result<usize, _>>()?;
            if bytes > room {
                return Err(Error::blocked(format!(
                    "the lookup {:?} is too large: the columns that `sql` reads of its lookups may \
                     take {} MB in memory, which is half of `sql_memory`. Raise that, name columns \
                     in place of `*`, or make the join in a derived table",
                    view.name,
                    self.sql.memory_bytes as f64 / 2e6
                )));
            }
            batches.push(batch);
        }
        Ok(concat_batches(&relation.schema(), &batches)?)
    }
}

/// A plain Parquet table deletes a file as soon as compaction has replaced it.
pub(super) fn moved_on(table: &str, error: Error) -> Error {
    if error.is(ErrorKind::Missing) {
        return Error::conflict(format!(
            "{table} changed while it was read, or has lost a data file, which `lakemark verify` \
             would show: {error}"
        ));
    }
    error
}

/// A table's rows, as one file.
struct Lookup {
    name: String,
    /// The table's id, and its version.
    version: (String, u64),
    rows: RecordBatch,
}

impl Relation for Lookup {
    fn name(&self) -> &str {
        &self.name
    }

    fn schema(&self) -> SchemaRef {
        self.rows.schema()
    }

    fn row_counts(&self) -> Vec<Option<u64>> {
        vec![Some(self.rows.num_rows() as u64)]
    }

    fn bounds(&self, column: usize) -> Result<[ArrayRef; 2]> {
        Ok([(); 2].map(|()| new_null_array(self.rows.column(column).data_type(), 1)))
    }

    fn read(
        &self,
        files: &[usize],
        columns: &[usize],
    ) -> stream::BoxStream<'static, Result<RecordBatch>> {
        let rows = files.first().map(|_| Ok(self.rows.project(columns)?));
        stream::iter(rows).boxed()
    }
}
