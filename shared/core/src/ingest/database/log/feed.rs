//! Sorting the log's changes by table, as the lines that a table's rows are decoded from. They
//! wait on disk, since one transaction can be larger than memory.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    mem,
    sync::Arc,
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use lakemark_formats::{Chunk, SourceFile, Type};

use super::{Capture, standing::Tracked};
use crate::{
    Error, ErrorKind, Result,
    config::log::CHANGE_COLUMNS,
    ledger::SlotState,
    model::rows::{DELETES, SEQUENCE, UNCHANGED},
    ports::{Cell, Change, Commit, Lsn, Relation, RowChange, Storage, TableShape},
};

/// This many chunks wait in memory for all tables together.
const CHUNKS_IN_MEMORY: usize = 8;

/// The changes of some tables in one window of the log.
pub(in crate::ingest::database) struct Feeds {
    feeds: Vec<Feed>,
    spill: RefCell<Option<File>>,
}

/// One table's changes, in order.
#[derive(Default)]
pub(super) struct Feed {
    /// A mirror cannot be brought up to date by them.
    pub(super) needs_copy: bool,
    pub(super) has_truncate: bool,
    /// The places in its layout of the columns that some change lacks.
    pub(super) unchanged: BTreeSet<usize>,
    is_mirror: bool,
    /// The columns, and the place and the length in the spill file.
    spilled: Vec<(Arc<[String]>, u64, usize)>,
    /// What the lines since then are of.
    columns: Arc<[String]>,
    lines: Vec<u8>,
    /// The changes so far in the current transaction.
    count: u64,
}

/// What ranks a row: the position of its transaction's commit, and its number in that. A copy's
/// rows have the number 0.
pub(in crate::ingest::database) fn rank(position: Lsn, number: u64) -> String {
    format!("{position:016X}.{number:010}")
}

impl Feed {
    pub(super) fn is_empty(&self) -> bool {
        self.spilled.is_empty() && self.lines.is_empty()
    }

    fn push_text(&mut self, text: &[u8]) {
        let escape = |byte: &u8| b"\\\t\n\r".iter().position(|special| special == byte);
        for part in text.split_inclusive(|byte| escape(byte).is_some()) {
            match part.split_last().and_then(|(last, start)| Some((start, escape(last)?))) {
                Some((start, which)) => {
                    self.lines.extend([start, b"\\", &b"\\tnr"[which..=which]].concat())
                }
                None => self.lines.extend_from_slice(part),
            }
        }
    }

    fn push_cells(&mut self, cells: &[Cell]) {
        for cell in cells {
            match cell {
                Cell::Text(text) => self.push_text(text),
                Cell::Null | Cell::Unchanged => self.lines.extend_from_slice(b"\\N"),
            }
            self.lines.push(b'\t');
        }
    }

    /// Adds one line. `unchanged` names the columns whose values it lacks.
    fn push(
        &mut self,
        table: &Tracked,
        commit: &Commit,
        op: &str,
        cells: &[Cell],
        unchanged: &[&String],
    ) {
        self.count += 1;
        self.push_cells(cells);
        let mut rank = rank(commit.lsn, self.count);
        if !self.is_mirror {
            let time = commit.time.format("%F %T%.6f+00");
            self.lines.extend(format!("{op}\t{}\t{time}\t", commit.transaction).into_bytes());
            let options = &table.loader.settings.read;
            let names: Vec<_> =
                unchanged.iter().filter_map(|name| options.column_for(name)).collect();
            let names = (!names.is_empty()).then(|| serde_json::json!(names).to_string());
            self.push_cells(&[names.map_or(Cell::Null, |names| Cell::Text(names.into()))]);
        } else if op == "delete" {
            rank.push(DELETES);
        } else if !unchanged.is_empty() {
            let columns = table.logged.layout.columns.iter().enumerate();
            let places = columns.filter(|(_, it)| unchanged.contains(&&it.name)).map(|(at, _)| at);
            self.unchanged.extend(places.clone());
            rank.push(UNCHANGED);
            rank += &places.map(|at| at.to_string()).collect::<Vec<_>>().join(",");
        }
        self.lines.extend(rank.into_bytes());
        self.lines.push(b'\n');
    }

    /// An update that changes its row's key becomes a delete and an insert.
    fn add(&mut self, table: &Tracked, commit: &Commit, route: &Route, change: RowChange) {
        let RowChange { is_update, old, mut new, .. } = change;
        if let Some((new, old)) = new.as_mut().zip(old.as_ref()) {
            for (new, old) in new.iter_mut().zip(old) {
                if *new == Cell::Unchanged && matches!(old, Cell::Text(_)) {
                    *new = old.clone();
                }
            }
        }
        let has_moved = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| {
            route.key.iter().flatten().any(|&column| old.get(column) != new.get(column))
        });
        let is_lacking = |(name, cell): &(&String, &Cell)| {
            **cell == Cell::Unchanged && table.loader.settings.read.column_for(name).is_some()
        };
        let cells = route.columns.iter().zip(new.iter().flatten());
        let unchanged: Vec<_> = cells.filter(is_lacking).map(|(name, _)| name).collect();

        let needs_key = is_update || new.is_none();
        let is_lost = (needs_key && route.key.is_none()) || (has_moved && !unchanged.is_empty());
        self.needs_copy |= self.is_mirror && (is_lost || !route.is_known);
        if let Some(old) = old.filter(|_| has_moved || new.is_none()) {
            self.push(table, commit, "delete", &old, &[]);
        }
        if let Some(new) = &new {
            let op = if is_update && !has_moved { "update" } else { "insert" };
            self.push(table, commit, op, new, &unchanged);
        }
    }
}

/// How the changes to one relation are read.
struct Route {
    relation: Arc<Relation>,
    columns: Arc<[String]>,
    /// The table has each of them.
    is_known: bool,
    /// Where its key is among them. `None` unless the log gives that for updates and deletes.
    key: Option<Vec<usize>>,
}

impl Route {
    fn new(relation: &Arc<Relation>, table: &Tracked) -> Self {
        let layout = &table.logged.layout;
        let place = |name: &String| {
            relation
                .columns
                .iter()
                .position(|it| it == name)
                .filter(|_| relation.identity.contains(name))
        };
        Self {
            relation: relation.clone(),
            columns: relation.columns.as_slice().into(),
            is_known: relation
                .columns
                .iter()
                .all(|it| layout.columns.iter().any(|own| own.name == *it)),
            key: layout
                .key
                .iter()
                .map(place)
                .collect::<Option<Vec<_>>>()
                .filter(|key| !key.is_empty()),
        }
    }
}

fn cannot_spill(cause: io::Error) -> Error {
    Error::blocked(format!(
        "the log's changes cannot be kept in {}: {cause}. Make room there, or set TMPDIR",
        std::env::temp_dir().display()
    ))
}

impl Feeds {
    pub(super) fn of(&self, index: usize) -> &Feed {
        &self.feeds[index]
    }

    /// Moves the lines of one feed to disk.
    fn spill(&mut self, index: usize) -> Result<()> {
        let feed = &mut self.feeds[index];
        let lines = mem::take(&mut feed.lines);
        if lines.is_empty() || feed.needs_copy {
            return Ok(());
        }
        let file = match self.spill.get_mut() {
            Some(file) => file,
            none => none.insert(tempfile::tempfile().map_err(cannot_spill)?),
        };
        let place = file.stream_position().map_err(cannot_spill)?;
        feed.spilled.push((feed.columns.clone(), place, lines.len()));
        file.write_all(&lines).map_err(cannot_spill)
    }

    /// Has the next lines of one feed be of these `columns`.
    fn switch(&mut self, index: usize, columns: &Arc<[String]>) -> Result<()> {
        if self.feeds[index].columns != *columns {
            self.spill(index)?;
        }
        self.feeds[index].columns = columns.clone();
        Ok(())
    }

    fn read_back(&self, place: u64, length: usize) -> io::Result<Bytes> {
        let mut lines = vec![0; length];
        if let Some(file) = self.spill.borrow_mut().as_mut() {
            file.seek(SeekFrom::Start(place))?;
            file.read_exact(&mut lines)?;
        }
        Ok(lines.into())
    }

    /// The changes of one feed. A column that `shape` no longer has is read as text.
    pub(in crate::ingest::database) fn chunks<'a>(
        &'a self,
        index: usize,
        shape: &'a TableShape,
        file: Arc<SourceFile>,
    ) -> impl Stream<Item = Result<Chunk>> + 'a {
        let feed = &self.feeds[index];
        let chunk = move |names: &[String], lines| {
            let typed = names.iter().map(|name| {
                let column = shape.columns.iter().find(|column| column.name == *name);
                (name.clone(), column.map_or(Type::String, |column| column.ty.clone()))
            });
            let own = CHANGE_COLUMNS.into_iter().filter(|_| !feed.is_mirror);
            let own = own.chain([(SEQUENCE, Type::String)]).map(|(name, ty)| (name.to_owned(), ty));
            Chunk::of_lines(file.clone(), typed.chain(own).collect(), lines)
        };
        let spilled = feed.spilled.iter().map(|(columns, place, length)| {
            Ok((columns, self.read_back(*place, *length).map_err(cannot_spill)?))
        });
        let last =
            std::iter::once_with(|| Ok((&feed.columns, Bytes::copy_from_slice(&feed.lines))));
        stream::iter(spilled.chain(last)).map_ok(move |(columns, lines)| chunk(columns, lines))
    }
}

impl Capture<'_> {
    /// One feed for each of `tables`, with the transactions before `upto` that it lacks.
    pub(super) async fn read(
        &self,
        state: &SlotState,
        tables: &[&Tracked<'_>],
        upto: Lsn,
    ) -> Result<Feeds> {
        let feed = |table: &&Tracked| Feed {
            is_mirror: table.loader.settings.mirrors_log(),
            ..Feed::default()
        };
        let mut all = Feeds { feeds: tables.iter().map(feed).collect(), spill: RefCell::default() };
        let mut owners = HashMap::<u32, (usize, Option<Route>)>::new();
        for (index, table) in tables.iter().enumerate() {
            owners
                .extend(table.logged.layout.storage.iter().map(|it| (it.relation, (index, None))));
        }
        let lacks = |index: usize, commit: &Commit| {
            let Tracked { hold, cursor, .. } = tables[index];
            (hold.through..upto).contains(&commit.lsn)
                && !cursor.as_ref().is_some_and(|cursor| cursor.copied.sees(commit))
        };

        let chunk_bytes = self.loader.io.tuning.chunk_bytes;
        let (mut commit, mut touched, mut waiting) = (Commit::default(), Vec::<usize>::new(), 0);
        let mut changes =
            self.log.peek(&state.name, upto).await.map_err(|error| self.unreadable(error))?;
        while let Some(change) = changes.try_next().await.map_err(|error| self.unreadable(error))? {
            match change {
                Change::Begin(next) => {
                    commit = next;
                    touched.drain(..).for_each(|index| all.feeds[index].count = 0);
                }
                Change::Row(row) => {
                    let Some((index, route)) = owners.get_mut(&row.relation.id) else { continue };
                    let (index, table) = (*index, tables[*index]);
                    if !lacks(index, &commit) || all.feeds[index].needs_copy {
                        continue;
                    }
                    route.take_if(|route| !Arc::ptr_eq(&route.relation, &row.relation));
                    let route = route.get_or_insert_with(|| Route::new(&row.relation, table));
                    all.switch(index, &route.columns)?;

                    let feed = &mut all.feeds[index];
                    touched.extend((feed.count == 0).then_some(index));
                    let before = feed.lines.len();
                    feed.add(table, &commit, route, row);
                    waiting += feed.lines.len() - before;
                    if feed.lines.len() >= chunk_bytes {
                        waiting -= feed.lines.len().min(waiting);
                        all.spill(index)?;
                    } else if waiting >= CHUNKS_IN_MEMORY * chunk_bytes {
                        waiting = 0;
                        (0..tables.len()).try_for_each(|index| all.spill(index))?;
                    }
                }
                Change::Truncate(relations) => {
                    let indices = relations.iter().filter_map(|id| Some(owners.get(id)?.0));
                    for index in indices.filter(|it| lacks(*it, &commit)).collect::<BTreeSet<_>>() {
                        all.truncate(index, tables[index], &commit, &relations)?;
                        touched.push(index);
                    }
                }
            }
        }
        drop(changes);
        let from = tables.iter().map(|table| table.hold.through).min();
        self.check_not_past(state, from.unwrap_or(upto)).await.map(|()| all)
    }

    fn unreadable(&self, error: Error) -> Error {
        if !error.is(ErrorKind::Blocked) {
            return error;
        }
        error.and(format_args!(
            ". If that cannot be mended, `lakemark recopy {}` copies the tables, and skips this \
             part of the log",
            self.options.owner
        ))
    }
}

impl Feeds {
    /// What is left of a truncated table is all in the log, so a copy costs a mirror no more. A
    /// log of changes gets a line for it, unless only some partitions are emptied.
    fn truncate(
        &mut self,
        index: usize,
        table: &Tracked,
        commit: &Commit,
        relations: &[u32],
    ) -> Result<()> {
        let storage = &table.logged.layout.storage;
        let is_named = |storage: &Storage| relations.contains(&storage.relation);
        let is_whole =
            storage.first().is_some_and(is_named) || storage.iter().skip(1).all(is_named);
        self.switch(index, &Arc::default())?;
        let feed = &mut self.feeds[index];
        feed.needs_copy |= feed.is_mirror;
        if is_whole {
            feed.has_truncate = true;
            feed.push(table, commit, "truncate", &[], &[]);
        }
        Ok(())
    }
}
