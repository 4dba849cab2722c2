//! Keeping the tombstone files few, small and in the order of their keys, so that a change reads
//! and rewrites only those near its own.

use std::mem;

use arrow::{array::RecordBatch, compute::filter_record_batch};
use futures::TryStreamExt;
use lakemark_formats::Schema;

use super::Columns;
use crate::{
    Result,
    commit::OpenBatch,
    ledger::SourceCheckpoint,
    model::DataFile,
    rewrite::{
        files::{FileRewrite, NoInserts},
        rewriter::mark_where,
    },
    write::{SortedRows, Sorter, Writer},
};

const FILE_BYTES: u64 = 1 << 20;
/// At this many, the small files are merged.
const MAX_SMALL_FILES: usize = 16;

/// A small file keeps its outdated tombstones until it is merged. It costs little to read, and a
/// rewind can go back to it for as long as it is in use.
pub(super) fn is_small(file: &DataFile) -> bool {
    file.size < FILE_BYTES / 2
}

pub(super) fn writer<'a>(batch: &'a OpenBatch<'a>, columns: &Columns) -> Writer<'a> {
    let (root, schema) = (batch.committer.settings.tombstone_root(), &columns.tombstones.schema);
    Writer::new(batch, root, schema.clone(), Vec::new()).with_file_bytes(FILE_BYTES)
}

/// Merges the small ones of `files` if they are many, keeping the latest tombstone of each key.
pub(super) async fn merge_small(
    batch: &OpenBatch<'_>,
    columns: &Columns,
    files: &mut Vec<DataFile>,
) -> Result<()> {
    if files.iter().filter(|file| is_small(file)).count() <= MAX_SMALL_FILES {
        return Ok(());
    }
    let (small, large) = mem::take(files).into_iter().partition(is_small);
    let mut sorter = Sorter::new(&batch.committer.io, columns.leading_order());
    let mut unsorted = columns.tombstones.rows(small);
    while let Some((_, rows)) = unsorted.try_next().await? {
        sorter.push(rows).await?;
    }

    let mut sorted = sorter.finish().await?.scan(None);
    let fill = async |writer: &mut Writer<'_>| {
        while let Some(SortedRows { rows, is_last_of_key }) = sorted.try_next().await? {
            writer.write(filter_record_batch(&rows, &is_last_of_key.into())?).await?;
        }
        Ok(())
    };
    *files = [large, writer(batch, columns).collect(fill).await?].concat();
    Ok(())
}

/// The tombstone files of `checkpoint` without the tombstones for which `goes` says so. `None` if
/// there are no such.
pub(in crate::rewrite) async fn tombstones_without(
    batch: &OpenBatch<'_>,
    schema: &Schema,
    checkpoint: &SourceCheckpoint,
    goes: impl Fn(&RecordBatch) -> Result<Vec<bool>>,
) -> Result<Option<Vec<DataFile>>> {
    if checkpoint.tombstones.is_empty() {
        return Ok(None);
    }
    let settings = &batch.committer.settings;
    // The first release did not record the key.
    let key =
        if checkpoint.key.is_empty() { &settings.changes.primary_key } else { &checkpoint.key };
    let columns = Columns::new(batch.committer, schema, key)?;
    let marked = mark_where(
        &columns.tombstones,
        &settings.tombstone_root(),
        checkpoint.tombstones.clone(),
        goes,
    )
    .await?;
    let (kept, marked): (Vec<_>, Vec<_>) = marked.into_iter().partition(|it| it.goes.is_empty());
    if marked.is_empty() {
        return Ok(None);
    }
    let rewrite = FileRewrite::new(batch, columns.tombstones.clone(), writer(batch, &columns), &[]);
    let rewritten = rewrite.run(marked, &mut NoInserts, || false).await?;
    Ok(Some(kept.into_iter().map(|it| it.place.file).chain(rewritten.adds).collect()))
}
