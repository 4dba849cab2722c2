//! Taking the rows with some values out of the table and its tombstones, for good.

use std::{collections::BTreeMap, sync::Mutex};

use arrow::{array::RecordBatch, compute::filter_record_batch};
use futures::TryStreamExt;
use lakemark_formats::{RESCUED, SOURCE_FILE, Schema};
use serde::{Deserialize, Serialize};

use super::Bin;
use crate::{
    Result,
    commit::{Committer, OpenBatch},
    config::WriteMode,
    ledger::{Erasure, Head, Manifest, SourceCheckpoint},
    model::{DataFile, lock},
    rewrite::{Rewriter, rewriter::mark_where, upsert::tombstones_without},
    shape::Erasures,
    table::{Snapshot, TableReader},
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Erase {
    pub(crate) id: String,
    /// The job's, with this one.
    pub(crate) erasures: Erasures,
}

impl Erase {
    fn goes(&self, rows: &RecordBatch, schema: &Schema) -> Result<Vec<bool>> {
        let mut goes = vec![false; rows.num_rows()];
        for found in [self.erasures.find(rows, schema)?, self.erasures.find_keys(rows, schema)?]
            .into_iter()
            .flatten()
        {
            goes.iter_mut().zip(found.values()).for_each(|(goes, is_found)| *goes |= is_found);
        }
        Ok(goes)
    }

    /// A reader of only what tells whether a row goes, and where it came from.
    fn narrow(&self, reader: &TableReader, schema: &Schema, key: &[String]) -> TableReader {
        let paths = self.erasures.paths().chain(key).filter_map(|path| schema.find(path));
        let mut columns: Vec<_> = paths.map(|(path, _)| path.column).collect();
        columns.sort();
        columns.dedup();
        reader.only(&[columns, [RESCUED, SOURCE_FILE].map(str::to_owned).into()].concat())
    }

    pub(super) async fn rewrite(
        &mut self,
        rewriter: &Rewriter<'_>,
        schema: &Schema,
        files: Vec<DataFile>,
    ) -> Result<Bin> {
        let settings = &rewriter.batch.committer.settings;
        let key = &settings.changes.primary_key;
        let (reader, erased) = (self.narrow(&rewriter.reader, schema, key), Mutex::new(Vec::new()));
        let goes = |rows: &RecordBatch| {
            let goes = self.goes(rows, schema)?;
            if settings.write_mode == WriteMode::Upsert && goes.contains(&true) {
                lock(&erased).push(filter_record_batch(rows, &goes.clone().into())?);
            }
            Ok(goes)
        };
        let marked = mark_where(&reader, &settings.target, files, goes).await?;
        for rows in lock(&erased).iter() {
            self.erasures.add_keys(key, rows, schema)?;
        }
        // A row that another engine has deleted is still in its file.
        let (kept, marked): (Vec<_>, _) = marked
            .into_iter()
            .partition(|it| it.goes.is_empty() && it.place.file.deletes.is_none());
        let mut swap = Manifest::default();
        rewriter.take_out_marked(marked, &mut swap).await?;
        let Manifest { adds, removes, removed_rows, .. } = swap;
        let kept = kept.into_iter().map(|it| it.place.file).collect();
        Ok(Bin { kept, removes, adds, removed_rows, ..Bin::default() })
    }

    /// The rows that [`Self::rewrite`] would take out, by source file.
    pub(crate) async fn try_out(
        &self,
        committer: &Committer,
        table: &Snapshot,
    ) -> Result<BTreeMap<String, u64>> {
        let schema = committer.current_schema().await?.schema;
        let reader = TableReader::of(&committer.io, &committer.settings.target, table)?;
        let mut batches = self
            .narrow(&reader, &schema, &committer.settings.changes.primary_key)
            .rows(table.files().cloned().collect());
        let mut counts = BTreeMap::new();
        while let Some((_, rows)) = batches.try_next().await? {
            let files = TableReader::source_files(&rows)?.zip(self.goes(&rows, &schema)?);
            files
                .filter(|(_, goes)| *goes)
                .for_each(|(file, _)| *counts.entry(file.to_owned()).or_default() += 1);
        }
        Ok(counts)
    }

    pub(super) async fn finish(
        &self,
        batch: &OpenBatch<'_>,
        head: &Head,
        schema: &Schema,
        table: Option<&Snapshot>,
        manifest: &mut Manifest,
    ) -> Result<()> {
        let committer = batch.committer;
        let checkpoint = committer.manifests.source_checkpoint(head).await?;
        if let Some(tombstones) =
            tombstones_without(batch, schema, &checkpoint, |rows| self.goes(rows, schema)).await?
        {
            batch.follow(&head.checkpointed_by);
            manifest.source_checkpoint = Some(SourceCheckpoint { tombstones, ..checkpoint });
        }

        // A repetition finds no rows, and must still tell where they came from.
        let mut erasures = self.erasures.clone();
        if erasures.last.0 != self.id {
            erasures.last = (self.id.clone(), BTreeMap::new());
        }
        for (file, rows) in manifest.removed_rows.values().flatten() {
            *erasures.last.1.entry(file.clone()).or_default() += rows;
        }
        erasures.version = table.map_or(0, |table| table.version + 1);
        let file = format!("{:020}-{}.json", head.sequence, batch.owner);
        committer.manifests.write_work_json(&committer.erasures_location(&file), &erasures).await?;
        manifest.erasure = Some(Erasure { id: self.id.clone(), file });
        Ok(())
    }
}
