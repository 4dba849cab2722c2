//! Sources that have a cursor, such as a database or another table. Files have claims instead, and
//! many workers.

use serde::Serialize;

use super::{Load, Tally, progress::Ending};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, OpenBatch, Prepared},
    config::BookmarkMode,
    ledger::{BatchKind, SourceCheckpoint, State},
    model::{BatchId, Reached},
};

/// Says what is new since a checkpoint, and turns that into a batch.
pub(super) trait CursorSource {
    /// As much as one batch is to load.
    type Increment;

    /// Whether it hands a batch over at a deadline, so that one may be waiting to be resumed.
    const SAVES_PROGRESS: bool;

    /// `None` if nothing is new.
    async fn since(&self, start: &Start, tally: &mut Tally) -> Result<Option<Self::Increment>>;

    /// Writes the rows of `increment`, with a manifest that has [`Start::checkpoint_at`] its end.
    async fn prepare(
        &self,
        increment: Self::Increment,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Advance)>;
}

/// Where a batch starts from. The basis and the checkpoint are of one head.
pub(super) struct Start {
    pub(super) basis: Basis,
    pub(super) checkpoint: SourceCheckpoint,
    pub(super) bookmark: BookmarkMode,
}

impl Start {
    /// What to commit with the rows up to `cursor`. `None` if the job's bookmark stays.
    pub(super) fn checkpoint_at(&self, cursor: impl Serialize) -> Result<Option<SourceCheckpoint>> {
        let cursor = serde_json::to_value(cursor).map_err(Error::bug)?;
        let moves = self.bookmark == BookmarkMode::Enable && cursor != self.checkpoint.cursor;
        Ok(moves.then(|| SourceCheckpoint { cursor, ..self.checkpoint.clone() }))
    }
}

/// What one batch did.
pub(super) struct Advance {
    pub(super) tally: Tally,
    /// `None` if the source is to be asked for more.
    pub(super) stop: Option<Reached>,
}

impl Advance {
    /// Without a bookmark that moves, asking again would give the same rows.
    pub(super) fn of_files(ending: Ending, bookmark: BookmarkMode) -> Self {
        let stop = if ending.is_handed_over {
            Some(Reached::Deadline)
        } else {
            (ending.ends_run || bookmark != BookmarkMode::Enable).then_some(Reached::End)
        };
        Self { tally: ending.tally, stop }
    }
}

impl Load<'_> {
    /// Loads what is new in `source`, a batch at a time, and calls `on_batch` after each.
    pub(super) async fn follow<S: CursorSource>(
        &self,
        source: &S,
        bookmark: BookmarkMode,
        tally: &mut Tally,
        mut on_batch: impl FnMut(),
    ) -> Result<Reached> {
        loop {
            let attempt =
                async || self.widening(tally, async |_| self.advance(source, bookmark).await).await;
            let advance = match self.loader.committer.until_committed(self.deadline, attempt).await
            {
                Err(error) if error.is(ErrorKind::Stopped) && self.is_widening.get() => {
                    return Ok(Reached::Deadline);
                }
                advance => advance?,
            };
            tally.add(advance.tally);
            on_batch();
            if let Some(reached) = advance.stop {
                return Ok(reached);
            }
            if !S::SAVES_PROGRESS && self.deadline.is_reached(&self.loader.runtime) {
                return Ok(Reached::Deadline);
            }
        }
    }

    async fn advance<S: CursorSource>(
        &self,
        source: &S,
        bookmark: BookmarkMode,
    ) -> Result<Advance> {
        let basis = self.settled_basis().await?;
        if S::SAVES_PROGRESS
            && let Some(id) = self.saved_batch().await?
        {
            return Ok(Advance::of_files(self.resume(&id, &basis).await?, bookmark));
        }

        // The checkpoint is read before the source, so that it never speaks of rows that the
        // source's snapshot lacks.
        let checkpoint = self.loader.committer.manifests.source_checkpoint(&basis.head).await?;
        let start = Start { basis, checkpoint, bookmark };
        let mut tally = Tally::default();
        let Some(increment) = source.since(&start, &mut tally).await? else {
            return Ok(Advance { tally, stop: Some(Reached::End) });
        };

        let prepare = async |batch: &OpenBatch<'_>| {
            batch.follow(&start.basis.head.checkpointed_by);
            source.prepare(increment, &start, batch).await
        };
        let advance = self.transact(&start.basis.head, prepare).await?;
        tally.add(advance.tally);
        Ok(Advance { tally, ..advance })
    }

    /// A basis whose head has no unfinished plan, and so has the checkpoint of every commit that it
    /// counts. Taking the checkpoint from a later head would let an upsert keep an older row:
    ///
    /// 1. Workers A and B both read the head at sequence 7.
    /// 2. A commits rows whose `_sequence` starts with 7.
    /// 3. B reads A's checkpoint, and gives the rows after it a 7 too, so they may rank lower.
    pub(super) async fn settled_basis(&self) -> Result<Basis> {
        let committer = &self.loader.committer;
        loop {
            let basis = committer.basis().await?;
            if basis.head.plan.is_none() {
                return Ok(basis);
            }
            committer.finished_head(&self.run.as_worker(), self.deadline).await?;
        }
    }

    /// The id of a batch that was saved part way and waits for a new owner.
    async fn saved_batch(&self) -> Result<Option<BatchId>> {
        let loader = self.loader;
        let pending = loader.ledger.batches(&loader.ledger.pending_ids().await?).await?;
        let saved = pending.into_iter().find(|(_, batch)| {
            batch.value.state == State::Open
                && batch.value.kind != BatchKind::Rewrite
                && batch.value.saved_by.is_some()
                && batch.value.time <= loader.runtime.now()
        });
        Ok(saved.map(|(id, _)| id))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;
    use crate::{Deadline, ledger::Manifest, model::RunId, testing::Memory};

    /// Has the numbers up to `last`, and gives one to each batch.
    struct Numbers<'a> {
        last: u32,
        /// Loads 1 and 2 while this source is first asked.
        rival: Cell<Option<&'a Load<'a>>>,
        asked_after: RefCell<Vec<u32>>,
    }

    impl<'a> Numbers<'a> {
        fn new(last: u32, rival: Option<&'a Load<'a>>) -> Self {
            Self { last, rival: Cell::new(rival), asked_after: RefCell::default() }
        }

        async fn load(self, load: &Load<'_>, bookmark: BookmarkMode) -> Vec<u32> {
            let reached =
                Box::pin(load.follow(&self, bookmark, &mut Tally::default(), || ())).await;
            assert_eq!(reached.unwrap(), Reached::End);
            self.asked_after.take()
        }
    }

    impl CursorSource for Numbers<'_> {
        type Increment = u32;

        const SAVES_PROGRESS: bool = false;

        async fn since(&self, start: &Start, _: &mut Tally) -> Result<Option<u32>> {
            let cursor = start.checkpoint.cursor()?.unwrap_or(0);
            self.asked_after.borrow_mut().push(cursor);
            if let Some(rival) = self.rival.take() {
                Numbers::new(2, None).load(rival, BookmarkMode::Enable).await;
            }
            Ok((cursor < self.last).then_some(cursor + 1))
        }

        async fn prepare(
            &self,
            number: u32,
            start: &Start,
            _: &OpenBatch<'_>,
        ) -> Result<(Prepared, Advance)> {
            let manifest =
                Manifest { source_checkpoint: start.checkpoint_at(number)?, ..Manifest::default() };
            Ok((manifest.into(), Advance::of_files(Ending::default(), start.bookmark)))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_loses_the_cursor_goes_on_from_the_winner() {
        let loader = Memory::new().loader("");
        let (run, deadline) = (RunId::from("run"), Deadline::default());
        let load = Load::new(&loader, &run, &deadline);
        assert_eq!(Numbers::new(3, Some(&load)).load(&load, BookmarkMode::Enable).await, [0, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_paused_bookmark_stays_where_it_was() {
        let loader = Memory::new().loader("");
        let (run, deadline) = (RunId::from("run"), Deadline::default());
        let load = Load::new(&loader, &run, &deadline);
        assert_eq!(Numbers::new(1, None).load(&load, BookmarkMode::Enable).await, [0, 1]);
        assert_eq!(Numbers::new(2, None).load(&load, BookmarkMode::Pause).await, [1]);
        assert_eq!(Numbers::new(2, None).load(&load, BookmarkMode::Enable).await, [1, 2]);
    }
}
