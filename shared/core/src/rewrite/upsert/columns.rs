//! The columns by which an upsert tells rows apart, ranks them and knows a delete.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema as ArrowSchema, SchemaRef};
use lakemark_formats::{SOURCE_FILE, Schema};

use crate::{
    Error, Result,
    commit::Committer,
    model::{rows::SEQUENCE, sql::Predicate},
    table::{TableReader, partition},
    write::Order,
};

pub(super) struct Columns {
    /// A reader of the whole table, to whose schema the indices here refer.
    pub(super) table: TableReader,
    pub(super) partition_by: Vec<String>,
    /// The key, and what orders a key's versions.
    pub(super) order: Order,
    pub(super) delete_when: Option<Box<dyn Predicate>>,
    /// The changes are from a database's log. They say themselves which are deletes, and none comes
    /// late, so they need no tombstones.
    pub(super) is_of_log: bool,
    /// What a tombstone keeps of a row. It starts with the columns of `order`.
    pub(super) of_tombstones: Vec<usize>,
    pub(super) tombstones: TableReader,
    /// Those of `order`.
    identity: Vec<FieldRef>,
}

impl Columns {
    pub(super) fn new(
        committer: &Committer,
        schema: &Schema,
        primary_key: &[String],
    ) -> Result<Self> {
        let Committer { settings, io, runtime, .. } = committer;
        let stored: SchemaRef = Arc::new(ArrowSchema::new(schema.stored()));
        let index = |name: &String| {
            let column = schema.column(name).filter(|column| !column.ty.is_nested());
            column.and_then(|column| stored.index_of(&column.name).ok()).ok_or_else(|| {
                Error::config(format!(
                    "`primary_key` or `order_by` names {name:?}, which is not a column of single values"
                ))
            })
        };
        let key = primary_key.iter().map(index).collect::<Result<Vec<_>>>()?;
        let order_by = settings.changes.order_by.iter().filter(|name| *name != SEQUENCE);
        let mut ties = order_by.map(index).collect::<Result<Vec<_>>>()?;
        ties.push(stored.index_of(SEQUENCE)?);

        let mut of_tombstones = [&key[..], &ties].concat();
        let identity = stored.project(&of_tombstones)?.fields().to_vec();
        if settings.follows() {
            // A follower's tombstone goes when its upstream row does.
            of_tombstones.push(stored.index_of(SOURCE_FILE)?);
        }
        let remembered = Arc::new(stored.project(&of_tombstones)?);

        let environment = settings.sql_environment(runtime.now(), 1);
        let condition = settings.changes.delete_when.as_ref();
        Ok(Self {
            table: TableReader::new(io, &settings.target, stored),
            partition_by: partition::columns(schema, &settings.partition_by)?,
            order: Order { key, ties },
            delete_when: condition.map(|test| test.bind(schema, environment)).transpose()?,
            is_of_log: settings.mirrors_log(),
            of_tombstones,
            tombstones: TableReader::new(io, &settings.tombstone_root(), remembered),
            identity,
        })
    }

    pub(super) fn identity(&self) -> &[FieldRef] {
        &self.identity
    }

    pub(super) fn key_fields(&self) -> &[FieldRef] {
        &self.identity[..self.order.key.len()]
    }

    pub(super) fn version_fields(&self) -> &[FieldRef] {
        &self.identity[self.order.key.len()..]
    }

    /// The order of batches that start with the [`identity`](Self::identity), as tombstones do.
    pub(super) fn leading_order(&self) -> Order {
        let length = self.order.key.len();
        Order { key: (0..length).collect(), ties: (length..self.identity.len()).collect() }
    }
}
