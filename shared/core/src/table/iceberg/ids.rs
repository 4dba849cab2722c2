//! Giving fields their ids. A data file has them before its commit does, so a writer numbers new
//! fields on from the table's last id, and notes in the file's entry what it has assumed. Writers
//! that share a schema come to the same ids. A commit is refused if an assumption has turned out
//! wrong, and its rows are then written again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::datatypes::{Fields, Schema, SchemaRef};
use lakemark_formats::OWN_COLUMNS;
use serde::{Deserialize, Serialize};

use super::{
    Header,
    schema::{self, Node},
};
use crate::{Error, Result, model::DataFile, table::Snapshot};

/// The tag of a data file that has its [`Assumption`].
const TAG: &str = "fieldIds";

/// By the keys of [`schema::each_mut`].
type Ids = BTreeMap<String, i32>;

/// The ids that one batch writes its files with.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct FieldIds {
    /// The id of the table's schema that `known` is of.
    schema: Option<i32>,
    known: Ids,
    new: Ids,
    last: i32,
}

/// A file has the ids of this schema of its table, and these for the fields which that lacks.
#[derive(Serialize, Deserialize)]
struct Assumption {
    schema: Option<i32>,
    new: Ids,
}

fn ids_of(mut nodes: Vec<Node>) -> Ids {
    let mut ids = Ids::new();
    schema::each_mut(&mut nodes, "", &mut |key, node| {
        ids.insert(key.to_owned(), node.id);
    });
    ids
}

impl FieldIds {
    pub(crate) fn of(table: Option<&Snapshot>) -> Self {
        Self::following(table.and_then(|table| table.iceberg.as_deref()))
    }

    fn following(table: Option<&Header>) -> Self {
        let of_table = |table: &Header| Self {
            schema: Some(table.metadata().current_schema_id),
            known: ids_of(table.nodes.clone()),
            new: Ids::new(),
            last: table.metadata().last_column_id,
        };
        table.map(of_table).unwrap_or_default()
    }

    /// `fields` with their ids, and the tag for a file that has them.
    pub(crate) fn label(&mut self, fields: &Fields) -> Result<(SchemaRef, (String, String))> {
        let mut nodes: Vec<_> = fields.iter().map(|field| Node::of(field)).collect();
        let assumption = Assumption { schema: self.schema, new: self.number(&mut nodes) };
        let tag = serde_json::to_string(&assumption).map_err(Error::bug)?;
        Ok((Arc::new(Schema::new(schema::labelled(fields, &nodes))), (TAG.to_owned(), tag)))
    }

    /// Returns the ids that the table lacks. Lakemark's own columns come first, or their ids would
    /// depend on how many others a writer has met.
    fn number(&mut self, nodes: &mut [Node]) -> Ids {
        let mut used = Ids::new();
        let own = nodes.iter().position(|node| OWN_COLUMNS.contains(&node.name.as_str()));
        let (users, own) = nodes.split_at_mut(own.unwrap_or(0));
        for nodes in [own, users] {
            schema::each_mut(nodes, "", &mut |key, node| {
                node.id = self.known.get(key).copied().unwrap_or_else(|| {
                    let id = *self.new.entry(key.to_owned()).or_insert_with(|| {
                        self.last = self.last.saturating_add(1);
                        self.last
                    });
                    used.insert(key.to_owned(), id);
                    id
                });
            });
        }
        used
    }
}

/// Gives `nodes`, which are to be the schema of `table`, the ids that `files` were written with.
/// Returns the last id that is in use, or `None` if a file would be read wrongly.
pub(super) fn agree<'a>(
    nodes: &mut [Node],
    table: Option<&Header>,
    files: impl Iterator<Item = &'a DataFile>,
) -> Option<i32> {
    let mut ids = FieldIds::following(table);
    let last_of_table = ids.last;
    let mut assumed = Vec::new();
    for tag in files.filter_map(|file| file.tag(TAG)).collect::<BTreeSet<_>>() {
        let Assumption { schema, new } = serde_json::from_str(tag).ok()?;
        // An id up to the table's last may be that of a dropped field, whose values must stay hidden.
        ids.new.extend(new.clone().into_iter().filter(|(_, id)| *id > last_of_table));
        assumed.extend(new);
        if let Some(earlier) = schema {
            assumed.extend(ids_of(table?.metadata().schema(earlier)?));
        }
    }
    ids.last = ids.new.values().copied().fold(last_of_table, i32::max);
    ids.number(nodes);

    let agreed = ids_of(nodes.to_vec());
    let taken: BTreeSet<_> = agreed.values().collect();
    let holds =
        |(key, id): &(String, i32)| agreed.get(key).map_or(!taken.contains(id), |its| its == id);
    (taken.len() == agreed.len() && assumed.iter().all(holds)).then_some(ids.last)
}
