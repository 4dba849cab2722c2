//! A database table whose key is `id`, and whose transactions may commit in any order.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream, stream::BoxStream};
use lakemark_core::{
    ReadOptions, Result, Type,
    config::DatabaseSource,
    ports::{
        Bound, ChangeLog, Database, Moment, RowRange, Session, SortKey, SourceColumn, TableName,
        TableShape, Time,
    },
};

use super::{Link, Row};

#[derive(Default)]
pub(crate) struct Rows {
    committed: Vec<Row>,
    /// By id: each open transaction's start, and its rows.
    open: BTreeMap<u64, (Time, Vec<Row>)>,
    transactions: u64,
}

impl Rows {
    /// Returns the transaction's id.
    pub(crate) fn begin(&mut self, rows: Vec<Row>, now: Time) -> u64 {
        self.transactions += 1;
        self.open.insert(self.transactions, (now, rows));
        self.transactions
    }

    pub(crate) fn commit(&mut self, id: u64) {
        self.committed.extend(self.open.remove(&id).unwrap().1);
        self.committed.sort_unstable();
    }
}

struct Snapshot {
    link: Link,
    shape: TableShape,
    moment: Moment,
    rows: Vec<Row>,
}

#[async_trait]
impl Database for Link {
    async fn open(
        &self,
        _: &DatabaseSource,
        _: Option<String>,
        _: &ReadOptions,
    ) -> Result<Box<dyn Session>> {
        let begin = self.call(|state, now| {
            let Rows { committed, open, transactions } = &state.database;
            let next_id = transactions + 1;
            let oldest = open.first_key_value();
            let oldest_start = oldest.map(|(_, (start, _))| *start);
            let oldest_id = oldest.map_or(next_id, |(id, _)| *id);
            Ok((Moment { now, oldest_start, next_id, oldest_id }, committed.clone()))
        });
        let (moment, rows) = begin.await?;
        let column = |name: &str| SourceColumn {
            name: name.into(),
            ty: Type::Long,
            is_ordered: true,
            cached_sequence: None,
        };
        let shape =
            TableShape { columns: vec![column("id"), column("cost")], primary_key: vec![0] };
        Ok(Box::new(Snapshot { link: self.clone(), shape, moment, rows }))
    }

    async fn tables(&self, _: &DatabaseSource, _: Option<String>) -> Result<Vec<TableName>> {
        self.call(|state, _| Ok(state.logged.names())).await
    }

    async fn log(&self, _: &DatabaseSource, _: Option<String>) -> Result<Box<dyn ChangeLog>> {
        Ok(Box::new(self.clone()))
    }
}

impl Snapshot {
    async fn query(&self, range: &RowRange) -> Result<Vec<Row>> {
        self.link.call(|_, _| Ok(())).await?;
        let key = |bound: &Option<Bound>| bound.as_ref().map(|key| key[0].parse().unwrap());
        let keys = key(&range.from).unwrap_or(Row::MIN)..key(&range.before).unwrap_or(Row::MAX);
        Ok(self.rows.iter().copied().filter(|row| keys.contains(row)).collect())
    }
}

#[async_trait]
impl Session for Snapshot {
    fn shape(&self) -> &TableShape {
        &self.shape
    }

    fn moment(&self) -> Moment {
        self.moment
    }

    async fn key_at(&self, range: &RowRange, offset: u64, from_end: bool) -> Result<Option<Bound>> {
        let mut rows = self.query(range).await?;
        if from_end {
            rows.reverse();
        }
        Ok(rows.get(offset as usize).map(|row| vec![row.to_string()]))
    }

    async fn count_null_keys(&self, _: &[SortKey]) -> Result<u64> {
        Ok(0)
    }

    async fn read(&self, range: &RowRange) -> Result<BoxStream<'_, Result<Bytes>>> {
        let lines =
            self.query(range).await?.into_iter().map(|row| Ok(format!("{row}\t1\n").into()));
        Ok(stream::iter(lines).boxed())
    }
}
