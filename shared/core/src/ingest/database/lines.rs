//! Writing a database's rows to data files, however they were chosen.

use std::{future::ready, sync::Arc};

use bytes::Bytes;
use futures::{TryStreamExt, stream::LocalBoxStream};
use lakemark_formats::{Chunk, Schema, Shape, SourceFile, Type};

use crate::{
    Error, Result,
    commit::{Basis, OpenBatch},
    config::{DatabaseSource, Rows},
    ingest::{
        Load, Tally,
        account::lost_schema_race,
        output_root,
        sink::{Sequence, Sink},
        stream::{DecodePipeline, FileProgress, Halt},
    },
    ledger::Manifest,
    ports::TableShape,
    write::Writer,
};

pub(super) type LineColumns = Arc<[(String, Type)]>;

pub(super) struct Lines<'a> {
    pub(super) source: &'a DatabaseSource,
    pub(super) file: Arc<SourceFile>,
    pub(super) chunks: LocalBoxStream<'a, Result<Chunk>>,
    pub(super) sequence: Sequence,
}

pub(super) fn columns_of(shape: &TableShape) -> LineColumns {
    shape.columns.iter().map(|column| (column.name.clone(), column.ty.clone())).collect()
}

/// `base` with the columns that rows of this `shape` bring, although there may be none.
pub(super) fn schema_for(
    base: &Schema,
    shape: &TableShape,
    file: &Arc<SourceFile>,
) -> Result<Schema> {
    let mut seen = Shape::default();
    Chunk::of_lines(file.clone(), columns_of(shape), Bytes::new()).observe(&mut seen)?;
    Ok(base.extended(&seen, &file.options)?)
}

impl DatabaseSource {
    /// The `_source_file` of its rows.
    pub(super) fn key(&self) -> String {
        match &self.rows {
            Rows::Table(table) => format!("{}/{table}", self.url),
            Rows::Query(_) => self.url.clone(),
        }
    }
}

impl Load<'_> {
    /// Writes `lines` to data files, and enters them in `manifest`.
    pub(super) async fn write_lines(
        &self,
        batch: &OpenBatch<'_>,
        basis: &Basis,
        Lines { source, file, chunks, sequence }: Lines<'_>,
        manifest: &mut Manifest,
        tally: &mut Tally,
    ) -> Result<()> {
        let (loader, key) = (self.loader, source.key());
        let chunks = chunks.try_filter(|chunk| ready(chunk.size() > 0));
        let lookups = loader.latest_lookups(manifest).await?;
        let mut pipeline = DecodePipeline {
            batch,
            shaper: Arc::new(
                loader.shaper(&batch.id, Some(&basis.head), &basis.schema, &lookups).await?,
            ),
            file: file.clone(),
            sink: Sink::new(batch, &key, sequence),
        };

        let mut file_progress = FileProgress::new(basis.source.clone());
        let mut warnings = Vec::new();
        let fill = async |writer: &mut Writer<'_>| {
            if pipeline.decode(chunks, &mut file_progress, writer).await? != Halt::Ended {
                self.deadline.check(&loader.runtime)?;
                return Err(Error::bug("a typed source refuted its own types"));
            }
            let verdict = file_progress.output.findings.verdict(&file.options);
            warnings = verdict.map_err(|bad| Error::from(bad).about(&key))?;
            pipeline.sink.flush(&mut file_progress.output).await?;
            self.agree_on_source(&file_progress.base, &file_progress.schema).await?;
            self.agree_on_result(basis, &file_progress.output).await
        };
        let writer = Writer::for_load(batch, output_root(&loader.settings, self.mode));
        manifest.adds.extend(writer.collect(fill).await?);
        self.account_for(batch, &key, file_progress.output, warnings, manifest, tally).await;
        Ok(())
    }

    /// Adds the columns that `grown` has beyond `base` to what the job's source is decoded under.
    pub(super) async fn agree_on_source(&self, base: &Schema, grown: &Schema) -> Result<()> {
        if grown == base {
            return Ok(());
        }
        let agreed = self.loader.committer.grow_source_schema(grown, self.run).await?;
        agreed.covers(grown).then_some(()).ok_or_else(lost_schema_race)
    }
}
