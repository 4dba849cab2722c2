//! Arrow to Parquet, in two steps: any core encodes a row group, and a writer strings row groups
//! into a file.

pub(crate) mod conform;
pub(crate) mod exact;
mod flat;
pub(crate) mod metrics;
pub(crate) mod stats;

use std::{
    collections::{BTreeSet, HashMap},
    io, mem,
    sync::Arc,
};

use ahash::RandomState;
use arrow::{
    array::{ArrayRef, AsArray, NullArray, RecordBatch},
    datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type, Schema, SchemaRef},
};
use bytes::Bytes;
use parquet::{
    arrow::{
        ArrowSchemaConverter,
        arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves},
    },
    basic::{Compression, ZstdLevel},
    column::writer::ColumnCloseResult,
    errors::Result,
    file::{
        metadata::{ColumnChunkMetaData, KeyValue},
        properties::{EnabledStatistics, WriterProperties},
        writer::SerializedFileWriter,
    },
    schema::types::ColumnDescPtr,
};
use schemars::JsonSchema;
use serde::Deserialize;
use zstd::bulk::Compressor;

use crate::{
    OWN_COLUMNS,
    calendar::{GREGORIAN_SPARK, SPARK_VERSION_KEY},
};
use conform::conform;
use stats::Stats;

/// What the footers of Lakemark's files name as their writer, before its version.
pub(crate) const CREATED_BY: &str = "lakemark version ";
/// As many as Delta indexes by default. Lakemark's own columns are indexed besides.
const INDEXED_COLUMNS: usize = 32;
/// Long enough to tell source files apart by their names.
const STATISTICS_BYTES: usize = 256;
/// Roughly what the metadata of one column chunk takes in memory.
const CHUNK_DESCRIPTION_BYTES: u64 = 1 << 10;
const SLICE_BYTES: usize = 32 << 20;
const ZSTD_LEVEL: i32 = 1;

fn file_writer<W: io::Write + Send>(
    sink: W,
    schema: &SchemaRef,
) -> Result<SerializedFileWriter<W>> {
    let properties = WriterProperties::builder()
        .set_created_by([CREATED_BY, env!("CARGO_PKG_VERSION")].concat())
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_statistics_truncate_length(Some(STATISTICS_BYTES))
        .set_offset_index_disabled(true)
        .build();
    SerializedFileWriter::new(
        sink,
        ArrowSchemaConverter::new().convert(schema)?.root_schema_ptr(),
        Arc::new(properties),
    )
}

/// The Parquet encodings that data files may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encodings {
    /// Also the delta encodings, where they are smaller.
    #[default]
    Compact,
    /// Only the plain and dictionary encodings, which every reader knows.
    Plain,
}

/// A column chunk, from our own encoder or from that of the `parquet` crate.
enum Encoded {
    Flat(Bytes, ColumnCloseResult),
    Stock(ArrowColumnChunk),
}

/// Encoded and compressed rows, ready to join a file.
pub struct RowGroup {
    schema: SchemaRef,
    columns: Vec<Encoded>,
    with_nan: BTreeSet<String>,
}

impl RowGroup {
    /// Encodes `batches` under `schema`. Columns match by name, and absent ones are null.
    pub fn encode(
        schema: &SchemaRef,
        batches: &[RecordBatch],
        encodings: Encodings,
    ) -> Result<Self> {
        let mut group = Self::empty(schema.clone(), BTreeSet::new());
        let mut compressor = Compressor::new(ZSTD_LEVEL)?;
        let (columns, rows) = by_name(batches);
        for field in schema.fields() {
            let arrays = column(columns.get(field.name()).map_or(&[], Vec::as_slice), rows, field)?;
            if arrays.iter().any(has_nan) {
                group.with_nan.insert(field.name().clone());
            }
            group.columns.extend(encode_column(field, &arrays, encodings, &mut compressor)?);
        }
        Ok(group)
    }

    pub(crate) fn empty(schema: SchemaRef, with_nan: BTreeSet<String>) -> Self {
        Self { schema, columns: Vec::new(), with_nan }
    }

    /// Adds an encoded column chunk. The offsets in `metadata` count from the start of `bytes`.
    pub(crate) fn push_chunk(&mut self, bytes: Bytes, metadata: ColumnChunkMetaData, rows: u64) {
        let close = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        self.columns.push(Encoded::Flat(bytes, close));
    }

    /// The schema that it was encoded under.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The memory that its description takes until its file is finished.
    pub fn footer_bytes(&self) -> u64 {
        self.columns.len() as u64 * CHUNK_DESCRIPTION_BYTES
    }

    /// Its length in a file.
    pub fn size(&self) -> u64 {
        let size = |column: &Encoded| match column {
            Encoded::Flat(_, close) => close.bytes_written,
            Encoded::Stock(chunk) => chunk.close().bytes_written,
        };
        self.columns.iter().map(size).sum()
    }
}

/// Returns a column chunk for each leaf of `field`.
fn encode_column(
    field: &FieldRef,
    arrays: &[ArrayRef],
    encodings: Encodings,
    compressor: &mut Compressor<'static>,
) -> Result<Vec<Encoded>> {
    let alone = Arc::new(Schema::new(vec![field.clone()]));
    if field.is_nullable()
        && let Some(leaves) = flat::leaves(field.data_type())
    {
        let descriptor = ArrowSchemaConverter::new().convert(&alone)?;
        let chunks =
            flat::encode(&descriptor, field.data_type(), &leaves, arrays, encodings, compressor)?;
        return Ok(chunks.into_iter().map(|(bytes, close)| Encoded::Flat(bytes, close)).collect());
    }

    let mut writers =
        ArrowRowGroupWriterFactory::new(&file_writer(io::sink(), &alone)?, alone.clone())
            .create_column_writers(0)?;
    for array in arrays {
        // The crate works out the levels of all leaves at once, so it gets a few rows at a time.
        let array = conform(array, field.data_type())?;
        let slices = array.get_array_memory_size().div_ceil(SLICE_BYTES).max(1);
        let rows = array.len().div_ceil(slices).max(1);
        for start in (0..array.len()).step_by(rows) {
            let slice = array.slice(start, rows.min(array.len() - start));
            for (writer, leaf) in writers.iter_mut().zip(compute_leaves(field, &slice)?) {
                writer.write(&leaf)?;
            }
        }
    }
    writers.into_iter().map(|writer| writer.close().map(Encoded::Stock)).collect()
}

/// A column of one batch, after the number of rows in the batches before.
type Placed<'a> = (usize, &'a ArrayRef);

/// The columns of `batches`, and the number of their rows. A batch may have few of the columns, so
/// this is quicker than looking for each in every batch.
fn by_name(batches: &[RecordBatch]) -> (HashMap<&String, Vec<Placed<'_>>, RandomState>, usize) {
    let (mut columns, mut rows) = (HashMap::<_, Vec<_>, _>::default(), 0);
    for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
        for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let placed = columns.entry(field.name()).or_default();
            if placed.last().is_none_or(|&(start, _)| start < rows) {
                placed.push((rows, array));
            }
        }
        rows += batch.num_rows();
    }
    (columns, rows)
}

/// All `rows` values of `field`, which are null where no batch has it.
fn column(placed: &[Placed], rows: usize, field: &Field) -> Result<Vec<ArrayRef>> {
    let nulls = |count| (count > 0).then(|| Arc::new(NullArray::new(count)) as ArrayRef);
    let (mut arrays, mut end) = (Vec::new(), 0);
    for &(start, array) in placed {
        arrays.extend(nulls(start - end));
        let is_ready = *field.data_type() == DataType::Utf8 && is_constant(array);
        arrays.push(if is_ready { array.clone() } else { conform(array, field.data_type())? });
        end = start + array.len();
    }
    arrays.extend(nulls(rows - end));
    Ok(arrays)
}

/// Whether `array` is one string repeated, which the encoder takes without expanding it.
fn is_constant(array: &ArrayRef) -> bool {
    array.as_any_dictionary_opt().is_some_and(|constant| {
        constant.values().len() == 1
            && *constant.values().data_type() == DataType::Utf8
            && array.logical_null_count() == 0
    })
}

fn has_nan(array: &ArrayRef) -> bool {
    if let Some(doubles) = array.as_primitive_opt::<Float64Type>() {
        return doubles.values().iter().any(|double| double.is_nan());
    }
    array
        .as_primitive_opt::<Float32Type>()
        .is_some_and(|floats| floats.values().iter().any(|float| float.is_nan()))
}

/// Makes `chunk` one of `leaf`, from which its own column differs at most in ids and names.
fn assign(chunk: &mut ColumnChunkMetaData, leaf: ColumnDescPtr) -> Result<()> {
    if *chunk.column_descr() == *leaf {
        return Ok(());
    }
    let mut assigned = ColumnChunkMetaData::builder(leaf)
        .set_compression(chunk.compression())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset())
        .set_dictionary_page_offset(chunk.dictionary_page_offset());
    if let Some(statistics) = chunk.statistics() {
        assigned = assigned.set_statistics(statistics.clone());
    }
    *chunk = assigned.build()?;
    Ok(())
}

/// One Parquet file, handed out piece by piece so that it is never in memory whole.
pub struct ParquetWriter {
    schema: SchemaRef,
    writer: SerializedFileWriter<Vec<u8>>,
    with_nan: BTreeSet<String>,
}

impl ParquetWriter {
    /// Starts a file.
    pub fn new(schema: SchemaRef) -> Result<Self> {
        Self::with_ids(schema.clone(), &schema)
    }

    /// Starts a file whose fields have the ids in the metadata of `labelled`, which is otherwise
    /// `schema`.
    pub fn with_ids(schema: SchemaRef, labelled: &SchemaRef) -> Result<Self> {
        let writer = file_writer(Vec::new(), labelled)?;
        let mut file = Self { writer, schema, with_nan: BTreeSet::new() };
        file.set_footer_value(SPARK_VERSION_KEY, GREGORIAN_SPARK);
        Ok(file)
    }

    /// The schema that its row groups must have.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The file's length so far.
    pub fn size(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    /// Adds a row group, and returns the next bytes of the file.
    pub fn append(&mut self, group: RowGroup) -> Result<Bytes> {
        self.writer.inner_mut().reserve(group.size() as usize);
        let leaves = self.writer.schema_descr().columns().to_vec();
        let mut row_group = self.writer.next_row_group()?;
        for (column, leaf) in group.columns.into_iter().zip(leaves) {
            match column {
                Encoded::Flat(bytes, mut close) => {
                    assign(&mut close.metadata, leaf)?;
                    row_group.append_column(&bytes, close)?;
                }
                Encoded::Stock(mut chunk) => {
                    assign(&mut chunk.close_mut().metadata, leaf)?;
                    chunk.append_to_row_group(&mut row_group)?;
                }
            }
        }
        row_group.close()?;
        self.with_nan.extend(group.with_nan);
        Ok(mem::take(self.writer.inner_mut()).into())
    }

    /// Adds a key and its value to the footer.
    pub fn set_footer_value(&mut self, key: &str, value: &str) {
        self.writer.append_key_value_metadata(KeyValue::new(key.to_owned(), value.to_owned()));
    }

    /// Returns the last bytes of the file, and its statistics.
    pub fn finish(mut self) -> Result<(Bytes, Stats)> {
        let footer = self.writer.finish()?;
        let indexed = self.schema.fields().iter().enumerate().filter(|(index, field)| {
            *index < INDEXED_COLUMNS || OWN_COLUMNS.contains(&field.name().as_str())
        });
        let mut stats = Stats::of(
            &footer,
            &self.schema,
            indexed.map(|(_, field)| field.as_ref()),
            &self.with_nan,
        )?;
        stats.by_id = metrics::of(&footer, &self.with_nan);
        Ok((mem::take(self.writer.inner_mut()).into(), stats))
    }
}
