//! One commit to one table: its copy, or its changes from one window of the log.

use std::{cell::Cell, sync::Arc};

use futures::StreamExt;
use lakemark_formats::{Schema, SourceFile};

use super::{
    Capture,
    feed::{Feeds, rank},
    standing::{Cursor, Tracked},
};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, OpenBatch, Prepared},
    config::{BookmarkMode, DatabaseSource, WriteMode, log::CHANGE_COLUMNS},
    ingest::{
        Load, Tally,
        database::{
            Extract,
            extraction::Extraction,
            lines::{Lines, schema_for},
        },
        sink::Sequence,
        source::{Advance, CursorSource, Start},
    },
    model::{Reached, error::some_of, rows::SEQUENCE},
    ports::{Lsn, TableShape},
    rewrite::{self, AtDeadline},
};

pub(super) enum Work<'a> {
    Refuse(Error),
    /// The slot keeps the log from `position` on.
    Copy {
        table: &'a Tracked<'a>,
        position: Lsn,
    },
    Changes {
        table: &'a Tracked<'a>,
        feeds: &'a Feeds,
        index: usize,
        upto: Lsn,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ended {
    Done,
    NeedsCopy,
    OutOfTime,
    Failed,
}

/// What is to be done for one table. Whoever has that table's job carries it out in a run of it.
pub(crate) struct Update<'a> {
    capture: &'a Capture<'a>,
    work: Work<'a>,
    pub(super) ended: Cell<Ended>,
    pub(super) has_progressed: Cell<bool>,
}

impl<'a> Update<'a> {
    pub(super) fn new(capture: &'a Capture<'a>, work: Work<'a>) -> Self {
        Self { capture, work, ended: Cell::new(Ended::Done), has_progressed: Cell::new(false) }
    }

    pub(crate) async fn apply(&self, load: &Load<'_>, tally: &mut Tally) -> Result<()> {
        let table = match self.work {
            Work::Refuse(ref error) => return Err(error.clone()),
            Work::Copy { table, .. } | Work::Changes { table, .. } => table,
        };
        let source = Source { update: self, table, load };
        let followed = load.follow(&source, BookmarkMode::Enable, tally, || ());
        match Box::pin(followed).await {
            Ok(Reached::End) => return Ok(()),
            Ok(Reached::Deadline) => self.has_progressed.set(true),
            Err(error) if error.is(ErrorKind::Stopped) && !load.deadline.is_cancelled() => {}
            Err(error) => return Err(error),
        }
        self.ended.set(Ended::OutOfTime);
        Ok(())
    }
}

struct Source<'a> {
    update: &'a Update<'a>,
    table: &'a Tracked<'a>,
    load: &'a Load<'a>,
}

impl CursorSource for Source<'_> {
    type Increment = ();
    const SAVES_PROGRESS: bool = true;

    /// The work was planned for one checkpoint. Under another, someone has done it or part of it.
    async fn since(&self, start: &Start, tally: &mut Tally) -> Result<Option<()>> {
        if start.basis.head.checkpointed_by != self.table.hold.by {
            self.update.has_progressed.set(true);
            return Ok(None);
        }
        let is_ready =
            !matches!(self.update.work, Work::Copy { .. }) || self.await_writers(tally).await?;
        Ok(is_ready.then_some(()))
    }

    async fn prepare(
        &self,
        (): (),
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Advance)> {
        let extraction = match self.update.work {
            Work::Copy { position, .. } => Some(self.copy(position, start, batch).await?),
            Work::Changes { feeds, index, upto, .. } => {
                self.changes(feeds, index, upto, start, batch).await?
            }
            Work::Refuse(ref error) => return Err(error.clone()),
        };
        let Some(extraction) = extraction else {
            self.update.ended.set(Ended::NeedsCopy);
            let advance = Advance { tally: Tally::default(), stop: Some(Reached::End) };
            return Ok((Prepared::Empty, advance));
        };
        let (prepared, ending) = extraction.finish(self.load, batch, AtDeadline::Stop).await?;
        self.update.has_progressed.set(true);
        Ok((prepared, Advance::of_files(ending, start.bookmark)))
    }
}

impl Source<'_> {
    /// `false` if the table has writers that do not end.
    async fn await_writers(&self, tally: &mut Tally) -> Result<bool> {
        let writers = self.update.capture.outwait_writers(&self.table.logged).await?;
        if !writers.is_empty() {
            tally.warn(format!(
                "{} is not copied yet, since it has a writer that has not committed: {}. A later \
                 run copies it",
                self.table.logged.sql_name,
                some_of(&writers)
            ));
        }
        Ok(writers.is_empty())
    }

    /// A table without a key can only gain rows, or be replaced.
    fn extraction(&self, replaces: bool, basis: &Basis) -> Extraction {
        let (is_mirror, key) = (self.load.loader.settings.mirrors_log(), self.table.key());
        let mode = match (is_mirror, key.is_empty()) {
            (true, false) => WriteMode::Upsert,
            (true, true) if replaces => WriteMode::Overwrite,
            _ => WriteMode::Append,
        };
        let mut extraction = Extraction::new(mode, key, basis);
        extraction.manifest.replaces_all = replaces && mode == WriteMode::Upsert;
        extraction
    }

    /// How to read rows that are copied at `position`.
    fn copy_file(&self, position: Lsn) -> Arc<SourceFile> {
        let loader = self.load.loader;
        let op =
            (!loader.settings.mirrors_log()).then_some((CHANGE_COLUMNS[0].0, "copy".to_owned()));
        let own = op.into_iter().chain([(SEQUENCE, rank(position, 0))]);
        loader.source_file("", own.map(|(name, value)| (name.to_owned(), Some(value))).collect())
    }

    /// A mirror's copy replaces its rows and its columns in one commit.
    async fn copy(
        &self,
        position: Lsn,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<Extraction> {
        let Self { table: Tracked { logged, loader, generation, .. }, .. } = self;
        let (session, copied) =
            self.update.capture.log.snapshot(logged, self.source()?, &loader.settings.read).await?;
        let (file, mut basis) = (self.copy_file(position), start.basis.clone());
        let mut extraction = self.extraction(true, &basis);
        if loader.settings.mirrors_log() {
            let schema = Arc::new(schema_for(&Schema::default(), session.shape(), &file)?);
            if !schema.has_same_columns(&basis.schema) {
                extraction.manifest.schema = Some(Schema::clone(&schema));
                (basis.source, basis.schema) = (schema.clone(), schema);
            }
        } else {
            self.show_columns(session.shape(), &mut basis, &mut extraction).await?;
        }
        let is_wanted = |name: &&String| loader.settings.read.column_for(name).is_some();
        let left_out: Vec<_> = logged.unlogged_columns.iter().filter(is_wanted).collect();
        if !left_out.is_empty() {
            extraction.tally.warn(format!(
                "the copy of {} lacks {}: the log has no generated columns, and only those that the \
                 publication lists",
                logged.sql_name,
                some_of(left_out)
            ));
        }

        let extract = Extract::of_everything(self.source()?, session);
        let chunks = extract.chunks(file.clone()).boxed_local();
        let lines = Lines { source: extract.source, file, chunks, sequence: Sequence::None };
        self.write(lines, batch, &basis, &mut extraction).await?;
        let layout = logged.layout.clone();
        let cursor = Cursor { generation: generation.clone(), position, copied, layout };
        extraction.manifest.source_checkpoint = start.checkpoint_at(cursor)?;
        Ok(extraction)
    }

    /// `None` if they lack a value that the table lacks too.
    async fn changes(
        &self,
        feeds: &Feeds,
        index: usize,
        upto: Lsn,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<Option<Extraction>> {
        let (Tracked { logged, loader, .. }, feed) = (self.table, feeds.of(index));
        let options = &loader.settings.read;
        let cursor = start.checkpoint.cursor::<Cursor>()?;
        let cursor =
            cursor.ok_or_else(|| Error::bug("a table that follows a log has no cursor"))?;
        let shape = self.update.capture.log.shape(logged, options).await?;
        let mut basis = start.basis.clone();
        let mut extraction = self.extraction(false, &basis);
        if cursor.layout.columns.len() != logged.layout.columns.len() {
            self.show_columns(&shape, &mut basis, &mut extraction).await?;
        }
        if !cursor.layout.leads_to(&logged.layout) && !feed.has_truncate {
            extraction.tally.warn(format!(
                "the columns, partitions or storage of {} have changed. The log says nothing of \
                 what that did to its rows; `lakemark recopy {}` adds them as they are now",
                logged.sql_name, loader.settings.name
            ));
        }

        let file = loader.source_file("", Vec::new());
        let chunks = feeds.chunks(index, &shape, file.clone()).boxed_local();
        let lines = Lines { source: self.source()?, file, chunks, sequence: Sequence::None };
        self.write(lines, batch, &basis, &mut extraction).await?;
        let manifest = &mut extraction.manifest;
        if !feed.unchanged.is_empty() {
            let name = |&place: &usize| {
                (place, options.renamed(&logged.layout.columns[place].name).to_owned())
            };
            let names = feed.unchanged.iter().map(name).collect();
            if !Box::pin(rewrite::fill_unchanged(batch, &self.table.key(), &names, manifest))
                .await?
            {
                return Ok(None);
            }
        }
        let cursor = Cursor { position: upto, layout: logged.layout.clone(), ..cursor };
        manifest.source_checkpoint = start.checkpoint_at(cursor)?;
        Ok(Some(extraction))
    }

    /// Gives the table the columns of `shape`, whether or not a row follows.
    async fn show_columns(
        &self,
        shape: &TableShape,
        basis: &mut Basis,
        extraction: &mut Extraction,
    ) -> Result<()> {
        if self.load.loader.settings.shaping.sql.is_none() {
            let schema = Arc::new(schema_for(&basis.schema, shape, &self.copy_file(0))?);
            self.load.agree_on_source(&basis.schema, &schema).await?;
            (basis.source, basis.schema) = (schema.clone(), schema);
            extraction.manifest.shows_columns = true;
        }
        Ok(())
    }

    fn source(&self) -> Result<&DatabaseSource> {
        self.load.loader.settings.database().ok_or_else(|| Error::bug("a log has no database"))
    }

    async fn write(
        &self,
        lines: Lines<'_>,
        batch: &OpenBatch<'_>,
        basis: &Basis,
        Extraction { mode, manifest, tally, .. }: &mut Extraction,
    ) -> Result<()> {
        let Load { loader, run, deadline, .. } = self.load;
        let load = Load { mode: *mode, ..Load::new(loader, run, deadline) };
        load.write_lines(batch, basis, lines, manifest, tally).await
    }
}
