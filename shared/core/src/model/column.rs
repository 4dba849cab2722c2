//! A column as reports show it.

use lakemark_formats::Field;
use serde::Serialize;

/// A column's name and type, for reports.
#[derive(Clone, Debug, Serialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
}

pub(crate) fn columns<'a>(fields: impl IntoIterator<Item = &'a Field>) -> Vec<Column> {
    fields
        .into_iter()
        .filter(|field| !field.is_dropped())
        .map(|field| Column { name: field.name.clone(), ty: field.ty.to_string() })
        .collect()
}
