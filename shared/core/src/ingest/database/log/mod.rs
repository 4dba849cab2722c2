//! A database's log as the source of one table or of many. `docs/architecture.md` gives the
//! protocol.
//!
//! A run reads the slot once for all of its tables (`feed`), commits each table's changes with its
//! new position (`update`), and then lets the slot advance to the least position (`slot`). A table
//! whose rows the log cannot account for is copied instead (`standing`).

mod feed;
mod setup;
mod slot;
mod standing;
mod update;

use std::{cell::RefCell, time::Duration};

pub(super) use feed::{Feeds, rank};
pub use slot::SlotReport;
use standing::{Standing, Tracked};
pub(crate) use update::Update;
use update::{Ended, Work};

use super::MAX_STALLS;
use crate::{
    Deadline, Error, Result,
    config::{DatabaseSource, LogSource},
    ingest::{Load, Loader, Tally},
    ledger::{JobLedger, SlotState},
    model::{BatchId, Reached, deadline::Backoff, error::some_of},
    ports::{ChangeLog, LoggedTable, Lsn, Session},
};

/// Without a deadline a commit covers this many times more log, as each rewrites data files.
const WINDOWS_WITHOUT_DEADLINE: u64 = 4;

/// How long a snapshot waits for the transactions that may have written to its table.
const PATIENCE_WITH_WRITERS: Duration = Duration::from_secs(5);

/// A connection to the log of a job or a family.
pub(crate) struct Capture<'a> {
    loader: &'a Loader,
    source: &'a DatabaseSource,
    options: &'a LogSource,
    /// That of the slot's owner.
    ledger: JobLedger,
    log: Box<dyn ChangeLog>,
    deadline: &'a Deadline,
}

/// Carries out an update as the table with this index, and says whether that went well. A fault
/// is the callee's to report.
pub(crate) trait Apply: AsyncFn(usize, &Update<'_>) -> bool {}
impl<F: AsyncFn(usize, &Update<'_>) -> bool> Apply for F {}

impl Load<'_> {
    /// Brings this one table up to date with its database's log.
    pub(crate) async fn log(
        &self,
        copies_again: bool,
        stalls: &mut u32,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let outcome = RefCell::new((Tally::default(), Ok(())));
        let apply = async |_, update: &Update<'_>| {
            let mut part = Tally::default();
            let applied = update.apply(self, &mut part).await;
            let (tally, outcome) = &mut *outcome.borrow_mut();
            tally.add(part);
            applied.map_err(|error| *outcome = Err(error)).is_ok()
        };
        let capture = Capture::connect(self.loader, self.deadline).await?;
        let reached = capture.run(&[self.loader], copies_again, stalls, apply).await;
        let (done, outcome) = outcome.into_inner();
        tally.add(done);
        outcome.and(reached)
    }
}

impl<'a> Capture<'a> {
    pub(crate) async fn connect(loader: &'a Loader, deadline: &'a Deadline) -> Result<Self> {
        let settings = &loader.settings;
        let (source, options) = settings.database().zip(settings.log()).ok_or_else(|| {
            Error::config(format!("job {:?} does not have `capture = \"log\"`", settings.name))
        })?;
        let log = loader.database.log(source, loader.password(source).await?).await?;
        let ledger = loader.ledger.for_job(&options.owner, &options.owner_in_ledger);
        Ok(Self { loader, source, options, ledger, log, deadline })
    }

    /// Brings `tables` up to the end that the log has now. `stalls` counts the invocations in a
    /// row that committed nothing.
    pub(crate) async fn run(
        &self,
        tables: &[&Loader],
        copies_again: bool,
        stalls: &mut u32,
        apply: impl Apply,
    ) -> Result<Reached> {
        let attempt = async || {
            let state = self.claim_slot(tables).await?;
            // Read before the catalog, which then has every change of layout that is before it.
            let end = self.log.end().await?;
            let (mut following, mut copies, mut refused) = (Vec::new(), Vec::new(), Vec::new());
            for (index, standing) in self.standings(tables, &state).await?.into_iter().enumerate() {
                match standing {
                    Ok((table, Standing::Follows)) if !copies_again => following.push(table),
                    Ok((table, _)) => copies.push(table),
                    Err(error) => refused.push((index, error)),
                }
            }
            let troubled = refused.iter().map(|(index, _)| tables[*index]);
            self.hold(&state, &following, &copies, troubled.collect()).await?;

            for (index, error) in refused {
                apply(index, &Update::new(self, Work::Refuse(error))).await;
            }
            let mut run = Run { capture: self, state, stalls: &mut *stalls, apply: &apply };
            if run.follow(following, end, &mut copies).await? == Reached::Deadline {
                return Ok(Reached::Deadline);
            }
            run.copy(copies).await
        };
        self.loader.committer.until_committed(self.deadline, attempt).await
    }

    /// Waits for the transactions that are writing to `table` now. Returns those that take too long.
    ///
    /// One that began before the table was published has changes that the log lacks. One that has
    /// committed may be in the log before it is visible. A snapshot must see both.
    async fn outwait_writers(&self, table: &LoggedTable) -> Result<Vec<String>> {
        let runtime = &self.loader.runtime;
        let (give_up, mut backoff) = (runtime.now() + PATIENCE_WITH_WRITERS, Backoff::new());
        let mut writers = self.log.writers(table).await?;
        while !writers.is_empty() && runtime.now() < give_up {
            self.deadline.check(runtime)?;
            backoff.wait(runtime).await;
            let open = self.log.writers(table).await?;
            writers.retain(|writer| open.contains(writer));
        }
        Ok(writers)
    }

    /// A snapshot of the table of this job, and the changes that its copy still lacks. If it
    /// `is_for_mending`, it must see every transaction that the copy has.
    pub(super) async fn snapshot_with_pending(&self, is_for_mending: bool) -> Result<Pending> {
        /// A commit that does not wait for the disk is readable within three of the server's
        /// `wal_writer_delay`.
        const FLUSH_WAITS: [Duration; 7] = [Duration::from_millis(100); 7];

        let (loader, state) = (self.loader, self.sound_state().await?);
        let (table, standing) = self.standings(&[loader], &state).await?.remove(0)?;
        let needs_copy = || {
            Error::blocked(format!(
                "the table is due to be copied anew, so its rows cannot be compared yet. Run \
                 `lakemark run {}` first",
                loader.settings.name
            ))
        };
        if standing != Standing::Follows {
            return Err(needs_copy());
        }
        let writers = self.outwait_writers(&table.logged).await?;
        if is_for_mending && !writers.is_empty() {
            return Err(Error::transient(format!(
                "{} has a writer that has not committed: {}. Mend it once that has ended",
                table.logged.sql_name,
                some_of(&writers)
            )));
        }
        let (session, visibility) =
            self.log.snapshot(&table.logged, self.source, &loader.settings.read).await?;
        let mut end = self.log.end().await?;
        for wait in FLUSH_WAITS {
            if end < visibility.end {
                tokio::time::sleep(wait).await;
                end = self.log.end().await?;
            }
        }
        let feeds = self.read(&state, &[&table], end).await?;
        if feeds.of(0).needs_copy {
            return Err(needs_copy());
        }
        Ok(Pending {
            session,
            feeds,
            key: table.key(),
            position: table.hold.through,
            by: table.hold.by,
        })
    }
}

/// What [`Capture::snapshot_with_pending`] gives.
pub(super) struct Pending {
    pub(super) session: Box<dyn Session>,
    pub(super) feeds: Feeds,
    pub(super) key: Vec<String>,
    /// How far the table has come, under this checkpoint.
    pub(super) position: Lsn,
    pub(super) by: BatchId,
}

struct Run<'a, A> {
    capture: &'a Capture<'a>,
    state: SlotState,
    stalls: &'a mut u32,
    apply: &'a A,
}

impl<A: Apply> Run<'_, A> {
    /// Applies the log up to `end`, a window at a time. A table that turns out to need a copy
    /// joins `copies`, and one that fails waits for the next run.
    async fn follow<'t>(
        &mut self,
        mut tables: Vec<Tracked<'t>>,
        end: Lsn,
        copies: &mut Vec<Tracked<'t>>,
    ) -> Result<Reached> {
        let capture = self.capture;
        let window = match capture.deadline.is_set() {
            true => capture.loader.io.tuning.log_bytes >> (2 * *self.stalls),
            false => capture.loader.io.tuning.log_bytes * WINDOWS_WITHOUT_DEADLINE,
        };
        let positions = |tables: &[Tracked]| tables.iter().map(|table| table.hold.through).min();
        while let Some(from) = positions(&tables).filter(|from| *from < end) {
            let upto = end.min(from + window.max(1));
            let due: Vec<_> = tables.extract_if(.., |table| table.hold.through < upto).collect();
            let (state, all) = (&self.state, &due.iter().collect::<Vec<_>>());
            let feeds = tokio::select! {
                biased;
                () = capture.deadline.reached(&capture.loader.runtime) => return self.stall(),
                feeds = capture.read(state, all, upto) => feeds?,
            };

            let mut ended = Ended::Done;
            for (index, mut table) in due.into_iter().enumerate() {
                let feed = feeds.of(index);
                if feed.needs_copy {
                    copies.push(table);
                } else if feed.is_empty() && !table.has_new_layout() {
                    table.pass(upto);
                    tables.push(table);
                } else if ended != Ended::OutOfTime {
                    let work = Work::Changes { table: &table, feeds: &feeds, index, upto };
                    ended = self.carry_out(&table, work).await;
                    match ended {
                        Ended::NeedsCopy => copies.push(table),
                        Ended::Done => tables.extend(capture.moved_on(table, &self.state).await?),
                        Ended::Failed | Ended::OutOfTime => {}
                    }
                }
            }
            capture.release(&self.state, &tables, None, end).await?;
            if ended == Ended::OutOfTime {
                return self.stall();
            }
        }
        capture.release(&self.state, &tables, None, end).await.map(|()| Reached::End)
    }

    /// The smallest first, so that one which no invocation can finish holds up no other.
    async fn copy(&mut self, mut tables: Vec<Tracked<'_>>) -> Result<Reached> {
        let capture = self.capture;
        tables.sort_by_key(|table| table.logged.pages);
        for table in tables {
            let (name, holder) = (table.name().to_owned(), table.holder().to_owned());
            let position = capture.log.end().await?;
            let ended = self.carry_out(&table, Work::Copy { table: &table, position }).await;
            let copied = match ended {
                Ended::OutOfTime if *self.stalls < MAX_STALLS => return self.stall(),
                Ended::Done => capture.moved_on(table, &self.state).await?,
                Ended::OutOfTime => {
                    let error = Error::blocked(format!(
                        "copying the table takes longer than an invocation. Copy it with `lakemark \
                         run {name}`, which has no deadline"
                    ));
                    (self.apply)(table.index, &Update::new(capture, Work::Refuse(error))).await;
                    capture.release(&self.state, &[], Some(&holder), position).await?;
                    break;
                }
                Ended::Failed | Ended::NeedsCopy => None,
            };
            // A table that could not be copied has no use for the log.
            let unheld = copied.is_none().then_some(holder.as_str());
            capture.release(&self.state, copied.as_slice(), unheld, position).await?;
        }
        Ok(Reached::End)
    }

    async fn carry_out(&mut self, table: &Tracked<'_>, work: Work<'_>) -> Ended {
        let update = Update::new(self.capture, work);
        let is_well = (self.apply)(table.index, &update).await;
        if update.has_progressed.get() {
            *self.stalls = 0;
        }
        if is_well { update.ended.get() } else { Ended::Failed }
    }

    fn stall(&mut self) -> Result<Reached> {
        self.capture.deadline.check_cancelled()?;
        *self.stalls += 1;
        if *self.stalls <= MAX_STALLS + 1 {
            return Ok(Reached::Deadline);
        }
        Err(Error::blocked(format!(
            "the log's next transaction takes longer than an invocation. Load it with `lakemark \
             run {}`, which has no deadline",
            self.capture.loader.settings.name
        )))
    }
}
