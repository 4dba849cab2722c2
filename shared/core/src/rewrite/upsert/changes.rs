//! A round's changes, sorted by key and version.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray},
    buffer::BooleanBuffer,
    compute::prep_null_mask_filter,
    datatypes::{DataType, Field, Schema},
};
use futures::{TryStreamExt, stream::BoxStream};

use super::Columns;
use crate::{
    Error, Result,
    commit::OpenBatch,
    model::{
        DataFile,
        error::shell_word,
        rows::{DELETES, SEQUENCE},
    },
    write::{Sorted, SortedRows, Sorter},
};

/// Each has the table's columns, and then one that says whether it is a delete.
pub(super) struct Changes {
    sorted: Sorted,
    /// The columns of the key, of the version, and the last.
    narrow: Vec<usize>,
}

impl Changes {
    /// Sorts `files` until `is_enough` says so, which is asked after each with the number of those
    /// that have been read. Returns that number too.
    pub(super) async fn sort(
        batch: &OpenBatch<'_>,
        columns: &Columns,
        files: &[DataFile],
        is_enough: impl Fn(usize) -> bool,
    ) -> Result<(Self, usize)> {
        let committer = batch.committer;
        let mut sorter = Sorter::new(&committer.io, columns.order.clone());
        let reader = columns.table.at(&committer.settings.upsert_input_root());
        let mut unsorted = reader.rows(files.to_vec());
        let (mut current, mut count) = (0, files.len());
        while let Some((index, rows)) = unsorted.try_next().await? {
            batch.check()?;
            if index > current && is_enough(index) {
                count = index;
                break;
            }
            current = index;
            check_keys(&committer.settings.name, columns, &rows)?;
            sorter.push(with_deletes(columns, &rows)?).await?;
        }

        let last = reader.schema.fields().len();
        let narrow = [&columns.order.key[..], &columns.order.ties, &[last]].concat();
        Ok((Self { sorted: sorter.finish().await?, narrow }, count))
    }

    pub(super) fn len(&self) -> u64 {
        self.sorted.rows
    }

    pub(super) fn rows(&self) -> BoxStream<'static, Result<SortedRows>> {
        self.sorted.scan(None)
    }

    /// With only the columns of the key, those of the version, and the last.
    pub(super) fn identities(&self) -> BoxStream<'static, Result<SortedRows>> {
        self.sorted.scan(Some(self.narrow.clone()))
    }
}

/// Which of some sorted changes are deletes.
pub(super) fn deletes(changes: &RecordBatch) -> &BooleanBuffer {
    changes.column(changes.num_columns() - 1).as_boolean().values()
}

pub(super) fn sequences(rows: &RecordBatch) -> Result<&StringArray> {
    let sequences = rows.column_by_name(SEQUENCE).and_then(|column| column.as_string_opt());
    sequences.ok_or_else(|| Error::bug("changes have no sequence"))
}

fn with_deletes(columns: &Columns, rows: &RecordBatch) -> Result<RecordBatch> {
    let deletes = match columns.delete_when.as_ref().map(|test| test.evaluate(rows)).transpose()? {
        None if columns.is_of_log => {
            BooleanArray::from_unary(sequences(rows)?, |rank| rank.ends_with(DELETES))
        }
        None => BooleanArray::from(BooleanBuffer::new_unset(rows.num_rows())),
        Some(deletes) if deletes.null_count() > 0 => prep_null_mask_filter(&deletes),
        Some(deletes) => deletes,
    };
    with_unnamed(rows, [Arc::new(deletes) as ArrayRef])
}

/// `rows` with `more` columns at the end. They have no names, which a user's column could share.
pub(super) fn with_unnamed<const N: usize>(
    rows: &RecordBatch,
    more: [ArrayRef; N],
) -> Result<RecordBatch> {
    let field = |ty: &DataType| Arc::new(Field::new("", ty.clone(), true));
    let mut fields = rows.schema_ref().fields().to_vec();
    fields.extend(more.iter().map(|column| field(column.data_type())));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), [rows.columns(), &more].concat())?)
}

fn check_keys(job: &str, columns: &Columns, changes: &RecordBatch) -> Result<()> {
    let mut key = columns.order.key.iter().zip(columns.key_fields());
    let Some((_, field)) = key.find(|&(&index, _)| changes.column(index).null_count() > 0) else {
        return Ok(());
    };
    let name = field.name();
    // A copy takes its types from the database again, unless the config has others.
    let declare = if columns.is_of_log { ", and declare that type under `columns`" } else { "" };
    Err(Error::blocked(format!(
        "the key {name:?} is null in a row, or does not fit its column. Widen it with \
         `lakemark schema {} --retype {name}=TYPE`{declare}",
        shell_word(job)
    )))
}
