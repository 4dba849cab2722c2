//! Giving a table the database's rows for the keys at which the two differ, in one commit.

use std::{pin::pin, sync::Arc};

use arrow::{
    array::{ArrayRef, StringArray},
    compute::filter_record_batch,
};
use futures::TryStreamExt;

use super::{
    compare::{Comparer, Comparison, MAX_MENDED},
    cursor::Cursor,
};
use crate::{
    Error, Result,
    commit::{Basis, OpenBatch, Prepared},
    ingest::{Load, Output},
    ledger::Manifest,
    model::rows::{SEQUENCE, with_columns},
    rewrite::Rewriter,
    write::Writer,
};

impl Load<'_> {
    /// Returns what differed. Loads of the table wait for it, or on a busy one it would never find
    /// the table as it had compared it.
    pub(crate) async fn mend(&self) -> Result<Comparison> {
        let attempt = async || {
            let basis = self.settled_basis().await?;
            let prepare = async |batch: &OpenBatch<'_>| {
                let head = batch.hold_head().await?;
                batch.follow(&head.checkpointed_by);
                let basis = Basis { head, ..basis.clone() };
                let mut comparer = Comparer::open(self, &basis, Some(&batch.id)).await?;
                let found = comparer.compare().await?;
                if comparer.differing.is_empty() {
                    return Ok((Prepared::Empty, found));
                }
                Ok((Box::pin(self.replace_rows(&mut comparer, &basis, batch)).await?.into(), found))
            };
            self.transact(&basis.head, prepare).await
        };
        self.loader.ledger.head().await?;
        self.loader.committer.until_committed(self.deadline, attempt).await
    }

    async fn replace_rows(
        &self,
        comparer: &mut Comparer<'_>,
        basis: &Basis,
        batch: &OpenBatch<'_>,
    ) -> Result<Manifest> {
        let (committer, settings) = (batch.committer, &self.loader.settings);
        if comparer.differing.len() > MAX_MENDED || comparer.has_repeated_key {
            let why = match comparer.has_repeated_key {
                true => "the database has several rows for a key that differs".to_owned(),
                false => format!("more than {MAX_MENDED} rows differ"),
            };
            let command = if settings.log().is_some() { "recopy" } else { "reset --force" };
            return Err(Error::blocked(format!(
                "nothing was mended, since {why}. Load the table anew with `lakemark {command} {}`",
                settings.name
            )));
        }

        let mut manifest = basis.new_manifest();
        let mut checkpoint = committer.manifests.source_checkpoint(&basis.head).await?;
        if let Some(overlap) = comparer.overlap.take()
            && let Some(cursor) = checkpoint.cursor::<Cursor>()?
        {
            checkpoint.cursor =
                serde_json::to_value(cursor.without_deleted(overlap)).map_err(Error::bug)?;
        }
        manifest.source_checkpoint = Some(checkpoint);
        if let Some(rewriter) = Rewriter::new(batch, &basis.head).await? {
            let goes = |rows: &_| comparer.differ(rows);
            let files = rewriter.table.files().cloned().collect();
            rewriter.take_out_where(&comparer.reader(), files, goes, &mut manifest).await?;
        }

        self.agree_on_source(&basis.source, &comparer.schema).await?;
        let mut output = Output::default();
        let fill = async |writer: &mut Writer<'_>| {
            let mut all = pin!(comparer.source_rows());
            while let Some((rows, schema)) = all.try_next().await? {
                batch.check()?;
                let mut rows = filter_record_batch(&rows, &comparer.differ(&rows)?.into())?;
                if schema.column(SEQUENCE).is_some() {
                    let ranks = StringArray::new_repeated(&comparer.sequence, rows.num_rows());
                    rows = with_columns(&rows, [(SEQUENCE, Arc::new(ranks) as ArrayRef)])?;
                }
                output.counts.rows += rows.num_rows() as u64;
                writer.follow(&schema)?;
                writer.write(rows).await?;
                output.made_schema = Some(schema);
            }
            self.agree_on_result(basis, &output).await
        };
        manifest.adds.extend(Writer::for_load(batch, settings.staging_root()).collect(fill).await?);
        output.count_in(&comparer.extract.source.key(), &mut manifest);
        Ok(manifest)
    }
}
