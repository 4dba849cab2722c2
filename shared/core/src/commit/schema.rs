//! Agreeing on a schema: among workers before any writes a new column, and with the table.

use std::{collections::BTreeMap, sync::Arc};

use lakemark_formats::{Field, Schema, Type};

use super::Committer;
use crate::{
    Error, Result,
    ledger::{Head, SchemaChange, Stored, StoredSchema},
    model::{EventKind, Race, RunId, error::some_of},
    table::Snapshot,
};

/// DynamoDB's items hold 400 KB.
const SCHEMA_BYTES: usize = 340_000;
/// How much of a type, and of a whole change, the history spells out.
const TYPE_CHARS: usize = 40;
const CHANGE_CHARS: usize = 600;

/// The schema with the columns of `table`, which is the authority on those that it has. A column
/// that it lacks is either yet to be committed or, if none is, was dropped by another engine.
pub(crate) fn following(stored: &StoredSchema, table: Option<&Snapshot>) -> Result<Schema> {
    let Some(table) = table else { return Ok(stored.schema.clone()) };
    let columns = table.user_columns()?;
    let schema = stored.schema.following(&columns);
    let is_all_committed = table.txn(&table.schema_mark_id()) == stored.mark();
    Ok(if is_all_committed { schema.within(&columns) } else { schema })
}

/// Adds to `found` the dotted name and the type of each typed field, however deeply nested.
fn leaves(fields: &[Field], prefix: &str, found: &mut Vec<(String, String)>) {
    for field in fields {
        match &field.ty {
            Type::Struct(inner) => leaves(inner, &format!("{prefix}{}.", field.name), found),
            Type::Unknown | Type::Dropped => {}
            ty => found.push((
                format!("{prefix}{}", field.name),
                ty.to_string().chars().take(TYPE_CHARS).collect(),
            )),
        }
    }
}

pub(super) fn too_large() -> Error {
    Error::content(
        "its columns would make the schema too large for the ledger. \
         Leave some out with `select` or `drop`",
    )
}

pub(crate) fn is_too_large(schema: &Schema) -> bool {
    serde_json::to_vec(schema).is_ok_and(|text| text.len() > SCHEMA_BYTES)
}

/// The columns and nested fields that `after` adds, in words; empty if none has a type.
fn additions(before: &Schema, after: &Schema) -> String {
    let mut old = Vec::new();
    let mut new = Vec::new();
    leaves(&before.columns, "", &mut old);
    leaves(&after.columns, "", &mut new);
    let old: BTreeMap<_, _> = old.into_iter().collect();
    let added = some_of(
        new.iter()
            .filter(|(name, ty)| old.get(name) != Some(ty))
            .map(|(name, ty)| format!("{name} {ty}")),
    );
    added.chars().take(CHANGE_CHARS).collect()
}

impl Committer {
    /// The schema that the next load would begin with. Nothing is written.
    pub(crate) async fn current_schema(&self) -> Result<StoredSchema> {
        let stored = self.ledger.stored_schema().await?;
        let table = if self.settings.has_table() { self.table.latest().await? } else { None };
        Ok(StoredSchema { schema: following(&stored, table.as_deref())?, ..stored })
    }

    /// Gives the ledger's schema whatever another engine has changed in the table's, and returns it
    /// with the table.
    ///
    /// The item is read before the table, and replaced only if it is still as it was read.
    /// Otherwise a table from before a retype could undo that retype in the ledger.
    pub(super) async fn follow_table(
        &self,
        head: &Head,
        mut known: Option<Stored<StoredSchema>>,
    ) -> Result<(StoredSchema, Option<Arc<Snapshot>>)> {
        loop {
            let revision = Stored::revision_of(&known);
            let stored = known.map(|known| known.value).unwrap_or_default();
            let table = if head.txn > 0 { self.checked_table(head).await? } else { None };
            let schema = following(&stored, table.as_deref())?;
            if schema == stored.schema {
                return Ok((stored, table));
            }
            if is_too_large(&schema) {
                return Err(Error::blocked(format!(
                    "the table of job {:?} has gained more columns than the ledger can hold. \
                     Drop some with the engine that added them",
                    self.settings.name
                )));
            }

            let epoch = stored.epoch + u64::from(!schema.covers(&stored.schema));
            let change = match additions(&stored.schema, &schema) {
                none if none.is_empty() => {
                    format!("dropped, as the table has, {}", additions(&schema, &stored.schema))
                }
                added => format!("took from the table {added}"),
            };
            let change = SchemaChange { at: self.runtime.now(), run_id: String::new(), change };
            let followed = StoredSchema { epoch, ..stored.changed(schema, change) };
            if self.ledger.swap(self.ledger.schema_key(), revision, &followed).await? == Race::Won {
                return Ok((followed, table));
            }
            known = self.ledger.get(self.ledger.schema_key()).await?;
        }
    }

    /// Adds `wanted`'s columns, and returns the job's schema. It covers `wanted` unless another
    /// worker decided otherwise.
    pub(crate) async fn grow_schema(&self, wanted: &Schema, run: &RunId) -> Result<Schema> {
        let known = self.ledger.get::<StoredSchema>(self.ledger.schema_key()).await?;
        let mut news = None;
        let mut is_refused = false;
        let grown = self.ledger.update(self.ledger.schema_key(), known, |stored| {
            let stored = stored.cloned().unwrap_or_default();
            let joined = stored.schema.joined(wanted).filter(|joined| *joined != stored.schema)?;
            is_refused = is_too_large(&joined);
            if is_refused {
                return None;
            }

            let added = additions(&stored.schema, &joined);
            let change = if added.is_empty() { added } else { format!("added {added}") };
            let is_news = !stored.schema.columns.is_empty() && !change.is_empty();
            news = is_news.then(|| change.clone());
            let change = SchemaChange { at: self.runtime.now(), run_id: run.to_string(), change };
            Some(StoredSchema { growths: stored.growths + 1, ..stored.changed(joined, change) })
        });
        let grown = grown.await?;
        if is_refused {
            return Err(too_large());
        }

        if let Some((change, stored)) = news.zip(grown.as_ref()) {
            tracing::info!("the schema changed: {change}");
            self.outbox
                .notice(
                    EventKind::SchemaChange,
                    &format!("{run}-{}", stored.revision),
                    run,
                    [change],
                )
                .await;
        }
        Ok(grown.map(|stored| stored.value.schema).unwrap_or_default())
    }
}
