//! A batch of a database's rows, from the read to the manifest. At a deadline, a full load is saved
//! between two ranges of the primary key, and an upsert within its merge.

use std::mem;

use serde::{Deserialize, Serialize};

use super::{Extract, Reading, Stretch};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, OpenBatch, Prepared},
    config::{DatabaseSource, WriteMode},
    ingest::{Load, Tally, apply_write_mode, progress::Ending},
    ledger::Manifest,
    model::{BatchId, Reached},
    ports::{Bound, RowRange, SortKey, TableShape},
    rewrite::{AtDeadline, Merge},
};

/// Ranges double in length up to this many rows.
const MAX_RANGE_ROWS: u64 = 4 << 20;
/// A range that took a whole invocation is divided by this.
const SHRINKAGE: u64 = 8;

#[derive(Serialize, Deserialize)]
pub(super) struct Extraction {
    pub(super) mode: WriteMode,
    /// The batch whose source checkpoint the manifest's continues.
    pub(super) follows: BatchId,
    pub(super) primary_key: Vec<String>,
    pub(super) manifest: Manifest,
    pub(super) tally: Tally,
    /// What a full load has yet to read.
    pub(super) rest: Option<Rest>,
    pub(super) merge: Option<Merge>,
    /// Its run needs no further batch.
    pub(super) is_last: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Rest {
    /// The source's own primary key.
    columns: Vec<String>,
    from: Option<Bound>,
    range_rows: u64,
    ranges_read: usize,
}

fn key_columns(shape: &TableShape) -> Vec<String> {
    shape.primary_key.iter().map(|&column| shape.columns[column].name.clone()).collect()
}

impl Rest {
    /// `None` if the source has no key by which to divide it.
    pub(super) fn whole(source: &DatabaseSource, shape: &TableShape) -> Option<Self> {
        let (columns, range_rows) = (key_columns(shape), source.overlap_rows.max(1) * 2);
        (!columns.is_empty()).then_some(Self { columns, from: None, range_rows, ranges_read: 0 })
    }
}

impl Extraction {
    /// One that is to be its run's last, and has read nothing yet.
    pub(super) fn new(mode: WriteMode, primary_key: Vec<String>, basis: &Basis) -> Self {
        Self {
            mode,
            follows: basis.head.checkpointed_by.clone(),
            primary_key,
            manifest: basis.new_manifest(),
            tally: Tally::default(),
            rest: None,
            merge: None,
            is_last: true,
        }
    }

    /// Goes on from where an earlier owner of `batch` saved it, in a new snapshot.
    pub(super) async fn resume(
        load: &Load<'_>,
        source: &DatabaseSource,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Ending)> {
        let mut saved: Self = batch.saved().await?;
        saved.manifest.check_epoch(basis.epoch)?;
        batch.follow(&saved.follows);
        let load = Load { mode: saved.mode, ..Load::new(load.loader, load.run, load.deadline) };
        if saved.rest.is_none() {
            return saved.finish(&load, batch, AtDeadline::StopAfterProgress).await;
        }

        let loader = load.loader;
        let password = loader.password(source).await?;
        let session = loader.database.open(source, password, &loader.settings.read).await?;
        saved.read_rest(&load, batch, basis, Extract::of_everything(source, session)).await?;
        saved.finish(&load, batch, AtDeadline::Stop).await
    }

    /// Reads one range after another, until none is left or the deadline comes.
    pub(super) async fn read_rest(
        &mut self,
        load: &Load<'_>,
        batch: &OpenBatch<'_>,
        basis: &Basis,
        mut extract: Extract<'_>,
    ) -> Result<()> {
        let shape = extract.session.shape();
        if self.rest.as_ref().is_some_and(|rest| rest.columns != key_columns(shape)) {
            return Err(Error::conflict("the source's primary key has changed"));
        }
        let ascending = |&column: &usize| SortKey { column, descending: false };
        let keys: Vec<_> = shape.primary_key.iter().map(ascending).collect();

        let mut has_read = false;
        while let Some(rest) = &mut self.rest {
            let onward =
                RowRange { keys: keys.clone(), from: rest.from.clone(), ..RowRange::default() };
            let end = extract.session.key_at(&onward, rest.range_rows, false).await?;
            let range =
                RowRange { before: end.filter(|end| Some(end) != rest.from.as_ref()), ..onward };
            let end = range.before.clone();
            extract.reading = Reading::of(Stretch { range, is_tracked: false });

            let (manifest, tally) = (&mut self.manifest, &mut self.tally);
            match load.read_rows(batch, basis, &extract, rest.ranges_read, manifest, tally).await {
                Err(error) if error.is(ErrorKind::Stopped) && rest.range_rows > 1 => {
                    load.deadline.check_cancelled()?;
                    let shrinkage = if has_read { 1 } else { SHRINKAGE };
                    rest.range_rows = rest.range_rows.div_ceil(shrinkage);
                    return Ok(());
                }
                outcome => outcome?,
            }
            has_read = true;
            rest.ranges_read += 1;
            rest.range_rows = rest.range_rows.max(MAX_RANGE_ROWS.min(rest.range_rows * 2));
            rest.from = end;
            self.rest.take_if(|rest| rest.from.is_none());
        }
        Ok(())
    }

    /// Applies the write mode, or saves the batch if the deadline has come or comes meanwhile.
    pub(super) async fn finish(
        mut self,
        load: &Load<'_>,
        batch: &OpenBatch<'_>,
        at_deadline: AtDeadline,
    ) -> Result<(Prepared, Ending)> {
        let Self { mode, primary_key, manifest, merge, rest, .. } = &mut self;
        if rest.is_some()
            || apply_write_mode(batch, *mode, primary_key, manifest, merge, at_deadline).await?
                == Reached::Deadline
        {
            batch.save(&self).await?;
            return Ok((Prepared::HandOver, Ending::handed_over()));
        }

        let manifest = mem::take(&mut self.manifest);
        let is_empty = manifest.files.is_empty()
            && manifest.quarantined.is_empty()
            && manifest.removes.is_empty()
            && manifest.source_checkpoint.is_none();
        let ends_run = self.is_last && batch.status().run == *load.run;
        let ending = Ending { tally: self.tally, ends_run, ..Ending::default() };
        Ok((if is_empty { Prepared::Empty } else { manifest.into() }, ending))
    }
}
