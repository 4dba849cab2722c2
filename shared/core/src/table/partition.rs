//! Partition values: in rows, in the log, and in the names of folders.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, StringArray, UInt32Array},
    compute::take,
    datatypes::{DataType, Schema as ArrowSchema},
};
use lakemark_formats::{NULL_FOLDER, Schema, Type, conform, escape_folder_name, render};
use percent_encoding::percent_decode_str;

use super::Snapshot;
use crate::{Error, Result, model::DataFile};

/// One value per partition column, as the log spells it.
pub(crate) type Partition = Vec<Option<String>>;

/// The table's names for the columns that the config partitions by.
pub(crate) fn columns(schema: &Schema, partition_by: &[String]) -> Result<Vec<String>> {
    let name = |name: &String| {
        let column = schema.column(name).filter(|column| {
            !column.ty.is_nested() && !matches!(column.ty, Type::Unknown | Type::Binary)
        });
        let unusable = || {
            Error::config(format!(
                "`partition_by` names {name:?}, which is binary or not a column of single values. \
                 Choose another"
            ))
        };
        column.map(|column| column.name.clone()).ok_or_else(unusable)
    };
    partition_by.iter().map(name).collect()
}

/// The partition value of one row. Delta cannot tell the empty string from null.
pub(crate) fn value(column: &ArrayRef, row: usize) -> Option<String> {
    let text = column.is_valid(row).then(|| match column.data_type() {
        // Trino, which is Athena's engine, fails on the ISO 8601 form that Delta also allows.
        DataType::Timestamp(..) => render::text(column, row).replace('T', " ").replace('Z', ""),
        // Loads refuse such partitions. In a rewrite, the bytes are those of the logged text.
        DataType::Binary => String::from_utf8_lossy(column.as_binary::<i32>().value(row)).into(),
        _ => render::text(column, row),
    });
    text.filter(|text| !text.is_empty())
}

/// As [`value`] for Iceberg, whose files store the column, and so can tell.
pub(crate) fn exact_value(column: &ArrayRef, row: usize) -> Option<String> {
    value(column, row).or_else(|| {
        column.logical_nulls().is_none_or(|nulls| nulls.is_valid(row)).then(String::new)
    })
}

/// The file's value in the partition column `name`, as [`value`] spells it. `None` if it has none
/// of that type.
pub(crate) fn value_of(file: &DataFile, name: &str, ty: &DataType) -> Option<Option<String>> {
    Some(value(&column(file.partition_value(name)?, ty, 1).ok()?, 0))
}

/// The partition of `file`, spelt as [`value`] does. `schema` has the types of the `columns`.
pub(crate) fn of_file(
    file: &DataFile,
    columns: &[String],
    schema: &ArrowSchema,
) -> Result<Partition> {
    let respelt = |name: &String| {
        if file.field_names.is_some() && file.partition_value(name) == Some(Some("")) {
            return Ok(Some(String::new()));
        }
        let ty = schema.field_with_name(name)?.data_type();
        Ok(value(&column(file.partition_value(name).flatten(), ty, 1)?, 0))
    };
    columns.iter().map(respelt).collect()
}

/// `files` by partition. Writers spell a value differently, as `01` and `1`, so each is read as its
/// column's type and spelt as [`value`] does.
pub(crate) fn group<'a>(
    table: &Snapshot,
    files: impl IntoIterator<Item = &'a DataFile>,
) -> Result<BTreeMap<Partition, Vec<&'a DataFile>>> {
    let names = table.partition_columns();
    let mut as_logged = BTreeMap::<Vec<_>, Vec<_>>::new();
    for file in files {
        let logged = names.iter().map(|name| file.partition_value(name).flatten());
        as_logged.entry(logged.collect()).or_default().push(file);
    }

    let fields = if names.is_empty() { Vec::new() } else { table.columns()? };
    let type_of = |name: &String| fields.iter().find(|field| field.name == *name)?.ty.to_arrow();
    let types: Vec<_> = names.iter().map(type_of).collect();
    let respelt = |(logged, ty): (Option<&str>, &Option<DataType>)| {
        match ty.as_ref().map(|ty| column(logged, ty, 1)) {
            Some(Ok(parsed)) => value(&parsed, 0),
            // Reading the file reports that. Until then it is a partition by itself.
            _ => logged.map(str::to_owned),
        }
    };
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for (logged, files) in as_logged {
        let partition = logged.into_iter().zip(&types).map(respelt).collect();
        partitions.entry(partition).or_default().extend(files);
    }
    Ok(partitions)
}

/// A column that has the partition's value in each of `rows` rows.
pub(crate) fn column(value: Option<&str>, ty: &DataType, rows: usize) -> Result<ArrayRef> {
    let text: ArrayRef = Arc::new(StringArray::from(vec![value.filter(|value| !value.is_empty())]));
    let unfit = |_| {
        Error::content(format!(
            "the partition value {:?} is not of type {ty}",
            value.unwrap_or_default()
        ))
    };
    Ok(take(&conform(&text, ty).map_err(unfit)?, &UInt32Array::from(vec![0; rows]), None)?)
}

/// Such as `year=2026/month=10/`.
pub(crate) fn folder(columns: &[String], partition: &[Option<String>]) -> String {
    let step = |(name, value): (&String, &Option<String>)| {
        format!(
            "{}={}/",
            escape_folder_name(name),
            value.as_deref().map_or_else(|| NULL_FOLDER.to_owned(), escape_folder_name)
        )
    };
    columns.iter().zip(partition).map(step).collect()
}

/// The columns that the `key=value` folders of `path` stand for.
pub(crate) fn of_path(path: &str) -> Vec<(String, Option<String>)> {
    let unescape = |text| {
        percent_decode_str(text).decode_utf8().map_or_else(|_| str::to_owned(text), String::from)
    };
    let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
    let pairs =
        folders.filter_map(|folder| folder.split_once('=')).filter(|(name, _)| !name.is_empty());
    pairs
        .map(|(name, value)| {
            (unescape(name), (value != NULL_FOLDER && !value.is_empty()).then(|| unescape(value)))
        })
        .collect()
}

/// A partition as a log entry has it: by column.
pub(crate) fn values(
    columns: &[String],
    partition: &[Option<String>],
) -> BTreeMap<String, Option<String>> {
    columns.iter().cloned().zip(partition.iter().cloned()).collect()
}
