//! Record batches to data files of the target size, in bounded memory.

mod divide;
mod file;
mod sort;
mod spill;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
};

use arrow::{
    array::RecordBatch,
    datatypes::{Schema as ArrowSchema, SchemaRef},
};
use divide::Divided;
use file::OpenFile;
use lakemark_formats::{RowGroup, Schema};
pub(crate) use sort::{Order, Sorted, SortedRows, Sorter, comparable, comparable_arrays};
use spill::{Spill, Spilled};

use crate::{
    Result,
    commit::OpenBatch,
    model::{DataFile, DatePart, error::warn_on_error},
    ports::{Pending, Task},
    table::partition::{self, Partition},
};

/// Each open file buffers part of an upload. Rows of further partitions wait on disk.
const MAX_OPEN_FILES: usize = 4;
const MAX_CLOSING_FILES: usize = 16;
/// A file above this size waits for all earlier ones to close, since each holds a buffer.
const LARGE_FILE_BYTES: u64 = 1 << 20;
/// Within the smallest `/tmp` that Lambda has.
const SPILL_BYTES: u64 = 400 << 20;
/// What a row's lineage takes once it is no longer a dictionary.
const LINEAGE_BYTES: usize = 160;

/// Whether more rows may follow those in the buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flush {
    Midway,
    /// Nothing is gained by waiting on disk for more rows.
    Last,
}

/// Writes the data files of one batch.
///
/// Rows go `buffer` → `encoding` → `staged` → `open` → `closing` → `done`.
pub(crate) struct Writer<'a> {
    batch: &'a OpenBatch<'a>,
    root: String,
    /// With the partition columns, which files may leave out.
    schema: SchemaRef,
    /// The job's schema that `schema` was last made from.
    followed: Option<Arc<Schema>>,
    partition_by: Vec<String>,
    /// A file is closed once it has this size.
    file_bytes: u64,
    buffer: Vec<RecordBatch>,
    buffered_bytes: usize,
    spill: Spill,
    spilled: BTreeMap<Partition, Vec<Spilled>>,
    /// The partitions that have had row groups of their own.
    busy: Vec<Partition>,
    encoding: VecDeque<(Partition, Pending<RowGroup>)>,
    /// `Some` while the rows are few enough to wait in memory for another writer to take them.
    staged: Option<Vec<(Partition, RowGroup)>>,
    open: BTreeMap<Partition, OpenFile>,
    closing: VecDeque<Task<DataFile>>,
    done: Vec<DataFile>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(
        batch: &'a OpenBatch<'a>,
        root: String,
        schema: SchemaRef,
        partition_by: Vec<String>,
    ) -> Self {
        Self {
            batch,
            root,
            schema,
            followed: None,
            partition_by,
            file_bytes: batch.committer.settings.target_file_size,
            buffer: Vec::new(),
            buffered_bytes: 0,
            spill: Spill::default(),
            spilled: BTreeMap::new(),
            busy: Vec::new(),
            encoding: VecDeque::new(),
            staged: None,
            open: BTreeMap::new(),
            closing: VecDeque::new(),
            done: Vec::new(),
        }
    }

    /// A writer whose schema follows that of its rows.
    pub(crate) fn for_load(batch: &'a OpenBatch<'a>, root: String) -> Self {
        Self::new(batch, root, Arc::new(ArrowSchema::empty()), Vec::new())
    }

    /// As [`Self::for_load`], for rows that may yet be thrown away. [`Self::absorb`] takes them if
    /// they are not.
    pub(crate) fn tentative(batch: &'a OpenBatch<'a>, root: String) -> Self {
        Self { staged: Some(Vec::new()), ..Self::for_load(batch, root) }
    }

    pub(crate) fn with_file_bytes(mut self, bytes: u64) -> Self {
        self.aim_at(bytes);
        self
    }

    /// Closes files at this size from now on, or at the job's target if that is less.
    pub(crate) fn aim_at(&mut self, file_bytes: u64) {
        self.file_bytes = file_bytes.min(self.batch.committer.settings.target_file_size);
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    pub(crate) fn partition_by(&self) -> &[String] {
        &self.partition_by
    }

    /// Not for the files that such a job keeps in its work folder.
    fn is_for_iceberg(&self) -> bool {
        let settings = &self.batch.committer.settings;
        settings.is_iceberg() && self.root == settings.target
    }

    /// The columns of its files.
    pub(crate) fn stored_schema(&self) -> SchemaRef {
        let fields = self.schema.fields();
        let date_parts = &self.batch.committer.settings.shaping.date_parts;
        let left_out = match self.is_for_iceberg() {
            true => &DatePart::hidden_columns(date_parts, fields),
            false => &self.partition_by,
        };
        let stored = fields.iter().filter(|field| !left_out.contains(field.name()));
        Arc::new(ArrowSchema::new(stored.cloned().collect::<Vec<_>>()))
    }

    /// `schema` must cover the rows that are waiting.
    pub(crate) fn follow(&mut self, schema: &Arc<Schema>) -> Result<()> {
        if self.followed.as_ref().is_none_or(|followed| !Arc::ptr_eq(followed, schema)) {
            self.partition_by =
                partition::columns(schema, &self.batch.committer.settings.partition_by)?;
            self.schema = Arc::new(ArrowSchema::new(schema.stored()));
            self.followed = Some(schema.clone());
        }
        Ok(())
    }

    pub(crate) fn group_bytes(&self) -> usize {
        let committer = self.batch.committer;
        committer.io.tuning.row_group_bytes.min(committer.settings.target_file_size as usize)
    }

    pub(crate) async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        self.buffered_bytes += rows.get_array_memory_size();
        if !self.partition_by.is_empty() {
            self.buffered_bytes += rows.num_rows() * LINEAGE_BYTES;
        }
        self.buffer.push(rows);
        if self.buffered_bytes >= self.group_bytes() {
            self.flush(Flush::Midway).await
        } else {
            Ok(())
        }
    }

    /// Writes a row group that has the [`stored_schema`](Self::stored_schema), after the rows so
    /// far.
    pub(crate) async fn write_group(
        &mut self,
        partition: &Partition,
        group: RowGroup,
    ) -> Result<()> {
        self.flush(Flush::Last).await?;
        self.await_encoding(0).await?;
        self.append(partition.clone(), group).await
    }

    /// Closes the files that have reached this size, with the rows so far in them.
    pub(crate) async fn close_above(&mut self, bytes: u64) -> Result<()> {
        let large = self.open.iter().filter(|(_, file)| file.size() >= bytes);
        let large: Vec<_> = large.map(|(partition, _)| partition.clone()).collect();
        for partition in large {
            self.flush(Flush::Last).await?;
            self.await_encoding(0).await?;
            self.close(&partition).await?;
        }
        Ok(())
    }

    /// Empties the buffer: each partition's rows go to be encoded, or to wait on disk.
    async fn flush(&mut self, flush: Flush) -> Result<()> {
        let buffer = mem::take(&mut self.buffer);
        self.buffered_bytes = 0;
        let total: usize = buffer.iter().map(RecordBatch::num_rows).sum();
        if total == 0 {
            return Ok(());
        }
        if self.partition_by.is_empty() {
            return self.encode(Vec::new(), buffer).await;
        }

        let schema = self.schema.clone();
        let names = self.partition_by.clone();
        let value = if self.is_for_iceberg() { partition::exact_value } else { partition::value };
        let divided = self
            .batch
            .committer
            .io
            .compute
            .run(move || Divided::new(buffer, &schema, &names, value))
            .await?;
        for (partition, rows) in &divided.rows {
            let batches = divided.take(rows)?;
            let is_large = rows.len() * MAX_OPEN_FILES >= total && self.busy.len() < MAX_OPEN_FILES;
            let is_complete = flush == Flush::Last && !self.spilled.contains_key(partition);
            if self.busy.contains(partition) || is_large || is_complete {
                self.encode(partition.clone(), batches).await?;
            } else {
                let runs = self.spilled.entry(partition.clone()).or_default();
                for rows in &batches {
                    runs.push(self.spill.push(rows)?);
                }
            }
        }

        if self.spill.size() > SPILL_BYTES { self.drain_spill().await } else { Ok(()) }
    }

    /// Encodes the rows that wait on disk, one partition after another.
    async fn drain_spill(&mut self) -> Result<()> {
        let spill = mem::take(&mut self.spill);
        for (partition, runs) in mem::take(&mut self.spilled) {
            let mut batches = Vec::new();
            let mut bytes = 0;
            for (index, run) in runs.iter().enumerate() {
                batches.push(spill.read(*run, None)?);
                bytes += run.decoded_bytes;
                if bytes >= self.group_bytes() || index + 1 == runs.len() {
                    self.encode(partition.clone(), mem::take(&mut batches)).await?;
                    bytes = 0;
                }
            }
        }
        self.busy.clear();
        Ok(())
    }

    /// Starts on one row group, and waits for earlier ones if too many are under way.
    async fn encode(&mut self, partition: Partition, batches: Vec<RecordBatch>) -> Result<()> {
        if !self.busy.contains(&partition) && self.busy.len() < MAX_OPEN_FILES {
            self.busy.push(partition.clone());
        }
        let schema = self.stored_schema();
        let compute = &self.batch.committer.io.compute;
        let encodings = self.batch.committer.settings.parquet_encodings;
        let group = compute.run(move || Ok(RowGroup::encode(&schema, &batches, encodings)?));
        self.encoding.push_back((partition, group));
        self.await_encoding(self.groups_under_way()).await
    }

    /// Encoding is about half of a load's work, so it gets half of the threads.
    fn groups_under_way(&self) -> usize {
        self.batch.committer.io.compute.width().div_ceil(2)
    }

    async fn await_encoding(&mut self, until_left: usize) -> Result<()> {
        while self.encoding.len() > until_left
            && let Some((partition, group)) = self.encoding.pop_front()
        {
            self.place(partition, group.await?).await?;
        }
        Ok(())
    }

    /// Stages a row group, or appends it to its file.
    async fn place(&mut self, partition: Partition, group: RowGroup) -> Result<()> {
        let Some(staged) = &mut self.staged else { return self.append(partition, group).await };
        staged.push((partition, group));
        let bytes: u64 = staged.iter().map(|(_, group)| group.size() + group.footer_bytes()).sum();
        if bytes > self.batch.committer.io.tuning.staged_bytes {
            self.unstage().await
        } else {
            Ok(())
        }
    }

    async fn unstage(&mut self) -> Result<()> {
        for (partition, group) in self.staged.take().unwrap_or_default() {
            self.append(partition, group).await?;
        }
        Ok(())
    }

    async fn append(&mut self, partition: Partition, group: RowGroup) -> Result<()> {
        if self.open.get(&partition).is_some_and(|file| file.schema() != group.schema()) {
            self.close(&partition).await?;
        }
        if !self.open.contains_key(&partition) {
            self.make_room().await?;
            let schema = group.schema().clone();
            let (batch, root, columns) = (self.batch, &self.root, &self.partition_by);
            let file = match self.is_for_iceberg() {
                true => {
                    OpenFile::start_for_iceberg(batch, root, columns, &partition, schema).await?
                }
                false => OpenFile::start(batch, root, columns, &partition, schema).await?,
            };
            self.open.insert(partition.clone(), file);
        }

        let Some(file) = self.open.get_mut(&partition) else { return Ok(()) };
        file.append(group).await?;
        // Only a load stops at a full footer. Compaction would pack such files again each time.
        let is_load = self.followed.is_some();
        if file.size() >= self.file_bytes || (is_load && file.has_full_footer()) {
            self.close(&partition).await
        } else {
            Ok(())
        }
    }

    /// Busy partitions keep their files; the others arrive one after another, and share one more
    /// place.
    async fn make_room(&mut self) -> Result<()> {
        if self.open.len() <= MAX_OPEN_FILES {
            return Ok(());
        }
        let idlest = self.open.keys().min_by_key(|open| self.busy.contains(open)).cloned();
        match idlest {
            Some(partition) => self.close(&partition).await,
            None => Ok(()),
        }
    }

    async fn close(&mut self, partition: &Partition) -> Result<()> {
        let Some(file) = self.open.remove(partition) else { return Ok(()) };
        let most = if file.size() > LARGE_FILE_BYTES { 1 } else { MAX_CLOSING_FILES };
        self.closing.push_back(Task::spawn(file.finish(self.batch.committer.runtime.now())));
        self.await_closing(most).await
    }

    async fn await_closing(&mut self, until_left: usize) -> Result<()> {
        while self.closing.len() > until_left
            && let Some(file) = self.closing.pop_front()
        {
            self.done.push(file.await?);
        }
        Ok(())
    }

    /// Takes over the rows of a tentative writer, so that they share files with this one's where
    /// they can.
    pub(crate) async fn absorb(&mut self, other: &mut Self, schema: &Arc<Schema>) -> Result<()> {
        if other.followed.is_some() {
            self.follow(schema)?;
        }
        let Some(staged) = other.staged.take_if(|_| other.spilled.is_empty()) else {
            self.done.extend(other.finish().await?);
            return Ok(());
        };

        self.encoding.append(&mut other.encoding);
        for (partition, group) in staged {
            self.place(partition, group).await?;
        }
        for rows in mem::take(&mut other.buffer) {
            self.write(rows).await?;
        }
        self.await_encoding(self.groups_under_way() + 1).await
    }

    /// Writes out every row, and returns the files since the last call.
    pub(crate) async fn finish(&mut self) -> Result<Vec<DataFile>> {
        self.unstage().await?;
        self.flush(Flush::Last).await?;
        self.drain_spill().await?;
        self.await_encoding(0).await?;
        while let Some(partition) = self.open.keys().next().cloned() {
            self.close(&partition).await?;
        }
        self.await_closing(0).await?;
        Ok(mem::take(&mut self.done))
    }

    /// Leaves no unfinished upload, and deletes the files that [`Self::finish`] has not returned.
    pub(crate) async fn abort(&mut self) {
        self.buffer.clear();
        self.buffered_bytes = 0;
        self.spill = Spill::default();
        self.spilled.clear();
        self.encoding.clear();
        if let Some(staged) = &mut self.staged {
            staged.clear();
        }

        for (_, file) in mem::take(&mut self.open) {
            warn_on_error("abort an upload", file.abort().await);
        }
        while !self.closing.is_empty() {
            warn_on_error("close a data file", self.await_closing(0).await);
        }

        let written: Vec<_> = self.done.drain(..).map(|file| file.location(&self.root)).collect();
        warn_on_error(
            "delete unused data files",
            self.batch.committer.io.store.delete(&written).await,
        );
    }

    /// Runs `fill` and finishes, or aborts if either fails.
    pub(crate) async fn collect(
        mut self,
        fill: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<Vec<DataFile>> {
        let files = async {
            fill(&mut self).await?;
            self.finish().await
        }
        .await;
        if files.is_err() {
            self.abort().await;
        }
        files
    }
}
