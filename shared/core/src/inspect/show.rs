//! A table's columns, size and first rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use lakemark_formats::render;
use serde::Serialize;
use serde_json::value::RawValue;

use super::Inspector;
use crate::{
    Error, Result,
    config::{TableFormat, Upstream, default_work_folder},
    model::{
        Column, columns,
        sql::{Query, Relation},
    },
    ports::{FileIo, Ports},
    table::{self, Table, TableReader, View},
};

/// A table at its latest version, with its first rows.
#[derive(Debug, Serialize)]
pub struct Shown {
    pub version: u64,
    pub data_files: usize,
    pub count: u64,
    pub columns: Vec<Column>,
    /// JSON objects, kept as text so that no number is rounded.
    pub rows: Vec<Box<RawValue>>,
}

/// Adds the rows of `batch`, with a value for each of `names`, until there are `limit`.
pub(super) fn add_rows(
    batch: &RecordBatch,
    names: &[&str],
    limit: usize,
    rows: &mut Vec<Box<RawValue>>,
) -> Result<()> {
    for row in 0..batch.num_rows().min(limit - rows.len()) {
        let member = |name: &&str| {
            let mut json = format!("{}:", serde_json::Value::from(*name));
            match batch.column_by_name(name) {
                Some(column) => render::json(column, row, &mut json),
                None => json.push_str("null"),
            }
            json
        };
        let members: Vec<_> = names.iter().map(member).collect();
        let object = format!("{{{}}}", members.join(","));
        rows.push(RawValue::from_string(object).map_err(Error::bug)?);
    }
    Ok(())
}

/// The table at `location`, or the plain one whose log is beside it.
pub async fn show(ports: &Ports, location: &str, limit: usize) -> Result<Shown> {
    let io = &ports.file_io();
    let found = Upstream::at(location, location.to_owned());
    let (format, log_root) = (Some(TableFormat::Parquet), default_work_folder(location));
    let plain = found.format.is_none().then(|| Upstream { format, log_root, ..found.clone() });
    for table in [found].iter().chain(&plain) {
        let table = table::at(io, table);
        if let Some(shown) = show_table(io, table.as_ref(), location, limit).await? {
            return Ok(shown);
        }
    }
    Err(Error::blocked(format!(
        "there is no table at {location}. Name a job, or the target of one that has loaded rows"
    )))
}

async fn show_table(
    io: &FileIo,
    table: &dyn Table,
    root: &str,
    limit: usize,
) -> Result<Option<Shown>> {
    let Some(table) = table.latest().await? else { return Ok(None) };
    table.check_readable()?;
    let fields = table.columns()?;
    let reader = TableReader::of(io, root, &table)?;
    let mut files: Vec<_> = table.files().cloned().collect();
    files.sort_by_key(|file| file.modification_time);

    let mut shown = Shown {
        version: table.version,
        data_files: files.len(),
        count: 0,
        columns: columns(&fields),
        rows: Vec::new(),
    };
    let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
    for file in files {
        // A file without statistics is read to its end, to count its rows.
        let count = file.stats().num_records;
        let mut batches = reader.rows(vec![file]);
        let mut read = 0;
        while (shown.rows.len() < limit || count.is_none())
            && let Some((_, batch)) = batches.try_next().await?
        {
            add_rows(&batch, &names, limit, &mut shown.rows)?;
            read += batch.num_rows() as u64;
        }
        shown.count += count.unwrap_or(read);
    }
    Ok(Some(shown))
}

impl Inspector {
    pub(crate) async fn show(&self, limit: usize) -> Result<Shown> {
        let shown = if self.settings.has_table() {
            show_table(&self.io, self.table.as_ref(), &self.settings.target, limit).await?
        } else {
            None
        };
        shown.ok_or_else(|| self.no_table())
    }

    /// The table's latest version, for a query.
    pub(crate) async fn relation(&self, query: &dyn Query) -> Result<Arc<dyn Relation>> {
        let table = if self.settings.has_table() { self.table.latest().await? } else { None };
        let table = table.ok_or_else(|| self.no_table())?;
        let view = View::of(&self.settings.name, &self.settings.target, &table)?;
        Ok(view.for_query(query).relation(&self.io))
    }

    pub(crate) async fn quarantined(&self, name: &str) -> Result<Arc<dyn Relation>> {
        self.loader.quarantined(name).await
    }

    fn no_table(&self) -> Error {
        if self.settings.is_family() {
            let name = &self.settings.name;
            return Error::config(format!(
                "{name:?} is a family; name one of its tables, as {name}.TABLE. `lakemark status \
                 {name} --all` lists them"
            ));
        }
        Error::blocked(format!(
            "there is no table at {} yet. It is made when `lakemark run {}` first loads rows",
            self.settings.target, self.settings.name
        ))
    }
}
