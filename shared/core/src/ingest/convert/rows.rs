//! Getting one file's rows to the batch's writer, under a schema that every worker agrees on.
//!
//! A file may still turn out bad at its last line, so its rows join the others' only after that. A
//! small file's wait in memory, and a large one's in a writer of their own.

use std::sync::Arc;

use bytes::Bytes;
use lakemark_formats::SourceFile;

use super::{Conversion, Converted};
use crate::{
    Result,
    config::{WriteMode, is_dms_full_load},
    ingest::{
        output_root,
        progress::Part,
        sequence_prefix,
        sink::{Sequence, Sink},
        stream::{DecodePipeline, FileProgress, Halt, Phase},
        whole::Whole,
    },
    model::{Race, rows::SEQUENCE},
    write::Writer,
};

impl<'a> Conversion<'a> {
    pub(super) fn pipeline(&self, part: &Part, file: Arc<SourceFile>) -> DecodePipeline<'a> {
        DecodePipeline {
            batch: self.batch,
            shaper: self.shaper.clone(),
            file,
            sink: Sink::new(self.batch, &part.claim.key, self.sequence_of(part)),
        }
    }

    fn sequence_of(&self, part: &Part) -> Sequence {
        let changes = &self.batch.committer.settings.changes;
        if changes.dms_full_load.is_some() {
            // The full load sorts first, and then the change files by name.
            let stage = if is_dms_full_load(&part.location) { 0 } else { 1 };
            let name = part.location.rsplit('/').next().unwrap_or_default();
            return Sequence::After(format!("{stage}.{name}."));
        }

        // A job that is ordered by its source's own sequence keeps that.
        let has_own = changes.order_by.as_deref() == Some(SEQUENCE);
        if self.progress.mode != WriteMode::Upsert || has_own {
            Sequence::None
        } else if self.loader.settings.follows() {
            Sequence::AfterKey(format!(" {:06}.", self.progress.next))
        } else {
            Sequence::After(sequence_prefix(self.sequence, self.progress.next))
        }
    }

    /// Writes a file that was converted ahead. `None` if it is not small after all.
    pub(super) async fn small(
        &mut self,
        pipeline: &mut DecodePipeline<'a>,
        mut whole: Option<Result<Whole>>,
        bytes: Option<&Bytes>,
    ) -> Result<Option<Converted>> {
        let Some(bytes) = bytes else { return Ok(None) };
        let mut is_current = false;
        while let Some(attempt) = whole.take() {
            let judged = attempt.and_then(|whole| {
                whole.findings.verdict(&pipeline.file.options)?;
                Ok(whole)
            });
            match judged {
                Err(error) if is_current => return Err(error),
                Ok(whole) if whole.description.leans_on_table && whole.base != self.schema => {
                    is_current = true
                }
                Ok(whole) if self.agree(&whole.base, &whole.schema).await? == Race::Won => {
                    return self.write_whole(pipeline, whole).await.map(Some);
                }
                // It was converted before its predecessors had added their columns.
                _ => is_current = true,
            }
            whole = self.convert_again(pipeline, bytes.clone()).await.transpose();
        }
        Ok(None)
    }

    async fn convert_again(
        &mut self,
        pipeline: &DecodePipeline<'a>,
        bytes: Bytes,
    ) -> Result<Option<Whole>> {
        self.growth.base = self.schema.clone();
        let io = &self.batch.committer.io;
        let file = pipeline.file.clone();
        let schema = self.schema.clone();
        let shaper = self.shaper.clone();
        let key = pipeline.sink.key.clone();
        let limit = io.tuning.small_file_bytes;
        io.compute.run(move || Whole::convert(file, bytes, schema, &shaper, &key, limit)).await
    }

    async fn write_whole(
        &mut self,
        pipeline: &mut DecodePipeline<'a>,
        whole: Whole,
    ) -> Result<Converted> {
        let mut file_progress = FileProgress::new(self.schema.clone());
        self.agree_on_result(whole.shaped.first().and_then(|shaped| shaped.schema.as_ref()))
            .await?;
        for shaped in whole.shaped {
            let schemas = [&self.schema, &self.table_schema];
            pipeline
                .sink
                .write(shaped, schemas, &mut file_progress.output, &mut self.writer)
                .await?;
        }

        file_progress.output.findings = whole.findings;
        file_progress.describe(whole.description, &pipeline.file.options);
        Ok(Converted { file_progress, hash: whole.hash })
    }

    /// Streams a file, from its saved position if it has one. `None` if the deadline came first.
    pub(super) async fn large(
        &mut self,
        pipeline: &mut DecodePipeline<'a>,
        part: &Part,
        bytes: Option<Bytes>,
    ) -> Result<Option<Converted>> {
        let root = output_root(&self.batch.committer.settings, self.progress.mode);
        let mut writer = Writer::tentative(self.batch, root);
        let outcome = self.stream(pipeline, part, bytes, &mut writer).await;
        if outcome.is_err() {
            writer.abort().await;
        }
        outcome
    }

    async fn stream(
        &mut self,
        pipeline: &mut DecodePipeline<'a>,
        part: &Part,
        bytes: Option<Bytes>,
        writer: &mut Writer<'a>,
    ) -> Result<Option<Converted>> {
        let mut file_progress = self
            .progress
            .file_progress
            .take()
            .unwrap_or_else(|| FileProgress::new(self.schema.clone()));
        let began = (file_progress.phase, file_progress.position);
        let pinned = self.pinned(part);
        let input = pinned.open(bytes, file_progress.hash).await?;

        loop {
            if pipeline.file(&input, &mut file_progress, writer).await? == Halt::OutOfTime {
                pipeline.sink.flush(&mut file_progress.output).await?;
                file_progress.files.extend(writer.finish().await?);
                let has_stalled = began == (file_progress.phase, file_progress.position);
                self.progress.stalls = if has_stalled { self.progress.stalls + 1 } else { 0 };
                self.progress.file_progress = Some(file_progress);
                return Ok(None);
            }

            file_progress.output.findings.verdict(&pipeline.file.options)?;
            if self.agree(&file_progress.base, &file_progress.schema).await? == Race::Won {
                break;
            }
            writer.abort().await;
            pipeline.sink.clear();
            file_progress.restart(self.schema.clone(), Phase::Guessing);
        }

        self.agree_on_result(file_progress.output.made_schema.as_ref()).await?;

        // Nothing may fail for this file's sake once its rows are among the others'.
        let hash = if self.progress.scope.is_some() {
            pinned.finish_hash(input.hash()).await?
        } else {
            String::new()
        };
        self.writer.absorb(writer, &self.table_schema).await?;
        self.progress.manifest.adds.append(&mut file_progress.files);
        Ok(Some(Converted { file_progress, hash }))
    }
}
