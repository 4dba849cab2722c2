//! The values by which rows go to the table's folders.

use arrow::{
    array::{Array, AsArray, RecordBatch},
    compute::{is_not_null, nullif},
};
use lakemark_formats::{FolderCheck, RESCUED, Schema};

use super::Shaper;
use crate::{
    Error, Result,
    config::Settings,
    model::{
        DatePart,
        rows::{is_rescued, rescue, with_columns},
    },
};

impl Shaper {
    /// A row whose partition value was rescued has null there, so it would replace the rows that
    /// really have none.
    pub(super) fn check_partitions(&self, rows: &RecordBatch, schema: &Schema) -> Result<()> {
        let sources = self.settings.shaping.date_parts.iter().map(DatePart::source);
        let names = self.settings.partition_by.iter().map(String::as_str).chain(sources);
        for column in names.filter_map(|name| schema.column(name)) {
            let name = &column.name;
            let values = rows.column_by_name(name);
            let is_lost = |row| {
                values.is_none_or(|values| values.is_null(row))
                    && is_rescued(name, row, rows, schema)
            };
            if let Some(row) = (0..rows.num_rows()).find(|&row| is_lost(row)) {
                let rescued =
                    rows.column_by_name(RESCUED).and_then(|all| all.as_string_opt::<i32>());
                return Err(Error::content(format!(
                    "a row has no usable {name:?} ({}), so `overwrite_partitions` cannot tell \
                     which partition it replaces. Correct the file",
                    rescued.map_or("", |rescued| rescued.value(row))
                )));
            }
        }
        Ok(())
    }
}

/// Rescues the partition values that cannot name a folder. Decoding does so too, but a value may have
/// changed since, or its column may not have been a partition's then.
pub(crate) fn rescue_folder_names(
    mut rows: RecordBatch,
    schema: &Schema,
    settings: &Settings,
) -> Result<RecordBatch> {
    let columns = settings.partition_by.iter().filter_map(|name| schema.column(name));
    let names = columns.map(|column| column.name.as_str());
    let mut check = FolderCheck::new(names.clone(), settings.folder_bytes(), rows.num_rows());
    for name in names {
        let Some(values) = rows.column_by_name(name).cloned() else { continue };
        let kept = nullif(&values, &check.unfit(name, &values))?;
        rows = rescue(&rows, name, &nullif(&values, &is_not_null(&kept)?)?)?;
        rows = with_columns(&rows, [(name, kept)])?;
    }
    Ok(rows)
}
