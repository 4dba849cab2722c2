//! Reading data files one row group at a time, so that groups can be skipped, copied, or decoded
//! side by side.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch},
    datatypes::{Field, SchemaRef},
};
use futures::{StreamExt, stream, stream::BoxStream};
use lakemark_formats::{Encodings, Footer, ParquetFile, RowGroup};

use super::{
    TableReader, bounds, overlay,
    read::{FILES_AHEAD, blame, without_remedy},
};
use crate::{
    Result,
    model::DataFile,
    ports::{FileIo, Task, fetch::Fetched},
};

/// Small files are fetched whole, and this much of them ahead.
const BYTES_AHEAD: u64 = 16 << 20;

/// A data file with the folder that its path starts from.
#[derive(Clone)]
pub(crate) struct Located {
    pub(crate) root: String,
    pub(crate) file: DataFile,
}

/// One row group of a data file.
#[derive(Clone)]
pub(crate) struct StoredGroup {
    of: Arc<OpenFile>,
    index: usize,
    /// The numbers of its rows among those of the file that are not deleted.
    pub(crate) rows: Range<u64>,
}

struct OpenFile {
    place: Located,
    input: Arc<Fetched>,
    footer: Footer,
}

/// A row group with its bytes at hand, unless they are too many. Its methods block.
pub(crate) struct FetchedGroup {
    group: StoredGroup,
    input: Arc<Fetched>,
    reader: TableReader,
    decoder: Option<ParquetFile>,
    next_row: u64,
}

/// The row groups of each of `files`, in order.
pub(crate) fn row_groups(
    io: &FileIo,
    files: Vec<Located>,
) -> BoxStream<'static, Result<Vec<StoredGroup>>> {
    let largest = files.iter().map(|place| place.file.size).max().unwrap_or(0);
    let ahead = (BYTES_AHEAD / largest.max(1)).clamp(2, FILES_AHEAD) as usize;
    io.progress.expect(files.iter().map(|place| place.file.size).sum());
    let io = io.clone();
    stream::iter(files)
        .map(move |place| Task::spawn(open(io.clone(), place)))
        .buffered(ahead)
        .boxed()
}

async fn open(io: FileIo, place: Located) -> Result<Vec<StoredGroup>> {
    let input = io.data_file(place.file.location(&place.root), place.file.size).await?;
    let compute = io.compute.clone();
    let overlay = overlay(&io, place.file.field_names.clone(), place.file.deletes.as_ref()).await?;
    let read = move || match Footer::read(input.clone()).and_then(|it| it.under(&overlay)) {
        Ok(footer) => Ok(Arc::new(OpenFile { place, input, footer })),
        Err(bad) => Err(blame(without_remedy(bad), &input, &place.root, &place.file)),
    };
    let of = compute.run(read).await?;
    let groups = of.footer.row_counts().enumerate().scan(0u64, |end, (index, count)| {
        let rows = *end..end.saturating_add(count);
        *end = rows.end;
        Some(StoredGroup { of: of.clone(), index, rows })
    });
    Ok(groups.collect())
}

impl StoredGroup {
    /// Two values between which all of its own lie in the column `field`, if that is known.
    pub(crate) fn bounds(&self, field: &Field) -> Option<ArrayRef> {
        let OpenFile { place, footer, .. } = &*self.of;
        footer.bounds(self.index, field).or_else(|| bounds(&place.file, field))
    }

    /// Whether it can join a file with this schema and these encodings as it is.
    pub(crate) fn suits(&self, schema: &SchemaRef, encodings: Encodings) -> bool {
        self.of.footer.suits(schema, encodings)
    }

    /// Fetches the columns that `reader` needs.
    pub(crate) async fn fetch(self, reader: &TableReader) -> Result<FetchedGroup> {
        let OpenFile { place, input, footer } = &*self.of;
        let ranges = footer.byte_ranges(self.index, reader.stored_columns().as_deref());
        let input = input.with_ranges(ranges).await;
        let input =
            input.map_err(|error| blame(error, &self.of.input, &place.root, &place.file))?;
        let reader = reader.at(&place.root);
        Ok(FetchedGroup { next_row: self.rows.start, group: self, input, reader, decoder: None })
    }
}

impl FetchedGroup {
    /// The next rows, with their numbers in the file.
    pub(crate) fn next(&mut self) -> Result<Option<(Range<u64>, RecordBatch)>> {
        let Some(rows) = self.decode().map_err(|error| self.blame(error))? else { return Ok(None) };
        let first = self.next_row;
        self.next_row += rows.num_rows() as u64;
        Ok(Some((first..self.next_row, rows)))
    }

    fn decode(&mut self) -> Result<Option<RecordBatch>> {
        let StoredGroup { of, index, .. } = &self.group;
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            none => {
                let columns = self.reader.stored_columns();
                let opened = of.footer.open(self.input.clone(), *index, columns.as_deref());
                none.insert(opened.map_err(without_remedy)?)
            }
        };
        let rows = decoder.next_batch().map_err(without_remedy)?;
        rows.map(|rows| self.reader.complete(&rows, &of.place.file)).transpose()
    }

    /// The group as it is encoded, under a schema that it [`suits`](StoredGroup::suits).
    pub(crate) fn copy(&self, schema: SchemaRef) -> Result<RowGroup> {
        let StoredGroup { of, index, .. } = &self.group;
        // A file gets no bounds for a column that has NaN.
        let bounded = of.place.file.stats().min_values;
        let floats = schema.fields().iter().filter(|field| field.data_type().is_floating());
        let with_nan: BTreeSet<_> = floats
            .map(|field| field.name().clone())
            .filter(|name| !bounded.contains_key(name))
            .collect();
        let copy = of.footer.copy(self.input.as_ref(), *index, schema, with_nan);
        copy.map_err(|bad| self.blame(without_remedy(bad)))
    }

    fn blame(&self, error: crate::Error) -> crate::Error {
        let Located { root, file } = &self.group.of.place;
        blame(error, &self.input, root, file)
    }
}
