//! Rewriting a table's data files without the rows of some origins.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use lakemark_formats::{BATCH, SOURCE_FILE};

use super::{
    Found, Origins, file_bytes,
    files::{FileRewrite, Marked, NoInserts},
    row_set::RowSet,
};
use crate::{
    Result,
    commit::OpenBatch,
    ledger::{Head, Manifest},
    model::DataFile,
    table::{Located, Snapshot, TableReader},
    write::Writer,
};

/// A snapshot of the table, and the open batch that prepares a swap of its files.
pub(crate) struct Rewriter<'a> {
    pub(crate) batch: &'a OpenBatch<'a>,
    pub(crate) table: Arc<Snapshot>,
    pub(crate) reader: TableReader,
}

impl<'a> Rewriter<'a> {
    /// `None` if there is no table yet.
    pub(crate) async fn new(batch: &'a OpenBatch<'a>, head: &Head) -> Result<Option<Self>> {
        let committer = batch.committer;
        let Some(table) = committer.checked_table(head).await? else { return Ok(None) };
        let reader =
            TableReader::of(&committer.io, &committer.settings.target, &table)?.for_rewriting();
        Ok(Some(Self { batch, table, reader }))
    }

    /// A writer of files with the table's columns, partitions and size of files.
    pub(crate) fn writer(&self) -> Writer<'a> {
        let settings = &self.batch.committer.settings;
        let (schema, partition_by) =
            (self.reader.schema.clone(), self.table.partition_columns().to_vec());
        Writer::new(self.batch, settings.staging_root(), schema, partition_by)
            .with_file_bytes(file_bytes(settings, self.table.files()))
    }

    /// Makes `manifest` remove the rows of `origins`, which are where `found` says.
    pub(crate) async fn take_out(
        &self,
        found: Found,
        origins: &Origins,
        manifest: &mut Manifest,
    ) -> Result<()> {
        if !found.rows.is_empty() {
            self.table.check_removable()?;
        }

        let root = &self.batch.committer.settings.target;
        let marks = mark(&self.reader, &found.mixed, origins).await?;
        let marked = found.mixed.iter().zip(marks).map(|(file, goes)| Marked {
            place: Located { root: root.clone(), file: file.clone() },
            goes,
        });
        let rewrite = FileRewrite::new(self.batch, self.reader.clone(), self.writer(), &[]);
        let rewritten = rewrite.run(marked.collect(), &mut NoInserts, || false).await?;

        manifest.adds.extend(rewritten.adds);
        manifest.removes.extend(found.whole.into_iter().chain(found.mixed));
        manifest.count_removed(found.rows);
        Ok(())
    }

    /// Makes `manifest` remove the rows of `files` for which `goes` says so, as `reader` gives them.
    pub(crate) async fn take_out_where(
        &self,
        reader: &TableReader,
        files: Vec<DataFile>,
        goes: impl Fn(&RecordBatch) -> Result<Vec<bool>>,
        manifest: &mut Manifest,
    ) -> Result<()> {
        let marked = mark_where(reader, &self.batch.committer.settings.target, files, goes).await?;
        self.take_out_marked(
            marked.into_iter().filter(|it| !it.goes.is_empty()).collect(),
            manifest,
        )
        .await
    }

    pub(super) async fn take_out_marked(
        &self,
        marked: Vec<Marked>,
        manifest: &mut Manifest,
    ) -> Result<()> {
        if !marked.is_empty() {
            self.table.check_removable()?;
        }
        let rewrite = FileRewrite::new(self.batch, self.reader.clone(), self.writer(), &[]);
        let rewritten = rewrite.run(marked, &mut NoInserts, || false).await?;
        manifest.adds.extend(rewritten.adds);
        manifest.removes.extend(rewritten.removes.into_iter().map(|place| place.file));
        manifest.count_removed(rewritten.removed_rows);
        Ok(())
    }
}

/// The rows of `origins` in each of `files`. Tombstones have no `_batch`, which counts as empty.
pub(super) async fn mark(
    reader: &TableReader,
    files: &[DataFile],
    origins: &Origins,
) -> Result<Vec<RowSet>> {
    let mut marks = vec![(RowSet::default(), 0); files.len()];
    let mut batches = reader.only(&[BATCH, SOURCE_FILE]).rows(files.to_vec());
    while let Some((index, rows)) = batches.try_next().await? {
        let (goes, next_row) = &mut marks[index];
        let see = |(batch, file)| {
            if origins.has(batch, file) {
                goes.insert(*next_row);
            }
            *next_row += 1;
        };
        match origins {
            Origins::Files(_) => {
                TableReader::source_files(&rows)?.map(|key| ("", key)).for_each(see)
            }
            _ => TableReader::origins(&rows)?.for_each(see),
        }
    }
    Ok(marks.into_iter().map(|(goes, _)| goes).collect())
}

/// Each of `files`, which are in `root`, with the rows for which `goes` says so.
pub(super) async fn mark_where(
    reader: &TableReader,
    root: &str,
    files: Vec<DataFile>,
    goes: impl Fn(&RecordBatch) -> Result<Vec<bool>>,
) -> Result<Vec<Marked>> {
    let mut marks = vec![(RowSet::default(), 0); files.len()];
    let mut batches = reader.rows(files.clone());
    while let Some((index, rows)) = batches.try_next().await? {
        let (marked, next_row) = &mut marks[index];
        let numbered = (*next_row..).zip(goes(&rows)?);
        numbered.filter(|(_, goes)| *goes).for_each(|(row, _)| marked.insert(row));
        *next_row += rows.num_rows() as u64;
    }
    let marked =
        |(file, (goes, _))| Marked { place: Located { root: root.to_owned(), file }, goes };
    Ok(files.into_iter().zip(marks).map(marked).collect())
}
