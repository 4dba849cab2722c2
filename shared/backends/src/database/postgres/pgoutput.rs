//! The messages of PostgreSQL's `pgoutput` plugin, as changes.

use std::{collections::HashMap, sync::Arc};

use lakemark_core::{
    Error, Result,
    ports::{Cell, Change, Commit, Relation, RowChange, Time},
};
use pg_walstream::protocol::{
    ColumnData, LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData,
};
use tokio_postgres::Client;

use super::{DriverResult, arrays::Elements};

/// The array types that some column has, and the domains over them, each with its elements'
/// category and delimiter.
const ARRAYS: &str = "WITH RECURSIVE base AS ( \
        SELECT oid AS id, typelem, typbasetype FROM pg_type \
        WHERE typcategory = 'A' AND oid IN (SELECT atttypid FROM pg_attribute) \
        UNION ALL SELECT id, t.typelem, t.typbasetype FROM base JOIN pg_type t ON t.oid = base.typbasetype \
    ) SELECT id, e.typcategory, e.typdelim FROM base JOIN pg_type e ON e.oid = base.typelem";
/// PostgreSQL counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

pub(super) struct Decoder {
    parser: LogicalReplicationParser,
    /// By the id of an array type.
    arrays: HashMap<u32, Elements>,
    /// By id: each as the log last described it, with what its arrays hold.
    relations: HashMap<u32, (Arc<Relation>, Vec<Option<Elements>>)>,
}

impl Decoder {
    pub(super) async fn new(client: &Client) -> DriverResult<Self> {
        let mut arrays = HashMap::new();
        for row in client.query(ARRAYS, &[]).await? {
            let [category, delimiter] =
                [row.try_get::<_, i8>(1)?, row.try_get(2)?].map(i8::cast_unsigned);
            arrays.insert(row.try_get(0)?, Elements { category, delimiter });
        }
        let parser = LogicalReplicationParser::with_protocol_version(1);
        Ok(Self { parser, arrays, relations: HashMap::new() })
    }

    /// `None` for a message that changes no row.
    pub(super) fn decode(&mut self, message: &[u8]) -> Result<Option<Change>> {
        let (id, is_update, old, new) =
            match self.parser.parse_wal_message(message).map_err(unsound)?.message {
                Message::Begin { final_lsn, timestamp, xid } => {
                    let time = Time::from_timestamp_micros(timestamp.saturating_add(EPOCH_MICROS));
                    let commit =
                        Commit { lsn: final_lsn, transaction: xid, time: time.unwrap_or_default() };
                    return Ok(Some(Change::Begin(commit)));
                }
                Message::Relation { relation_id: id, columns, .. } => {
                    let names = |only_identity: bool| {
                        let named =
                            columns.iter().filter(|column| column.is_key() || !only_identity);
                        named.map(|column| column.name.to_string()).collect()
                    };
                    let relation = Relation { id, columns: names(false), identity: names(true) };
                    let arrays =
                        columns.iter().map(|column| self.arrays.get(&column.type_id).copied());
                    self.relations.insert(id, (Arc::new(relation), arrays.collect()));
                    return Ok(None);
                }
                Message::Truncate { relation_ids, .. } => {
                    return Ok(Some(Change::Truncate(relation_ids)));
                }
                Message::Insert { relation_id, tuple } => (relation_id, false, None, Some(tuple)),
                Message::Update { relation_id, old_tuple, new_tuple, .. } => {
                    (relation_id, true, old_tuple, Some(new_tuple))
                }
                Message::Delete { relation_id, old_tuple, .. } => {
                    (relation_id, false, Some(old_tuple), None)
                }
                _ => return Ok(None),
            };

        let (relation, arrays) =
            self.relations.get(&id).ok_or_else(|| unsound("a row of no table"))?;
        let cells = |tuple: TupleData| match tuple.columns.len() == arrays.len() {
            true => Ok(tuple.columns.into_iter().zip(arrays).map(cell).collect()),
            false => Err(unsound("a row of another length than its table's")),
        };
        let (old, new) = (old.map(cells).transpose()?, new.map(cells).transpose()?);
        Ok(Some(Change::Row(RowChange { relation: relation.clone(), is_update, old, new })))
    }
}

fn cell((value, array): (ColumnData, &Option<Elements>)) -> Cell {
    match array {
        _ if value.is_null() => Cell::Null,
        _ if value.is_unchanged() => Cell::Unchanged,
        Some(elements) => Cell::Text(elements.to_json(value.as_bytes()).into()),
        None => Cell::Text(value.into_bytes()),
    }
}

fn unsound(cause: impl std::fmt::Display) -> Error {
    Error::blocked(format!("the database's log cannot be understood: {cause}"))
}
