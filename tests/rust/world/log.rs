//! A database with a log and one replication slot. As in PostgreSQL, a transaction is in the log
//! before it is visible, and a change is left out if its table was not published at the time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream, stream::BoxStream};
use lakemark_core::{
    Error, ReadOptions, Result, Type,
    config::DatabaseSource,
    ports::{
        Bound, Cell, Change, ChangeLog, Commit, Layout, LogSetup, LoggedColumn, LoggedTable, Lsn,
        Moment, Relation, RowChange, RowRange, Session, Slot, SortKey, SourceColumn, Storage,
        TableName, TableShape, Visibility,
    },
};

use super::Link;

const COLUMNS: [(&str, Type); 3] = [("id", Type::Long), ("n", Type::Long), ("doc", Type::String)];

/// By `id`: `n` and `doc`.
pub(crate) type Content = BTreeMap<u64, (u64, String)>;

#[derive(Clone)]
pub(crate) enum Edit {
    Insert(u64, u64),
    /// The old key, the new one and `n`. `doc` is a long value that it leaves alone.
    Update(u64, u64, u64),
    Delete(u64),
}

#[derive(Default)]
pub(crate) struct SourceTable {
    /// As of each commit, the latest last.
    pub(crate) history: Vec<Content>,
    pub(crate) is_published: bool,
    /// How often it has been rewritten.
    pub(crate) file: u32,
}

#[derive(Clone, Default)]
struct Transaction {
    /// By table: its rows afterwards, and the edits that the log has.
    tables: BTreeMap<u32, (Content, Vec<Edit>)>,
}

#[derive(Default)]
pub(crate) struct LoggedDatabase {
    pub(crate) tables: Vec<SourceTable>,
    /// Those that are not visible yet.
    open: BTreeMap<u32, Transaction>,
    log: Vec<(Commit, Transaction)>,
    next_id: u32,
    pub(crate) end: Lsn,
    pub(crate) slot: Option<Lsn>,
}

impl LoggedDatabase {
    pub(crate) fn create_table(&mut self, is_published: bool) {
        self.tables.push(SourceTable { history: vec![Content::new()], is_published, file: 0 });
    }

    pub(crate) fn rows(&self, table: u32) -> &Content {
        self.tables[table as usize].history.last().unwrap()
    }

    pub(crate) fn is_locked(&self, table: u32) -> bool {
        self.open.values().any(|open| open.tables.contains_key(&table))
    }

    pub(crate) fn begin(&mut self) -> u32 {
        self.next_id += 1;
        self.open.insert(self.next_id, Transaction::default());
        self.next_id
    }

    /// Does nothing if the edit does not suit the rows.
    pub(crate) fn edit(&mut self, id: u32, table: u32, edit: Edit) {
        let (before, is_published) =
            (self.rows(table).clone(), self.tables[table as usize].is_published);
        let tables = &mut self.open.get_mut(&id).unwrap().tables;
        let (rows, edits) = tables.entry(table).or_insert((before, Vec::new()));
        match edit {
            Edit::Insert(key, n) if !rows.contains_key(&key) => drop(rows.insert(key, (n, doc(n)))),
            Edit::Update(old, new, n)
                if rows.contains_key(&old) && (old == new || !rows.contains_key(&new)) =>
            {
                let (_, doc) = rows.remove(&old).unwrap();
                rows.insert(new, (n, doc));
            }
            Edit::Delete(key) if rows.contains_key(&key) => drop(rows.remove(&key)),
            _ => return,
        }
        edits.extend(is_published.then_some(edit));
        self.end += 1;
    }

    pub(crate) fn write_commit(&mut self, transaction: u32) {
        let commit = Commit { lsn: self.end, transaction, ..Commit::default() };
        self.log.push((commit, self.open[&transaction].clone()));
        self.end += 1;
    }

    pub(crate) fn make_visible(&mut self, id: u32) {
        for (table, (rows, _)) in self.open.remove(&id).unwrap().tables {
            self.tables[table as usize].history.push(rows);
        }
    }

    /// As `ALTER COLUMN … USING` does, with no trace in the log.
    pub(crate) fn rewrite(&mut self, table: u32) {
        let mut rows = self.rows(table).clone();
        rows.values_mut().for_each(|(n, _)| *n += 1);
        let table = &mut self.tables[table as usize];
        table.history.push(rows);
        table.file += 1;
        self.end += 1;
    }

    pub(super) fn names(&self) -> Vec<TableName> {
        (0..self.tables.len())
            .map(|number| TableName::parse(&format!("public.t{number}")))
            .collect()
    }

    fn logged(&self, name: &TableName) -> Option<LoggedTable> {
        let number = self.names().iter().position(|known| known == name)?;
        let SourceTable { is_published, file, .. } = self.tables[number];
        let column = |(name, _): (&str, Type)| LoggedColumn {
            name: name.to_owned(),
            definition: String::new(),
            is_filled: false,
        };
        let layout = Layout {
            identity: number.to_string(),
            key: vec!["id".to_owned()],
            columns: COLUMNS.map(column).into(),
            storage: vec![Storage {
                relation: number as u32,
                file: file.to_string(),
                is_empty: false,
            }],
        };
        Some(LoggedTable {
            closed_schema: None,
            name: name.clone(),
            is_logged: true,
            is_published,
            is_readable: true,
            is_keyed: true,
            layout,
            ..LoggedTable::default()
        })
    }

    /// It gives one transaction more than it is asked for, as a server may.
    fn peek(&self, upto: Lsn) -> Result<Vec<Change>> {
        let from = self.slot.ok_or_else(|| Error::transient("there is no slot"))?;
        let end = self.log.len().min(self.log.partition_point(|(commit, _)| commit.lsn < upto) + 1);
        let mut changes = Vec::new();
        for (commit, transaction) in self.log[..end].iter().filter(|(commit, _)| commit.lsn >= from)
        {
            changes.push(Change::Begin(*commit));
            for (&id, (_, edits)) in &transaction.tables {
                let columns = COLUMNS.map(|(name, _)| name.to_owned()).into();
                let relation = Arc::new(Relation { id, columns, identity: vec!["id".to_owned()] });
                changes
                    .extend(edits.iter().map(|edit| Change::Row(change(edit, relation.clone()))));
            }
        }
        Ok(changes)
    }
}

fn doc(n: u64) -> String {
    format!("doc {n}")
}

fn change(edit: &Edit, relation: Arc<Relation>) -> RowChange {
    let text = |value: &dyn ToString| Cell::Text(value.to_string().into());
    let key = |key: u64| vec![text(&key), Cell::Null, Cell::Null];
    let (old, new) = match *edit {
        Edit::Insert(id, n) => (None, Some(vec![text(&id), text(&n), text(&doc(n))])),
        Edit::Update(old, id, n) => {
            ((old != id).then(|| key(old)), Some(vec![text(&id), text(&n), Cell::Unchanged]))
        }
        Edit::Delete(id) => (Some(key(id)), None),
    };
    RowChange { relation, is_update: matches!(edit, Edit::Update(..)), old, new }
}

fn number(table: &LoggedTable) -> u32 {
    table.layout.storage[0].relation
}

fn shape() -> TableShape {
    let column = |(name, ty): (&str, Type)| SourceColumn {
        name: name.into(),
        ty,
        is_ordered: true,
        cached_sequence: None,
    };
    TableShape { columns: COLUMNS.map(column).into(), primary_key: vec![0] }
}

#[async_trait]
impl ChangeLog for Link {
    async fn setup(&self) -> Result<LogSetup> {
        Ok(LogSetup {
            is_logical: true,
            may_replicate: true,
            has_free_slot: true,
            limits_slots: true,
            publishes_all: Some(true),
            user: "reader".to_owned(),
            publication: "lakemark".to_owned(),
        })
    }

    async fn tables(&self, names: &[TableName]) -> Result<Vec<Option<LoggedTable>>> {
        let names = names.to_vec();
        self.call(move |state, _| Ok(names.iter().map(|it| state.logged.logged(it)).collect()))
            .await
    }

    async fn shape(&self, _: &LoggedTable, _: &ReadOptions) -> Result<TableShape> {
        Ok(shape())
    }

    async fn writers(&self, table: &LoggedTable) -> Result<Vec<String>> {
        let table = number(table);
        self.call(move |state, _| {
            let writers =
                state.logged.open.iter().filter(|(_, open)| open.tables.contains_key(&table));
            Ok(writers.map(|(id, _)| id.to_string()).collect())
        })
        .await
    }

    async fn snapshot(
        &self,
        table: &LoggedTable,
        _: &DatabaseSource,
        _: &ReadOptions,
    ) -> Result<(Box<dyn Session>, Visibility)> {
        let table = number(table);
        let begin = self.call(move |state, _| {
            let LoggedDatabase { open, next_id, end, .. } = &state.logged;
            let running = open.keys().copied().collect();
            Ok((
                state.logged.rows(table).clone(),
                Visibility { next: next_id + 1, running, end: *end },
            ))
        });
        let (rows, visibility) = begin.await?;
        Ok((Box::new(Copy { link: self.clone(), shape: shape(), rows }), visibility))
    }

    async fn end(&self) -> Result<Lsn> {
        self.call(|state, _| Ok(state.logged.end)).await
    }

    async fn slot(&self, _: &str) -> Result<Option<Slot>> {
        self.call(|state, _| {
            let LoggedDatabase { slot, end, .. } = state.logged;
            let of = |confirmed| Slot {
                confirmed,
                held_bytes: end - confirmed,
                is_lost: false,
                is_foreign: false,
            };
            Ok(slot.map(of))
        })
        .await
    }

    async fn create_slot(&self, _: &str) -> Result<()> {
        let last = self.world.with(|state| state.logged.next_id);
        while self.world.with(|state| state.logged.open.keys().any(|id| *id <= last)) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.call(|state, _| {
            state.logged.slot.get_or_insert(state.logged.end);
            Ok(())
        })
        .await
    }

    async fn peek(&self, _: &str, upto: Lsn) -> Result<BoxStream<'_, Result<Change>>> {
        let changes = self.call(move |state, _| state.logged.peek(upto)).await?;
        Ok(stream::iter(changes).map(Ok).boxed())
    }

    async fn advance(&self, _: &str, to: Lsn) -> Result<()> {
        self.call(move |state, _| {
            state.logged.slot = state.logged.slot.map(|confirmed| confirmed.max(to));
            Ok(())
        })
        .await
    }

    async fn drop_slot(&self, _: &str) -> Result<()> {
        self.call(|state, _| {
            state.logged.slot = None;
            Ok(())
        })
        .await
    }
}

/// A copy reads a table whole, so it asks for no keys.
struct Copy {
    link: Link,
    shape: TableShape,
    rows: Content,
}

#[async_trait]
impl Session for Copy {
    fn shape(&self) -> &TableShape {
        &self.shape
    }

    fn moment(&self) -> Moment {
        unreachable!()
    }

    async fn key_at(&self, _: &RowRange, _: u64, _: bool) -> Result<Option<Bound>> {
        unreachable!()
    }

    async fn count_null_keys(&self, _: &[SortKey]) -> Result<u64> {
        unreachable!()
    }

    async fn read(&self, _: &RowRange) -> Result<BoxStream<'_, Result<Bytes>>> {
        self.link.call(|_, _| Ok(())).await?;
        let lines = self.rows.iter().map(|(id, (n, doc))| Ok(format!("{id}\t{n}\t{doc}\n").into()));
        Ok(stream::iter(lines).boxed())
    }
}
