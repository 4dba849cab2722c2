//! Parquet files, as sources and as a table's own data.

mod annotations;
mod batches;
mod footer;
mod overlay;
mod pages;
mod thrift;
mod weigh;

use std::{io::BufReader, ops::Range, sync::Arc};

use arrow::{
    array::RecordBatch,
    compute::filter_record_batch,
    datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit},
    error::ArrowError,
};
use batches::{Batches, Plan};
use bytes::Bytes;
pub use footer::Footer;
pub use overlay::{FieldNames, Overlay};
use parquet::{
    arrow::{ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema},
    basic::{Compression, LogicalType, Type as PhysicalType},
    errors::Result as ParquetResult,
    file::{
        metadata::{ColumnChunkMetaData, ParquetMetaData},
        reader::{ChunkReader, Length},
        statistics::Statistics,
    },
    schema::types::SchemaDescriptor,
};

use super::{
    TypedChunk,
    meaning::{Meanings, Target},
    normal::{normalise, spell_uuids},
};
use crate::{
    BadContent, Input, Type,
    calendar::{FIRST_GREGORIAN_DAY, FIRST_UNDOUBTED_TIME, Julian, SPARK_VERSION_KEY},
    guard::guarded,
    input::Ranged,
    limits::Allowance,
    schema::types::UTC,
};

const WHAT: &str = "Parquet file";

/// An [`Input`] as the footer's parser reads it.
#[derive(Clone)]
struct Source(Arc<dyn Input>);

impl Length for Source {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Source {
    type T = BufReader<Ranged>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(BufReader::with_capacity(1024, Ranged::from(self.0.clone(), start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        Ok(self.0.read_range(start..start.saturating_add(length as u64))?)
    }
}

/// Reads a Parquet file in batches whose types a table can hold.
pub struct ParquetFile {
    batches: Batches,
    /// No rows, in all its columns.
    empty: RecordBatch,
    rows: u64,
    footer: Arc<ParquetMetaData>,
    julian: Julian,
    foreign_type: Option<String>,
    /// The columns that hold UUIDs.
    uuids: Vec<String>,
    /// As they are decoded.
    fields: Fields,
    meanings: Meanings,
    overlay: Overlay,
    /// The number in the file of the next row to be decoded.
    next_row: u64,
}

impl ParquetFile {
    /// Opens one of a table's files, to read all columns, or those of `columns` that it has, in any
    /// letter case.
    pub fn open(input: Arc<dyn Input>, columns: Option<&[String]>) -> Result<Self, BadContent> {
        Footer::read(input.clone())?.open_all(input, columns)
    }

    /// Opens a file that is to be loaded, and so is subject to the limits on memory.
    pub(super) fn open_source(
        input: Arc<dyn Input>,
        overlay: &Overlay,
        target: &mut Target,
    ) -> Result<Self, BadContent> {
        if input.size() > 4 && input.read_range(input.size() - 4..input.size())? == b"PARE"[..] {
            return Err(BadContent::unsupported(
                "an encrypted footer",
                "Write it without Parquet's encryption",
            ));
        }
        let allowance = Allowance::for_size(input.size());
        let footer = Footer::read(input.clone())?.under(overlay)?;
        let groups = 0..footer.metadata.num_row_groups();
        let mut file =
            guarded(WHAT, || Self::of_groups(input, &footer, groups, None, Some(allowance)))?;
        // Iceberg's types need none, and the meanings of dropped fields would shift the others.
        if overlay.names.is_none() {
            file.meanings =
                Meanings::new(&file.fields, annotations::meanings(&file.footer), target);
        }
        Ok(file)
    }

    /// Only a source file has an `allowance`.
    fn of_groups(
        input: Arc<dyn Input>,
        footer: &Footer,
        groups: Range<usize>,
        columns: Option<&[String]>,
        allowance: Option<Allowance>,
    ) -> Result<Self, ArrowError> {
        let is_own = allowance.is_none() && footer.is_own();
        let leaves = &annotations::with_raw_intervals(&footer.leaves)?;
        let next_row = footer.spans().nth(groups.start).map_or(0, |rows| rows.start);
        let (overlay, footer) = (footer.overlay.clone(), footer.metadata.clone());
        let row_groups = &footer.row_groups()[groups.clone()];
        let mut chunks = row_groups.iter().flat_map(|group| group.columns());
        if chunks.any(|chunk| chunk.compression() == Compression::LZO) {
            return Err(
                BadContent::unsupported("LZO compression", "Write it with Snappy or zstd").into()
            );
        }

        let stock_fields = &parquet_to_arrow_schema(leaves, None)?.fields;
        let mut is_int96 =
            leaves.columns().iter().map(|leaf| leaf.physical_type() == PhysicalType::INT96);
        let fields: Fields =
            stock_fields.iter().map(|field| in_microseconds(field, &mut is_int96)).collect();
        let is_wanted = |index: &usize| {
            columns.is_none_or(|names| {
                names.iter().any(|name| name.eq_ignore_ascii_case(fields[*index].name()))
            })
        };
        let wanted: Vec<_> = (0..fields.len()).filter(is_wanted).collect();
        let with_int96: Vec<_> =
            (0..fields.len()).filter(|&index| fields[index] != stock_fields[index]).collect();
        let has_int96 = !with_int96.is_empty();

        let levels = |roots: &[usize], types: Option<&Fields>| {
            let is_read = |&leaf: &usize| {
                roots.binary_search(&leaves.get_column_root_idx(leaf)).is_ok()
                    && !overlay::is_dropped(&leaves.column(leaf))
            };
            let mask = ProjectionMask::leaves(leaves, (0..leaves.num_columns()).filter(is_read));
            parquet_to_arrow_field_levels(leaves, mask, types)
        };
        let nanoseconds = (has_int96 && columns.is_none() && overlay.names.is_none())
            .then(|| levels(&with_int96, None));
        let plan = Plan {
            input,
            footer: footer.clone(),
            groups,
            is_own,
            allowance: allowance.unwrap_or(Allowance::UNLIMITED),
            columns: levels(&wanted, has_int96.then_some(&fields))?,
            column_count: wanted.len(),
            nanoseconds: nanoseconds.transpose()?.map(|levels| (with_int96, levels)),
        };

        let foreign = fields.iter().find(|field| is_foreign(field.data_type()));
        let empty = RecordBatch::new_empty(Arc::new(Schema::new(fields.clone())));
        Ok(Self {
            batches: Batches::new(plan)?,
            empty: normalise(&empty, Julian::default(), 0)?.batch,
            // Some writers leave the footer's own count at zero.
            rows: row_groups
                .iter()
                .fold(0, |rows, group| rows.saturating_add(group.num_rows().unsigned_abs())),
            julian: Julian::of_spark(
                |key| footer_value(&footer, key).map(str::as_bytes),
                has_int96,
            ),
            foreign_type: foreign
                .map(|field| format!("{:?} ({})", field.name(), field.data_type())),
            uuids: uuid_columns(leaves),
            meanings: Meanings::default(),
            overlay,
            next_row,
            fields,
            footer,
        })
    }

    /// The number of its rows.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// What its writer put under `key` in the footer.
    pub fn footer_value(&self, key: &str) -> Option<&str> {
        footer_value(&self.footer, key)
    }

    /// Whether it has dates or times so old that Spark 3 asks for their calendar, and does not say.
    pub fn leaves_calendar_open(&self) -> bool {
        let is_old = |column: &ColumnChunkMetaData| match (
            column.column_descr().logical_type_ref(),
            column.statistics(),
        ) {
            (Some(LogicalType::Date), Some(Statistics::Int32(days))) => {
                days.min_opt().is_some_and(|day| *day < FIRST_GREGORIAN_DAY)
            }
            (Some(LogicalType::Timestamp { .. }), Some(Statistics::Int64(times))) => {
                times.min_opt().is_some_and(|time| *time < FIRST_UNDOUBTED_TIME)
            }
            _ => false,
        };
        let mut columns = self.footer.row_groups().iter().flat_map(|group| group.columns());
        self.footer_value(SPARK_VERSION_KEY).is_none() && columns.any(is_old)
    }

    /// All its columns.
    pub fn columns(&self) -> Vec<(String, Type)> {
        self.empty
            .schema()
            .fields()
            .iter()
            .map(|field| (field.name().clone(), Type::of_arrow(field.data_type())))
            .collect()
    }

    /// A column whose type is not one of a table's own, so that only conversion can read it.
    pub fn foreign_type(&self) -> Option<&str> {
        self.foreign_type.as_deref()
    }

    /// The next rows, or `None` at the end.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>, BadContent> {
        Ok(self.next_chunk()?.map(|chunk| chunk.batch))
    }

    fn next_undeleted(&mut self) -> Result<Option<TypedChunk>, ArrowError> {
        while let Some(mut chunk) = self.batches.next()? {
            let first = self.next_row;
            self.next_row += chunk.rows();
            if let Some(survivors) = self.overlay.survivors(first..self.next_row) {
                chunk.batch = filter_record_batch(&chunk.batch, &survivors)?;
            }
            if chunk.rows() > 0 {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    pub(super) fn next_chunk(&mut self) -> Result<Option<TypedChunk>, BadContent> {
        guarded(WHAT, || {
            let Some(raw) = self.next_undeleted()? else { return Ok(None) };
            let batch = spell_uuids(raw.batch, |field| self.uuids.contains(field.name()))?;
            normalise(&self.meanings.apply(batch)?, self.julian, raw.truncated_times).map(Some)
        })
    }
}

/// A key that has no value gives the empty one.
fn footer_value<'a>(footer: &'a ParquetMetaData, key: &str) -> Option<&'a str> {
    let pair = footer.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?;
    Some(pair.value.as_deref().unwrap_or_default())
}

/// `field` with its INT96 leaves, which `is_int96` names in order, in microseconds.
fn in_microseconds(field: &FieldRef, is_int96: &mut dyn Iterator<Item = bool>) -> FieldRef {
    let ty = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| in_microseconds(field, is_int96)).collect())
        }
        DataType::List(element) => DataType::List(in_microseconds(element, is_int96)),
        DataType::Map(entries, sorted) => {
            DataType::Map(in_microseconds(entries, is_int96), *sorted)
        }
        _ if is_int96.next() == Some(true) => {
            DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
        }
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(ty))
}

fn uuid_columns(schema: &SchemaDescriptor) -> Vec<String> {
    let roots = schema.root_schema().get_fields().iter().map(|root| root.get_basic_info());
    roots
        .filter(|root| root.logical_type_ref() == Some(&LogicalType::Uuid))
        .map(|root| root.name().to_owned())
        .collect()
}

/// Whether it is, or has in it, a type that no table has.
fn is_foreign(ty: &DataType) -> bool {
    match ty {
        DataType::Struct(fields) => fields.iter().any(|field| is_foreign(field.data_type())),
        DataType::List(inner) | DataType::Map(inner, _) => is_foreign(inner.data_type()),
        DataType::Timestamp(unit, _) => *unit == TimeUnit::Nanosecond,
        DataType::Null => false,
        scalar => Type::of_arrow(scalar) == Type::Unknown,
    }
}
