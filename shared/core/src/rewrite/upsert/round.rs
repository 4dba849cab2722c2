//! One invocation's work on a merge.

use std::{collections::BTreeSet, mem, sync::Arc};

use super::{
    AtDeadline, Columns, Merge, Round,
    changes::Changes,
    search::{Search, Stored},
    tombstones,
    winners::Winners,
};
use crate::{
    Result,
    commit::OpenBatch,
    model::{DataFile, Reached, add_counts},
    rewrite::{
        Lineage, Origins, file_bytes,
        files::{FileRewrite, Marked, NoInserts, Rewritten},
        rewriter::mark,
    },
    table::{Located, Snapshot},
    write::Writer,
};

/// Under a deadline, a round sorts about this much Parquet at most, which a function's `/tmp` holds.
const ROUND_BYTES: u64 = 384 << 20;

pub(super) struct Upsert<'a> {
    batch: &'a OpenBatch<'a>,
    columns: &'a Columns,
    table: Option<Arc<Snapshot>>,
    changes: &'a [DataFile],
    file_bytes: u64,
    at_deadline: AtDeadline,
}

impl<'a> Upsert<'a> {
    pub(super) fn new(
        batch: &'a OpenBatch<'a>,
        columns: &'a Columns,
        table: Option<Arc<Snapshot>>,
        changes: &'a [DataFile],
        at_deadline: AtDeadline,
    ) -> Self {
        let live = table.iter().flat_map(|table| table.files());
        let file_bytes = file_bytes(&batch.committer.settings, live.chain(changes));
        Self { batch, columns, table, changes, file_bytes, at_deadline }
    }

    /// Marks the rows and tombstones that came from the source files `keys`, before any change is
    /// compared with them.
    pub(super) async fn retract(&self, merge: &mut Merge, keys: BTreeSet<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let origins = Origins::Files(keys);
        let mut with_rows = Vec::new();
        if let Some(table) = &self.table {
            let found = Lineage::of(self.batch.committer).find_rows(table, &origins).await?;
            with_rows = [found.whole, found.mixed].concat();
        }
        let suspects = merge.tombstones.iter().filter(|file| origins.may_be_in(file)).cloned();
        for (reader, files) in
            [(&self.columns.table, with_rows), (&self.columns.tombstones, suspects.collect())]
        {
            let marks = files.iter().zip(mark(reader, &files, &origins).await?);
            let marks = marks.filter(|(_, rows)| !rows.is_empty());
            merge.displaced.extend(marks.map(|(file, rows)| (file.path.clone(), rows)));
        }
        Ok(())
    }

    pub(super) async fn run(&mut self, merge: &mut Merge) -> Result<Reached> {
        loop {
            let Some(changes) = self.sort(merge).await? else { return Ok(Reached::Deadline) };
            if merge.round.searched.is_some() {
                let search = Search { batch: self.batch, columns: self.columns, changes: &changes };
                Box::pin(search.run(self.stored_files(merge), merge, || self.is_late())).await?;
                if self.is_late() {
                    return Ok(Reached::Deadline);
                }
            }
            if Box::pin(self.write(&changes, merge)).await? == Reached::Deadline {
                return Ok(Reached::Deadline);
            }
            Box::pin(self.rewrite_tombstones(merge)).await?;

            merge.merged += mem::take(&mut merge.round).files.unwrap_or_default();
            if merge.merged >= self.changes.len() {
                return Ok(Reached::End);
            }
            if self.at_deadline == AtDeadline::StopAfterProgress {
                self.at_deadline = AtDeadline::Stop;
            }
        }
    }

    fn is_late(&self) -> bool {
        self.at_deadline != AtDeadline::GoOn
            && self.batch.deadline.is_reached(&self.batch.committer.runtime)
    }

    /// The round's changes, or `None` if they are better left to the next invocation.
    ///
    /// Every invocation that works on a round sorts them again, so a round takes no more than a
    /// fresh invocation sorts in half its time.
    async fn sort(&self, merge: &mut Merge) -> Result<Option<Changes>> {
        let (batch, runtime) = (self.batch, &self.batch.committer.runtime);
        let files = self.changes.get(merge.merged..).unwrap_or_default();
        if let Some(count) = merge.round.files {
            let files = &files[..count.min(files.len())];
            return Ok(Some(Changes::sort(batch, self.columns, files, |_| false).await?.0));
        }

        let limit = match self.at_deadline {
            AtDeadline::StopAfterProgress => batch.deadline.halfway(runtime),
            AtDeadline::Stop if self.is_late() => return Ok(None),
            _ => batch.deadline.clone(),
        };
        let is_limited = self.at_deadline != AtDeadline::GoOn && batch.deadline.is_set();
        let is_enough = |count: usize| {
            let bytes: u64 = files[..count].iter().map(|file| file.size).sum();
            is_limited && (bytes >= ROUND_BYTES || limit.is_reached(runtime))
        };
        let (changes, count) = Changes::sort(batch, self.columns, files, is_enough).await?;
        if self.at_deadline == AtDeadline::Stop && self.is_late() {
            return Ok(None);
        }
        merge.round = Round { files: Some(count), searched: Some(0), ..Round::default() };
        Ok(Some(changes))
    }

    /// The table as the merge has made it so far.
    fn live_files(&self, merge: &Merge) -> Vec<Located> {
        let settings = &self.batch.committer.settings;
        let removed: BTreeSet<_> = merge.removes.iter().map(|file| &file.path).collect();
        let earlier = self.table.iter().flat_map(|table| table.files());
        let earlier = earlier.filter(|file| !removed.contains(&file.path));
        let mut files = located(&settings.target, earlier);
        files.extend(located(&settings.staging_root(), &merge.adds));
        files
    }

    fn tombstone_files(&self, merge: &Merge) -> Vec<Located> {
        located(&self.batch.committer.settings.tombstone_root(), &merge.tombstones)
    }

    fn stored_files(&self, merge: &Merge) -> Vec<Stored> {
        let of = |files: Vec<Located>, is_tombstones| {
            files.into_iter().map(move |place| Stored { place, is_tombstones })
        };
        of(self.tombstone_files(merge), true).chain(of(self.live_files(merge), false)).collect()
    }

    fn writer(&self) -> Writer<'a> {
        let Columns { table, partition_by, .. } = self.columns;
        let root = self.batch.committer.settings.staging_root();
        Writer::new(self.batch, root, table.schema.clone(), partition_by.clone())
            .with_file_bytes(self.file_bytes)
    }

    /// Rewrites the data files that lose rows, and writes the changes that win.
    async fn write(&self, changes: &Changes, merge: &mut Merge) -> Result<Reached> {
        let marked = merge.take_marked(self.live_files(merge));
        if let Some(table) = &self.table
            && marked.iter().any(|marked| table.is_live(&marked.place.file))
        {
            table.check_removable()?;
        }

        let (batch, columns) = (self.batch, self.columns);
        let reader = columns.table.clone().for_rewriting();
        let rewrite = FileRewrite::new(batch, reader, self.writer(), &columns.order.key);
        let writers = [self.writer(), tombstones::writer(batch, columns)];
        let mut winners = Winners::new(batch, columns, changes, &mut merge.round, writers);
        let work = async {
            let mut rewritten = rewrite.run(marked, &mut winners, || self.is_late()).await?;
            let reached = if rewritten.left.is_empty() {
                winners.write_rest(|| self.is_late()).await?
            } else {
                winners.write_waiting().await?;
                Reached::Deadline
            };
            rewritten.adds.extend(winners.rows.finish().await?);
            Ok((rewritten, winners.tombstones.finish().await?, reached))
        };
        let outcome: Result<_> = work.await;
        if outcome.is_err() {
            winners.rows.abort().await;
            winners.tombstones.abort().await;
        }

        let ((rewritten, tombstones, reached), dropped) = (outcome?, winners.dropped);
        merge.has_outranked |= !dropped.is_empty();
        add_counts(&mut merge.removed_rows, dropped);
        merge.tombstones.extend(tombstones);
        merge.record(rewritten);
        Ok(reached)
    }

    async fn rewrite_tombstones(&self, merge: &mut Merge) -> Result<()> {
        let (batch, columns) = (self.batch, self.columns);
        let marked = merge.take_marked(self.tombstone_files(merge));
        let (reader, writer) = (columns.tombstones.clone(), tombstones::writer(batch, columns));
        let rewrite = FileRewrite::new(batch, reader, writer, &columns.leading_order().key);
        let Rewritten { adds, removes, .. } = rewrite.run(marked, &mut NoInserts, || false).await?;

        let removed: BTreeSet<_> = removes.into_iter().map(|place| place.file.path).collect();
        merge.tombstones.retain(|file| !removed.contains(&file.path));
        merge.tombstones.extend(adds);
        tombstones::merge_small(batch, columns, &mut merge.tombstones).await
    }
}

fn located<'a>(root: &str, files: impl IntoIterator<Item = &'a DataFile>) -> Vec<Located> {
    files.into_iter().map(|file| Located { root: root.to_owned(), file: file.clone() }).collect()
}

impl Merge {
    /// Those of `files` that have rows to be taken out.
    fn take_marked(&mut self, files: Vec<Located>) -> Vec<Marked> {
        let marked =
            |place: Located| Some(Marked { goes: self.displaced.remove(&place.file.path)?, place });
        files.into_iter().filter_map(marked).collect()
    }

    fn record(&mut self, rewritten: Rewritten) {
        let Rewritten { adds, removes, removed_rows, left } = rewritten;
        // A file that an earlier round added has never been in the table.
        let own: BTreeSet<_> = self.adds.iter().map(|file| file.path.clone()).collect();
        let removed: BTreeSet<_> = removes.iter().map(|place| &place.file.path).collect();
        self.adds.retain(|file| !removed.contains(&file.path));
        self.adds.extend(adds);
        let files = removes.into_iter().map(|place| place.file);
        self.removes.extend(files.filter(|file| !own.contains(&file.path)));
        add_counts(&mut self.removed_rows, removed_rows);
        self.displaced.extend(left.into_iter().map(|marked| (marked.place.file.path, marked.goes)));
    }
}
