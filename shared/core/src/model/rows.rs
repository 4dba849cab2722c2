//! Small changes to record batches.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions},
    datatypes::{Field, Schema as ArrowSchema},
};
use lakemark_formats::{MISSING, RESCUED, SURPLUS, Schema, add_rescued};
use serde::de::IgnoredAny;

use super::cause::is_within;
use crate::Result;

/// The column that orders changes to one row, in jobs that upsert or read DMS output.
pub(crate) const SEQUENCE: &str = "_sequence";

/// In the quarantine: the rule that a row broke, and its place among the changes of an upsert.
pub(crate) const RULE: &str = "_rule";
pub(crate) const ORDER: &str = "_order";

/// The `_source_file` of a follower's rows, given the `_batch` and `_source_file` of their upstream
/// rows. It is the same all down a chain of followers, and sorts by the time of the first load.
pub(crate) fn followed_key<'a>(batch: &str, file: &'a str) -> Cow<'a, str> {
    const PREFIX: &str = "follow:";
    if file.starts_with(PREFIX) { file.into() } else { [PREFIX, batch, ":", file].concat().into() }
}

/// `rows` with these columns, each in place of any that has its name.
pub(crate) fn with_columns<'a>(
    rows: &RecordBatch,
    columns: impl IntoIterator<Item = (&'a str, ArrayRef)>,
) -> Result<RecordBatch> {
    let mut fields = rows.schema().fields().to_vec();
    let mut arrays = rows.columns().to_vec();
    for (name, array) in columns {
        let field = Arc::new(Field::new(name, array.data_type().clone(), true));
        match fields.iter().position(|field| field.name() == name) {
            Some(index) => {
                fields[index] = field;
                arrays[index] = array;
            }
            None => {
                fields.push(field);
                arrays.push(array);
            }
        }
    }
    Ok(RecordBatch::try_new_with_options(
        Arc::new(ArrowSchema::new(fields)),
        arrays,
        &RecordBatchOptions::new().with_row_count(Some(rows.num_rows())),
    )?)
}

/// `rows` with each of `values` that is not null in its row's `_rescued`, under `column`.
pub(crate) fn rescue(rows: &RecordBatch, column: &str, values: &ArrayRef) -> Result<RecordBatch> {
    if values.logical_null_count() == values.len() {
        return Ok(rows.clone());
    }
    with_columns(rows, [(RESCUED, add_rescued(rows.column_by_name(RESCUED), column, values)?)])
}

/// Whether the row's `_rescued` has a value of the column `name`, or says that its cells may have
/// shifted.
pub fn is_rescued(name: &str, row: usize, rows: &RecordBatch, schema: &Schema) -> bool {
    let rescued = rows.column_by_name(RESCUED).and_then(|column| column.as_string_opt::<i32>());
    let Some(rescued) = rescued.filter(|rescued| rescued.is_valid(row)) else { return false };
    // A name with dots is that of a nested field, unless a column has it.
    let column = schema.column(name).or_else(|| schema.column(name.split('.').next()?));
    let Some(column) = column else { return false };
    let is_about_it =
        |key: &String| is_within(key, &column.name) || [SURPLUS, MISSING].contains(&key.as_str());
    serde_json::from_str::<BTreeMap<String, IgnoredAny>>(rescued.value(row))
        .is_ok_and(|values| values.keys().any(is_about_it))
}

/// The number of rows that have something in `_rescued`.
pub(crate) fn rescued_rows(rows: &RecordBatch) -> u64 {
    rows.column_by_name(RESCUED).map_or(0, |column| (column.len() - column.null_count()) as u64)
}

/// Ends the `_sequence` of a change from a database's log that deletes its row.
pub(crate) const DELETES: char = 'd';
/// In such a `_sequence`, comes before the numbers of the columns whose values the log has left
/// out. Commas divide them.
pub(crate) const UNCHANGED: char = 'u';
