//! The row groups of one of a table's files, so that each can be skipped, decoded or copied by
//! itself.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use arrow::{
    array::{Array, ArrayRef},
    compute::concat,
    datatypes::{Field, Schema, SchemaRef},
    error::ArrowError,
};
use parquet::{
    arrow::{
        ArrowSchemaConverter,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, statistics::StatisticsConverter},
        parquet_to_arrow_schema,
    },
    basic::Encoding,
    file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData},
    schema::types::{ColumnDescPtr, SchemaDescPtr},
};

use super::{Overlay, ParquetFile, Source, WHAT, footer_value, thrift};
use crate::{
    BadContent, Encodings, Input, RowGroup,
    calendar::SPARK_VERSION_KEY,
    guard::{check_depth, guarded},
    write::CREATED_BY,
};

/// What a Parquet file says of its row groups.
#[derive(Clone)]
pub struct Footer {
    pub(super) metadata: Arc<ParquetMetaData>,
    /// The file's columns under the names of `overlay`, as Parquet and as Arrow have them.
    pub(super) leaves: SchemaDescPtr,
    schema: SchemaRef,
    pub(super) overlay: Overlay,
}

impl Footer {
    /// Reads the end of `input`.
    pub fn read(input: Arc<dyn Input>) -> Result<Self, BadContent> {
        guarded(WHAT, || Self::try_read(input))
    }

    pub(super) fn try_read(input: Arc<dyn Input>) -> Result<Self, ArrowError> {
        thrift::check_footer(input.as_ref())?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let stock = ArrowReaderMetadata::load(&Source(input), options)?;
        check_depth(stock.schema().fields())?;
        let metadata = stock.metadata().clone();
        let leaves = metadata.file_metadata().schema_descr_ptr();
        Ok(Self { metadata, leaves, schema: stock.schema().clone(), overlay: Overlay::default() })
    }

    /// The file as its table shows it. From here on, deleted rows are neither counted nor read.
    pub fn under(self, overlay: &Overlay) -> Result<Self, BadContent> {
        let footer = Self { overlay: overlay.clone(), ..self };
        if overlay.names.is_none() {
            return Ok(footer);
        }
        guarded(WHAT, || {
            let leaves = Arc::new(overlay.rename(&footer.leaves)?);
            let schema = Arc::new(parquet_to_arrow_schema(&leaves, None)?);
            Ok::<_, ArrowError>(Self { leaves, schema, ..footer })
        })
    }

    /// The numbers in the file of each row group's rows, with the deleted ones.
    pub(super) fn spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.metadata.row_groups().iter().scan(0u64, |end, group| {
            let start = *end;
            *end = end.saturating_add(group.num_rows().unsigned_abs());
            Some(start..*end)
        })
    }

    fn group(&self, group: usize) -> &RowGroupMetaData {
        self.metadata.row_group(group)
    }

    /// The number of rows in each row group.
    pub fn row_counts(&self) -> impl Iterator<Item = u64> {
        self.spans()
            .map(|rows| rows.end - rows.start - self.overlay.deleted_among(rows).len() as u64)
    }

    /// Where a row group has these `columns`, or all. Neighbours share a range.
    pub fn byte_ranges(&self, group: usize, columns: Option<&[String]>) -> Vec<Range<u64>> {
        let is_wanted = |(leaf, _): &(&ColumnDescPtr, _)| {
            let root = leaf.path().parts().first().map_or("", String::as_str);
            columns.is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(root)))
        };
        let mut ranges = Vec::<Range<u64>>::new();
        let chunks = self.leaves.columns().iter().zip(self.group(group).columns());
        for next in chunks.filter(is_wanted).map(|(_, chunk)| place(chunk)) {
            match ranges.last_mut() {
                Some(last) if last.end == next.start => last.end = next.end,
                _ => ranges.push(next),
            }
        }
        ranges
    }

    /// As [`ParquetFile::open`], for one row group.
    pub fn open(
        &self,
        input: Arc<dyn Input>,
        group: usize,
        columns: Option<&[String]>,
    ) -> Result<ParquetFile, BadContent> {
        let groups = group..group + 1;
        guarded(WHAT, || ParquetFile::of_groups(input, self, groups, columns, None))
    }

    /// As [`Self::open`], for every row group.
    pub fn open_all(
        &self,
        input: Arc<dyn Input>,
        columns: Option<&[String]>,
    ) -> Result<ParquetFile, BadContent> {
        let groups = 0..self.metadata.num_row_groups();
        guarded(WHAT, || ParquetFile::of_groups(input, self, groups, columns, None))
    }

    /// Other writers have had faults in their bounds, and older calendars.
    pub(super) fn is_own(&self) -> bool {
        let footer = &self.metadata;
        footer.file_metadata().created_by().is_some_and(|name| name.starts_with(CREATED_BY))
            && footer_value(footer, SPARK_VERSION_KEY).is_some()
    }

    /// Two values between which all of a row group's lie in the column `field`, if that is certain.
    pub fn bounds(&self, group: usize, field: &Field) -> Option<ArrayRef> {
        let (schema, ty) = (&self.schema, field.data_type());
        let is_as_stored = schema.field_with_name(field.name()).ok()?.data_type() == ty;
        // Parquet's bounds may ignore NaN.
        if !self.is_own() || !is_as_stored || ty.is_floating() {
            return None;
        }
        let statistics = StatisticsConverter::try_new(field.name(), schema, &self.leaves).ok()?;
        let least = statistics.row_group_mins([self.group(group)]).ok()?;
        let greatest = statistics.row_group_maxes([self.group(group)]).ok()?;
        concat(&[&least, &greatest]).ok().filter(|bounds| bounds.null_count() == 0)
    }

    /// Whether its row groups are fit, as they are, for a new file with this schema and these
    /// encodings.
    pub fn suits(&self, schema: &Schema, encodings: Encodings) -> bool {
        let is_delta = |encoding| {
            matches!(encoding, Encoding::DELTA_BINARY_PACKED | Encoding::DELTA_BYTE_ARRAY)
        };
        let chunks = self.metadata.row_groups().iter().flat_map(|group| group.columns());
        if encodings == Encodings::Plain && chunks.flat_map(|chunk| chunk.encodings()).any(is_delta)
        {
            return false;
        }
        let wanted = ArrowSchemaConverter::new().convert(schema);
        self.is_own()
            && self.overlay.deleted.is_empty()
            && wanted.is_ok_and(|wanted| wanted.columns() == self.leaves.columns())
    }

    /// A row group that is not decoded, under a schema that the file [`suits`](Self::suits).
    /// `with_nan` are the columns that may hold NaN.
    pub fn copy(
        &self,
        input: &dyn Input,
        group: usize,
        schema: SchemaRef,
        with_nan: BTreeSet<String>,
    ) -> Result<RowGroup, BadContent> {
        guarded(WHAT, || {
            let group = self.group(group);
            let mut copy = RowGroup::empty(schema, with_nan);
            for chunk in group.columns() {
                let place = place(chunk);
                let data_offset = chunk.data_page_offset() - place.start.cast_signed();
                let moved = chunk
                    .clone()
                    .into_builder()
                    .set_dictionary_page_offset(chunk.dictionary_page_offset().map(|_| 0))
                    .set_data_page_offset(data_offset)
                    .build()?;
                copy.push_chunk(input.read_range(place)?, moved, group.num_rows().unsigned_abs());
            }
            Ok::<_, ArrowError>(copy)
        })
    }
}

/// The crate's `byte_range` panics on a damaged footer. Reading this range fails instead.
fn place(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).cast_unsigned();
    start..start.saturating_add(chunk.compressed_size().cast_unsigned())
}
