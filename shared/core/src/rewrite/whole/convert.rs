//! Putting every row of some data files through a function.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use futures::TryStreamExt;
use lakemark_formats::Moved;

use super::{Bin, Counts};
use crate::{
    Deadline, Result,
    commit::Committer,
    model::DataFile,
    rewrite::{Rewriter, file_bytes},
    table::TableReader,
    write::Writer,
};

/// Makes new rows of stored ones, and counts the values that it moves.
pub(crate) type Convert = Arc<dyn Fn(RecordBatch, &mut Moved) -> Result<RecordBatch> + Send + Sync>;

/// Calls `take` with the converted rows of `files`, in their order.
pub(crate) async fn each_converted(
    committer: &Committer,
    (reader, files): (&TableReader, Vec<DataFile>),
    convert: &Convert,
    deadline: &Deadline,
    mut take: impl AsyncFnMut(RecordBatch) -> Result<()>,
) -> Result<Counts> {
    let compute = &committer.io.compute;
    let start = |(_, rows): (usize, RecordBatch)| {
        let (convert, mut moved) = (convert.clone(), Moved::default());
        compute.run(move || Ok((convert(rows, &mut moved)?, moved)))
    };
    let mut converted = reader.rows(files).map_ok(start).try_buffered(compute.width());
    let mut counts = Counts::default();
    while let Some((rows, moved)) = converted.try_next().await? {
        deadline.check_cancelled()?;
        counts.add(&Counts { rows: rows.num_rows() as u64, moved });
        take(rows).await?;
    }
    Ok(counts)
}

impl Rewriter<'_> {
    /// Replaces `files` with their converted rows, under another schema or other partitions.
    pub(super) async fn convert(
        &self,
        (reader, files): (&TableReader, Vec<DataFile>),
        convert: &Convert,
        (schema, partition_by): (SchemaRef, Vec<String>),
    ) -> Result<Bin> {
        let (batch, committer) = (self.batch, self.batch.committer);
        let writer = Writer::new(batch, committer.settings.staging_root(), schema, partition_by)
            .with_file_bytes(file_bytes(&committer.settings, self.table.files()));
        let mut counts = Counts::default();
        let fill = async |writer: &mut Writer<'_>| {
            let write = async |rows| {
                batch.check()?;
                writer.write(rows).await
            };
            counts =
                each_converted(committer, (reader, files.clone()), convert, batch.deadline, write)
                    .await?;
            Ok(())
        };
        let adds = writer.collect(fill).await?;
        Ok(Bin { removes: files, adds, counts, ..Bin::default() })
    }
}
