//! A database table or query as a source.

mod compare;
mod cursor;
mod deduplicator;
mod extraction;
mod keys;
mod lines;
mod log;
mod mend;

use std::{cell::RefCell, sync::Arc};

pub use compare::{Comparison, DifferingRange};
use cursor::Cursor;
use deduplicator::RowDeduplicator;
use extraction::{Extraction, Rest};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use keys::sort_keys;
use lakemark_formats::{Chunk, SourceFile};
use lines::{Lines, columns_of};
pub use log::SlotReport;
pub(crate) use log::{Capture, Update};

use super::{
    Load, Loader, Tally,
    progress::Ending,
    sequence_prefix,
    sink::Sequence,
    source::{Advance, CursorSource, Start},
};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, OpenBatch, Prepared},
    config::{BookmarkMode, DatabaseSource, Source, WriteMode},
    ledger::{Manifest, SourceCheckpoint},
    model::Reached,
    ports::{RowRange, Session, SourceColumn, TableShape},
    rewrite::AtDeadline,
};

/// Invocations in a row that may end within a step.
const MAX_STALLS: u32 = 2;

/// What to read from one snapshot.
struct Reading {
    stretches: Vec<Stretch>,
    /// The cursor afterwards, but for the rows that it has seen.
    next: Option<Cursor>,
    is_last: bool,
}

impl Reading {
    /// A reading that moves no cursor.
    fn of(stretch: Stretch) -> Self {
        Self { stretches: vec![stretch], next: None, is_last: true }
    }
}

/// A range of rows to read.
struct Stretch {
    range: RowRange,
    /// The next run reads these rows again, so their hashes are kept.
    is_tracked: bool,
}

/// A [`Reading`], with the snapshot that it was planned on.
struct Extract<'a> {
    source: &'a DatabaseSource,
    session: Box<dyn Session>,
    reading: Reading,
    /// `None` if every row is wanted.
    deduplicator: RefCell<Option<RowDeduplicator>>,
}

impl<'a> Extract<'a> {
    fn of_everything(source: &'a DatabaseSource, session: Box<dyn Session>) -> Self {
        let reading = Reading::of(Stretch { range: RowRange::default(), is_tracked: false });
        Self { source, session, reading, deduplicator: RefCell::new(None) }
    }

    /// The rows that are new.
    fn chunks(&self, file: Arc<SourceFile>) -> impl Stream<Item = Result<Chunk>> {
        let columns = columns_of(self.session.shape());
        let lines = stream::iter(&self.reading.stretches)
            .then(async |Stretch { range, is_tracked }| {
                Ok::<_, Error>(self.session.read(range).await?.map_ok(|lines| (lines, *is_tracked)))
            })
            .try_flatten();
        lines.map_ok(move |(lines, is_tracked)| {
            let lines = match self.deduplicator.borrow_mut().as_mut() {
                Some(deduplicator) => deduplicator.new_rows(lines, is_tracked),
                None => lines,
            };
            Chunk::of_lines(file.clone(), columns.clone(), lines)
        })
    }

    /// The cursor to commit, once every row has been through the deduplicator.
    fn take_cursor(&self) -> Option<Cursor> {
        let next = self.reading.next.clone()?;
        let deduplicator = self.deduplicator.take()?;
        // A step that is not the last keeps the hashes that it had, as it has not come to their
        // rows.
        Some(if self.reading.is_last { next.having_seen(deduplicator) } else { next })
    }
}

/// A job's view of its database.
struct Database<'a> {
    load: &'a Load<'a>,
    source: &'a DatabaseSource,
    password: Option<String>,
}

impl<'a> CursorSource for Database<'a> {
    /// With the primary key of its rows.
    type Increment = (Extract<'a>, Vec<String>);

    const SAVES_PROGRESS: bool = true;

    async fn since(&self, start: &Start, tally: &mut Tally) -> Result<Option<Self::Increment>> {
        let Self { load, source, password } = self;
        let Loader { database, settings, .. } = load.loader;
        let session = database.open(source, password.clone(), &settings.read).await?;
        let primary_key = load.primary_key(session.shape())?;
        let extract =
            load.plan_extract(source, session, &start.checkpoint, start.bookmark, tally).await?;
        Ok(Some((extract, primary_key)))
    }

    async fn prepare(
        &self,
        (extract, primary_key): Self::Increment,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Advance)> {
        let load = self.load;
        let is_divisible = load.deadline.is_set() && extract.reading.next.is_none();
        let mut extraction = Extraction {
            rest: Rest::whole(self.source, extract.session.shape()).filter(|_| is_divisible),
            is_last: extract.reading.is_last,
            ..Extraction::new(load.mode, primary_key, &start.basis)
        };
        if extraction.rest.is_some() {
            extraction.read_rest(load, batch, &start.basis, extract).await?;
        } else {
            let Extraction { manifest, tally, .. } = &mut extraction;
            load.read_rows(batch, &start.basis, &extract, 0, manifest, tally).await?;
            if let Some(cursor) = extract.take_cursor() {
                manifest.source_checkpoint = start.checkpoint_at(cursor)?;
            }
        }

        let (prepared, ending) = extraction.finish(load, batch, AtDeadline::Stop).await?;
        let mut advance = Advance::of_files(ending, start.bookmark);
        if load.deadline.is_reached(&load.loader.runtime) {
            advance.stop.get_or_insert(Reached::Deadline);
        }
        Ok((prepared, advance))
    }
}

impl Load<'_> {
    /// Loads the rows that are new. `stalls` counts the invocations in a row that committed
    /// nothing.
    pub(crate) async fn database(
        &self,
        source: &DatabaseSource,
        bookmark: BookmarkMode,
        stalls: &mut u32,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let database =
            Database { load: self, source, password: self.loader.password(source).await? };
        match self.follow(&database, bookmark, tally, || *stalls = 0).await {
            Err(error) if error.is(ErrorKind::Stopped) && *stalls < MAX_STALLS => {
                *stalls += 1;
                Ok(Reached::Deadline)
            }
            Err(error) if error.is(ErrorKind::Stopped) => Err(Error::blocked(
                "one step of the read takes longer than an invocation. \
                 Lower `overlap_rows`, give the source a primary key, or load it with \
                 `lakemark run`, which has no deadline",
            )),
            other => other,
        }
    }

    pub(super) async fn resume_database(
        &self,
        source: &DatabaseSource,
        batch: &OpenBatch<'_>,
        basis: &Basis,
    ) -> Result<(Prepared, Ending)> {
        Extraction::resume(self, source, batch, basis).await
    }

    /// The key of an upsert, for which a database may have to be asked.
    pub(super) async fn known_primary_key(&self) -> Result<Vec<String>> {
        let Loader { database, settings, .. } = self.loader;
        match &settings.source {
            Source::Database(source)
                if self.mode == WriteMode::Upsert && settings.changes.primary_key.is_empty() =>
            {
                let password = self.loader.password(source).await?;
                self.primary_key(database.open(source, password, &settings.read).await?.shape())
            }
            _ => Ok(settings.changes.primary_key.clone()),
        }
    }

    /// The job's `primary_key`, or else the source's own under the names that the table gives it.
    fn primary_key(&self, shape: &TableShape) -> Result<Vec<String>> {
        let settings = &self.loader.settings;
        let primary_key: Vec<String> = match &settings.changes.primary_key[..] {
            [] => shape
                .primary_key
                .iter()
                .map(|&index| &shape.columns[index].name)
                .map(|name| settings.read.column_for(name).unwrap_or(name).to_owned())
                .collect(),
            given => given.to_vec(),
        };
        if self.mode == WriteMode::Upsert && primary_key.is_empty() {
            return Err(Error::config("\"upsert\" needs `primary_key`, since the source has none"));
        }
        Ok(primary_key)
    }

    /// Decides what to read: everything, or what follows the cursor in `source_checkpoint`.
    async fn plan_extract<'s>(
        &self,
        source: &'s DatabaseSource,
        session: Box<dyn Session>,
        source_checkpoint: &SourceCheckpoint,
        bookmark: BookmarkMode,
        tally: &mut Tally,
    ) -> Result<Extract<'s>> {
        if bookmark == BookmarkMode::Disable || self.mode.overwrites() {
            return Ok(Extract::of_everything(source, session));
        }

        let shape = session.shape();
        let keys = sort_keys(source, shape)?;
        if let SourceColumn { name, cached_sequence: Some(sequence), .. } =
            &shape.columns[keys[0].column]
        {
            tally.warn(format!(
                "{name:?} is filled from the sequence {sequence}, of which each connection keeps some \
                 numbers for later, so a new row can sort before loaded ones and be missed. Run \
                 `ALTER SEQUENCE {sequence} CACHE 1`, or set `bookmark_keys` to a time"
            ));
        }
        let cursor = Cursor::continuing(source_checkpoint.cursor()?, shape, &keys, self.mode)?;
        let may_step = self.deadline.is_set() && bookmark == BookmarkMode::Enable;
        let reading = cursor.plan(session.as_ref(), source, keys, may_step, tally).await?;
        let deduplicator = RefCell::new(Some(cursor.deduplicator(shape)));
        Ok(Extract { source, session, reading, deduplicator })
    }

    /// Writes the rows of `extract` that are new to data files, and enters them in `manifest`. They
    /// rank after those of any lower `part`.
    async fn read_rows(
        &self,
        batch: &OpenBatch<'_>,
        basis: &Basis,
        extract: &Extract<'_>,
        part: usize,
        manifest: &mut Manifest,
        tally: &mut Tally,
    ) -> Result<()> {
        let file = self.loader.source_file("", Vec::new());
        let sequence = match self.mode {
            WriteMode::Upsert => Sequence::After(sequence_prefix(basis.head.sequence, part)),
            _ => Sequence::None,
        };
        let chunks = extract.chunks(file.clone()).boxed_local();
        let lines = Lines { source: extract.source, file, chunks, sequence };
        self.write_lines(batch, basis, lines, manifest, tally).await
    }
}
