//! Sources that declare their types: Avro, ORC, Parquet and databases.

mod avro;
mod block;
mod fit;
mod lines;
mod meaning;
mod normal;
mod orc;
mod parquet;
mod span;
mod union;
mod wire;

use std::{io::Cursor, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, BooleanArray, RecordBatch},
    compute::filter_record_batch,
    datatypes::DataType,
};
use bytes::Bytes;
pub(crate) use lines::LineChunk;
pub(crate) use meaning::Target;
pub use parquet::{FieldNames, Footer, Overlay, ParquetFile};

use crate::{
    BadContent, Format, Input, ReadOptions, Schema, Shape, Type,
    calendar::Julian,
    conform,
    decode::{Binding, Rows, findings::Reason},
    input::Stream,
    json::{self, Flavor},
    map_leaves,
    paths::{Pass, reshape_batch},
    render,
};

/// The format whose signature `head` starts with. Text may start with the same letters.
pub(crate) fn detect(head: &[u8]) -> Option<Format> {
    let is_binary = || head.iter().any(|&byte| byte < b' ' && !byte.is_ascii_whitespace());
    match head {
        [b'O', b'b', b'j', 1, ..] => Some(Format::Avro),
        [b'P', b'A', b'R', b'1' | b'E', ..] if is_binary() => Some(Format::Parquet),
        [b'O', b'R', b'C', ..] if head.len() > 3 && (head[3] < b' ' || is_binary()) => {
            Some(Format::Orc)
        }
        _ => None,
    }
}

/// Cuts an Avro, ORC or Parquet file into chunks.
pub(crate) struct TypedReader {
    read: Box<dyn FnMut() -> Result<Option<TypedChunk>, BadContent> + Send>,
    /// What [`Self::skip`] left of a chunk.
    rest: Option<TypedChunk>,
}

impl TypedReader {
    /// `size` is that of the file, however it is packed.
    pub(crate) fn avro(stream: Stream, size: u64, target: &mut Target) -> Result<Self, BadContent> {
        let mut file = avro::AvroFile::open(stream, size, target)?;
        Ok(Self { read: Box::new(move || file.next_chunk()), rest: None })
    }

    pub(crate) fn orc(input: Arc<dyn Input>, target: &mut Target) -> Result<Self, BadContent> {
        let mut file = orc::OrcFile::open(input, target)?;
        Ok(Self { read: Box::new(move || file.next_chunk()), rest: None })
    }

    pub(crate) fn parquet(
        input: Arc<dyn Input>,
        overlay: &Overlay,
        target: &mut Target,
    ) -> Result<Self, BadContent> {
        let mut file = ParquetFile::open_source(input, overlay, target)?;
        Ok(Self { read: Box::new(move || file.next_chunk()), rest: None })
    }

    pub(crate) fn next_chunk(&mut self) -> Result<Option<TypedChunk>, BadContent> {
        self.rest.take().map_or_else(&mut self.read, |rest| Ok(Some(rest)))
    }

    /// Leaves out up to `rows` rows, and returns how many that was. They need not end with a chunk,
    /// since another release may have cut the file elsewhere.
    pub(crate) fn skip(&mut self, rows: u64) -> Result<u64, BadContent> {
        let mut left = rows;
        while left > 0
            && let Some(chunk) = self.next_chunk()?
        {
            let skipped = left.min(chunk.rows());
            self.rest = chunk.without_first(skipped);
            left -= skipped;
        }
        Ok(rows - left)
    }
}

/// The rows of an Avro file, in types that a table can hold.
pub fn read_avro(bytes: Bytes) -> Result<Vec<RecordBatch>, BadContent> {
    let (table, options, mut notes) = (Schema::default(), ReadOptions::default(), Vec::new());
    let target = &mut Target { table: &table, options: &options, notes: &mut notes };
    let size = bytes.len() as u64;
    let mut file = avro::AvroFile::open(Box::new(Cursor::new(bytes)), size, target)?;
    std::iter::from_fn(|| file.next_chunk().transpose()).map(|chunk| Ok(chunk?.batch)).collect()
}

/// `batch` with each column in the nearest type that a table can hold.
pub fn in_table_types(batch: &RecordBatch) -> Result<RecordBatch, BadContent> {
    Ok(TypedChunk::of(batch)?.batch)
}

/// Rows in types that a table can hold.
pub(crate) struct TypedChunk {
    batch: RecordBatch,
    truncated_times: u64,
}

impl TypedChunk {
    pub(crate) fn of(batch: &RecordBatch) -> Result<Self, BadContent> {
        Ok(normal::normalise(batch, Julian::default(), 0)?)
    }

    pub(crate) fn batch(&self) -> &RecordBatch {
        &self.batch
    }

    pub(crate) fn retain(&mut self, keeps: &BooleanArray) -> Result<(), BadContent> {
        self.batch = filter_record_batch(&self.batch, keeps)?;
        Ok(())
    }

    pub(crate) fn rows(&self) -> u64 {
        self.batch.num_rows() as u64
    }

    /// `None` if no row is left.
    fn without_first(self, rows: u64) -> Option<Self> {
        let left = self.rows().checked_sub(rows).filter(|left| *left > 0)?;
        Some(Self { batch: self.batch.slice(rows as usize, left as usize), ..self })
    }

    pub(crate) fn size(&self) -> usize {
        self.batch.get_array_memory_size()
    }

    /// See [`DocumentChunk::reshaped`](json::DocumentChunk::reshaped).
    pub(crate) fn reshaped(
        &self,
        options: &ReadOptions,
        present: &mut Vec<String>,
    ) -> Result<Option<Self>, BadContent> {
        if options.unnest.is_some() {
            return Err(BadContent::new(
                "`unnest` is for JSON and XML, and it is neither",
                "Leave it out with `exclude`, or unnest the list in `sql`",
            ));
        }
        let mut batch = None;
        for pass in Pass::all(options) {
            batch = Some(reshape_batch(batch.as_ref().unwrap_or(&self.batch), &pass, present)?);
        }
        Ok(batch.map(|batch| Self { batch, ..*self }))
    }

    pub(crate) fn observe(&self, shape: &mut Shape) {
        let record = DataType::Struct(self.batch.schema().fields().clone());
        shape.see_type(&Type::of_arrow(&record));
    }

    /// Returns the number of rows.
    pub(crate) fn decode(&self, rows: &mut Rows) -> Result<usize, BadContent> {
        let fields = self.batch.schema_ref().fields();
        let bindings = rows.bind(fields.iter().map(|field| field.name().as_str()));
        for ((field, array), binding) in fields.iter().zip(self.batch.columns()).zip(bindings) {
            match binding {
                Binding::Column(index) => fill_column(rows, index, array)?,
                Binding::NoColumn => {
                    for row in valid_rows(array).flatten() {
                        rows.rescue(row, field.name(), &render::text(array, row), Reason::NoColumn);
                    }
                }
                Binding::Dropped => {}
            }
        }
        rows.count_truncated(self.truncated_times);
        Ok(self.batch.num_rows())
    }
}

/// Builds the column at `index` from `array`.
fn fill_column(rows: &mut Rows, index: usize, array: &ArrayRef) -> Result<(), BadContent> {
    let column = &rows.schema.columns[index];
    if let Some(fitted) = fit::fit(array, &column.ty, rows.options) {
        rows.set_column(index, fitted);
        return Ok(());
    }

    let declared = rows.options.declares_type(&column.source);
    let is_narrowed = !declared
        && column.ty.has(&Type::Float)
        && Type::of_arrow(array.data_type()).has(&Type::Double);
    let (flavor, array) = match is_narrowed {
        true => (
            Flavor::Doubles,
            &map_leaves("", array, &mut |_, leaf| match leaf.data_type() {
                DataType::Float32 => conform(leaf, &DataType::Float64),
                _ => Ok(leaf.clone()),
            })?,
        ),
        false => (Flavor::Typed, array),
    };

    // Value by value, as text, so that each either fits or is rescued.
    let values: Vec<_> =
        valid_rows(array).map(|row| row.map(|row| render::to_json(array, row))).collect();
    json::fill_column(rows, index, flavor, declared, values.iter().map(Option::as_deref))?;
    rows.note_source_type(index, &Type::of_arrow(array.data_type()));
    Ok(())
}

/// The number of each row of `array`, or `None` where it is null.
fn valid_rows(array: &ArrayRef) -> impl Iterator<Item = Option<usize>> {
    let nulls = array.logical_nulls();
    (0..array.len())
        .map(move |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then_some(row))
}
