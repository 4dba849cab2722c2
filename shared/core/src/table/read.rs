//! Reading the rows of data files, whichever schema they were written under.

use std::{collections::HashMap, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, new_null_array},
    datatypes::{
        DataType, Field as ArrowField, FieldRef, Fields, Schema as ArrowSchema, SchemaRef,
    },
};
use futures::{StreamExt, TryStreamExt, stream};
use lakemark_formats::{
    BATCH, BadContent, Field, Footer, Input, Misfit, ParquetFile, SOURCE_FILE, Schema, Tz,
    Widening, conform, conform_exactly, under_current_names, widen,
};

use super::{Snapshot, overlay, partition};
use crate::{
    Error, ErrorKind, Result,
    model::{DataFile, RowCounts, digest::ContentHash, error::shell_word},
    ports::{
        FileIo, Task,
        fetch::{Fetched, Pinned},
    },
};

/// Small files are fetched this many at a time, or fewer if they are not so small.
pub(super) const FILES_AHEAD: u64 = 32;
const BYTES_AHEAD: u64 = 32 << 20;
/// Decoded, a file takes about this many times its size.
const EXPANSION: u64 = 8;
/// A file within both of these is not worth a thread of its own.
const TINY_BYTES: u64 = 64 << 10;
const TINY_ROWS: u64 = 4096;

/// Opens the Parquet file at `location` for what its footer says.
pub(crate) async fn open_footer(io: &FileIo, location: &str, size: u64) -> Result<ParquetFile> {
    let store = io.store.clone();
    let pinned =
        Pinned { store, location: location.to_owned(), fingerprint: None, size, progress: None };
    let input = pinned.open(None, ContentHash { offset: size, ..ContentHash::default() }).await?;
    let open =
        move || ParquetFile::open(input.clone(), None).map_err(|bad| input.explain(bad.into()));
    io.compute.run(open).await
}

/// The index of the column `name`, in any letter case if none has that very name.
fn position(schema: &ArrowSchema, name: &str) -> Option<usize> {
    let names = || schema.fields().iter().map(|field| field.name());
    names()
        .position(|other| other == name)
        .or_else(|| names().position(|other| other.eq_ignore_ascii_case(name)))
}

/// The values of a column of the lineage, empty where they are null.
fn texts<'a>(
    batch: &'a RecordBatch,
    name: &str,
) -> Result<impl Iterator<Item = &'a str> + use<'a>> {
    let values = batch.column_by_name(name).and_then(|column| column.as_string_opt::<i32>());
    let lost =
        || Error::blocked(format!("the table has lost its {name} column. Restore the table"));
    Ok(values.ok_or_else(lost)?.iter().map(Option::unwrap_or_default))
}

/// A reader's remedies are meant for source files.
pub(super) fn without_remedy(bad: BadContent) -> Error {
    Error::content(bad.cause())
}

/// What it means for the table that reading `input`, which is `file` in `root`, ended in `error`.
pub(super) fn blame(error: Error, input: &Fetched, root: &str, file: &DataFile) -> Error {
    let location = file.location(root);
    match input.explain(error) {
        // A data file never changes, so one that is shorter than its entry says is lost.
        fault if fault.is(ErrorKind::Changed) || input.size() < file.size => Error::new(
            ErrorKind::Missing,
            format!("{location} no longer has its {} bytes", file.size),
        ),
        damage if damage.is(ErrorKind::Content) => Error::blocked(format!(
            "the data file {location} cannot be read: {damage}. Restore it, or delete it and run \
             `lakemark repair JOB`"
        )),
        other => other,
    }
}

fn refusal(location: &str, misfit: &Misfit) -> Error {
    let column = misfit.path.first().map_or("", String::as_str);
    Error::blocked(format!(
        "the data file {location} was not rewritten, as it holds {misfit}. Give the table's column \
         a type that holds it, with `lakemark schema JOB --retype {}`. If the table has no such \
         column, declare it under `columns` and load a file first",
        shell_word(&format!("{column}=TYPE"))
    ))
}

/// Gives every batch the same columns, partition columns among them.
#[derive(Clone)]
pub(crate) struct TableReader {
    io: FileIo,
    root: String,
    pub(crate) schema: SchemaRef,
    purpose: Purpose,
    /// For files that no change of the schema has rewritten.
    later: Option<Arc<LaterSchema>>,
}

/// What a schema may have been through since some files were written.
struct LaterSchema {
    schema: Schema,
    /// Those of dates to timestamps, and their zone.
    widenings: Vec<Widening>,
    zone: Tz,
}

impl LaterSchema {
    fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = under_current_names(rows, &self.schema)?;
        Ok(widen(&rows, &self.widenings, self.zone)?.unwrap_or(rows))
    }
}

/// Decides what becomes of stored values that the schema has no place for.
#[derive(Clone)]
enum Purpose {
    /// Other fields are left out, and other types are cast.
    Reading,
    /// The rows will replace their files, so a file that would lose anything is refused. Columns
    /// that are being `retyped` are given as their file has them instead.
    Rewriting { retyped: Vec<String> },
}

impl TableReader {
    pub(crate) fn new(io: &FileIo, root: &str, schema: SchemaRef) -> Self {
        Self {
            io: io.clone(),
            root: root.to_owned(),
            schema,
            purpose: Purpose::Reading,
            later: None,
        }
    }

    /// For files from before `schema` renamed or dropped columns. Where it has a timestamp and a
    /// file has a date, that means its midnight in `zone`.
    pub(crate) fn catching_up_with(self, schema: &Schema, zone: Tz) -> Self {
        let later =
            LaterSchema { schema: schema.clone(), widenings: schema.widenings_of_dates(), zone };
        Self { later: Some(Arc::new(later)), ..self }
    }

    /// A reader of every column of `table` that has a type.
    pub(crate) fn of(io: &FileIo, root: &str, table: &Snapshot) -> Result<Self> {
        let field = |column: Field| Some(ArrowField::new(column.name, column.ty.to_arrow()?, true));
        let fields: Vec<_> = table.columns()?.into_iter().filter_map(field).collect();
        Ok(Self::new(io, root, Arc::new(ArrowSchema::new(fields))))
    }

    /// The same for files in another folder.
    pub(crate) fn at(&self, root: &str) -> Self {
        Self { root: root.to_owned(), ..self.clone() }
    }

    /// The columns to decode, or `None` for all that a file has.
    pub(super) fn stored_columns(&self) -> Option<Vec<String>> {
        (matches!(self.purpose, Purpose::Reading) && self.later.is_none())
            .then(|| self.schema.fields().iter().map(|field| field.name().clone()).collect())
    }

    /// See [`Purpose::Rewriting`].
    pub(crate) fn for_rewriting(self) -> Self {
        self.for_retyping(Vec::new())
    }

    pub(crate) fn for_retyping(self, retyped: Vec<String>) -> Self {
        Self { purpose: Purpose::Rewriting { retyped }, ..self }
    }

    /// A reader of those of `columns` that the table has, in that order.
    pub(crate) fn only(&self, columns: &[impl AsRef<str>]) -> Self {
        let fields: Vec<_> = columns
            .iter()
            .filter_map(|name| self.schema.field_with_name(name.as_ref()).ok().cloned())
            .collect();
        Self {
            schema: Arc::new(ArrowSchema::new(fields)),
            purpose: Purpose::Reading,
            ..self.clone()
        }
    }

    /// The rows of `files` in order, each batch with the index of its file.
    pub(crate) fn rows(
        &self,
        files: Vec<DataFile>,
    ) -> stream::BoxStream<'static, Result<(usize, RecordBatch)>> {
        let largest = files.iter().map(|file| file.size).max().unwrap_or(0);
        let ahead = (BYTES_AHEAD / (largest * EXPANSION).max(1)).clamp(1, FILES_AHEAD) as usize;
        self.io.progress.expect(files.iter().map(|file| file.size).sum());

        let reader = self.clone();
        let opened = stream::iter(files.into_iter().enumerate())
            .map(move |(index, file)| Task::spawn(reader.clone().open(index, file)));
        opened.buffered(ahead).try_flatten().boxed()
    }

    async fn open(
        self,
        index: usize,
        file: DataFile,
    ) -> Result<stream::BoxStream<'static, Result<(usize, RecordBatch)>>> {
        let input = self.io.data_file(file.location(&self.root), file.size).await?;
        let overlay = overlay(&self.io, file.field_names.clone(), file.deletes.as_ref()).await?;
        let compute = self.io.compute.clone();
        let names = self.stored_columns();
        let is_tiny = file.size <= TINY_BYTES
            && file.stats().num_records.is_some_and(|rows| rows <= TINY_ROWS);

        // Opened at the first read, since that blocks.
        let mut parquet: Option<ParquetFile> = None;
        let mut next = move || {
            let mut read = || {
                let parquet = match &mut parquet {
                    Some(parquet) => parquet,
                    none => {
                        let footer = Footer::read(input.clone()).and_then(|it| it.under(&overlay));
                        let opened =
                            footer.and_then(|it| it.open_all(input.clone(), names.as_deref()));
                        none.insert(opened.map_err(without_remedy)?)
                    }
                };
                parquet
                    .next_batch()
                    .map_err(without_remedy)?
                    .map(|batch| Ok((index, self.complete(&batch, &file)?)))
                    .transpose()
            };
            read().map_err(|error| blame(error, &input, &self.root, &file))
        };

        if !is_tiny {
            return Ok(compute.produce(next));
        }
        let batches = compute
            .run(move || std::iter::from_fn(|| next().transpose()).collect::<Result<Vec<_>>>())
            .await?;
        Ok(stream::iter(batches.into_iter().map(Ok)).boxed())
    }

    /// `batch` under the reader's schema, with the file's partition values, and nulls for the
    /// columns that it lacks.
    pub(super) fn complete(&self, batch: &RecordBatch, file: &DataFile) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let caught_up = self.later.as_ref().map(|later| later.apply(batch)).transpose()?;
        let batch = caught_up.as_ref().unwrap_or(batch);
        let mut columns = match &self.purpose {
            Purpose::Reading => self.loose_columns(batch)?,
            Purpose::Rewriting { retyped } => self
                .exact_columns(batch, retyped)
                .map_err(|misfit| refusal(&file.location(&self.root), &misfit))?,
        };
        let mut fields = self.schema.fields().to_vec();
        for (field, column) in fields.iter_mut().zip(&mut columns) {
            // Iceberg's files have their partition columns too, and tell an empty string from null.
            let is_stored = || {
                file.field_names.is_some() && position(batch.schema_ref(), field.name()).is_some()
            };
            if let Some(value) = file.partition_value(field.name()).filter(|_| !is_stored()) {
                *column = partition::column(value, field.data_type(), rows)?;
            } else if column.data_type() != field.data_type() {
                *field = Arc::new(ArrowField::new(field.name(), column.data_type().clone(), true));
            }
        }
        Ok(RecordBatch::try_new_with_options(
            Arc::new(ArrowSchema::new(fields)),
            columns,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?)
    }

    fn loose_columns(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let column = |field: &FieldRef| match position(batch.schema_ref(), field.name()) {
            Some(index) => conform(batch.column(index), field.data_type())
                .map_err(|cause| Error::content(format!("column {:?}: {cause}", field.name()))),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        };
        self.schema.fields().iter().map(column).collect()
    }

    fn exact_columns(
        &self,
        batch: &RecordBatch,
        retyped: &[String],
    ) -> Result<Vec<ArrayRef>, Misfit> {
        let stored = batch.schema_ref();
        let conform_to = |wanted: &Fields| {
            conform_exactly(stored.fields(), batch.columns(), wanted, batch.num_rows())
        };
        conform_to(self.schema.fields()).or_else(|_| {
            let as_stored = |field: &FieldRef| match position(stored, field.name()) {
                Some(index) if retyped.contains(field.name()) => Arc::new(ArrowField::new(
                    field.name(),
                    stored.field(index).data_type().clone(),
                    true,
                )),
                _ => field.clone(),
            };
            conform_to(&self.schema.fields().iter().map(as_stored).collect())
        })
    }

    /// Where the rows of each of `files` came from.
    pub(crate) async fn lineage(&self, files: &[DataFile]) -> Result<Vec<RowCounts>> {
        let mut counts = vec![RowCounts::new(); files.len()];
        let mut batches = self.only(&[BATCH, SOURCE_FILE]).rows(files.to_vec());
        while let Some((index, batch)) = batches.try_next().await? {
            Self::count_lineage(&batch, &mut counts[index])?;
        }
        Ok(counts)
    }

    /// The `_batch` and `_source_file` of each row, empty where they are null.
    pub(crate) fn origins(batch: &RecordBatch) -> Result<impl Iterator<Item = (&str, &str)>> {
        Ok(texts(batch, BATCH)?.zip(Self::source_files(batch)?))
    }

    pub(crate) fn source_files(batch: &RecordBatch) -> Result<impl Iterator<Item = &str>> {
        texts(batch, SOURCE_FILE)
    }

    /// Whether Lakemark made the table.
    pub(crate) fn has_lineage(&self) -> bool {
        let is_text = |name| {
            self.schema
                .field_with_name(name)
                .is_ok_and(|field| *field.data_type() == DataType::Utf8)
        };
        is_text(BATCH) && is_text(SOURCE_FILE)
    }

    /// Adds the rows of `batch` to `counts`.
    pub(crate) fn count_lineage(batch: &RecordBatch, counts: &mut RowCounts) -> Result<()> {
        let origins: Vec<_> = Self::origins(batch)?.collect();
        // Rows that are ordered by key alternate between their origins.
        let mut by_origin = HashMap::<_, u64>::new();
        for run in origins.chunk_by(|a, b| a == b) {
            *by_origin.entry(run[0]).or_default() += run.len() as u64;
        }
        for ((id, file), count) in by_origin {
            *counts.entry(id.to_owned()).or_default().entry(file.to_owned()).or_default() += count;
        }
        Ok(())
    }
}
