//! The columns of a source whose rows go through a query. No table has them, so the ledger keeps
//! them: each file is then read under the same types, and has null for the columns that it lacks.

use std::sync::Arc;

use lakemark_formats::{ColumnChange, Needs, Schema};

use super::{
    Committer,
    schema::{is_too_large, too_large},
};
use crate::{
    Result,
    ledger::{SchemaOf, Stored},
    model::{RunId, rows::SEQUENCE},
};

impl Committer {
    fn has_own_source_schema(&self) -> bool {
        self.settings.shaping.sql.is_some() && !self.settings.is_derived()
    }

    /// What the job's source is decoded under, given the schema of its `table`.
    pub(crate) async fn source_schema(&self, table: &Arc<Schema>) -> Result<Arc<Schema>> {
        if !self.has_own_source_schema() {
            return Ok(table.clone());
        }
        let schema = match self.ledger.get::<Schema>(self.ledger.source_schema_key()).await? {
            Some(stored) => stored.value,
            // The job is new, or has loaded its source as it was until now.
            None => {
                let mut schema = Schema::clone(table);
                schema.columns.retain(|column| column.name != SEQUENCE);
                schema
            }
        };
        Ok(Arc::new(self.as_declared(schema)))
    }

    /// No row is stored under these types, so the config may change them at any time.
    fn as_declared(&self, mut schema: Schema) -> Schema {
        for declared in &self.settings.read.columns {
            for (column, ty) in schema.clone().as_declared(declared) {
                schema = schema.retyped(&column.name, &column.ty.as_declared(&ty));
            }
        }
        schema
    }

    /// As [`Self::grow_schema`], for what the source is decoded under.
    pub(crate) async fn grow_source_schema(&self, wanted: &Schema, run: &RunId) -> Result<Schema> {
        if !self.has_own_source_schema() {
            return self.grow_schema(wanted, run).await;
        }
        let mut is_refused = false;
        let grown = self.change_source_schema(|stored| {
            let joined = self.as_declared(stored.cloned().unwrap_or_default()).joined(wanted)?;
            is_refused = is_too_large(&joined);
            (!is_refused && stored != Some(&joined)).then_some(joined)
        });
        let grown = grown.await?;
        if is_refused { Err(too_large()) } else { Ok(self.as_declared(grown)) }
    }

    /// Has later files read under types that meet `needs`.
    pub(crate) async fn widen_source(&self, needs: &Needs) -> Result<()> {
        let known = self.source_schema(&Arc::new(self.current_schema().await?.schema)).await?;
        let widen = |stored: Option<&Schema>| {
            let schema = stored.unwrap_or(&known);
            Some(schema.widened(&schema.widenings(needs)))
        };
        self.change_source_schema(widen).await.map(drop)
    }

    /// Has later files read under other types. `known` is the schema as it was last read.
    pub(crate) async fn retype_source(
        &self,
        known: &Schema,
        retypes: &[ColumnChange],
    ) -> Result<()> {
        let retype =
            |stored: Option<&Schema>| Some(stored.unwrap_or(known).altered(retypes).ok()?.schema);
        self.change_source_schema(retype).await.map(drop)
    }

    async fn change_source_schema(
        &self,
        change: impl FnMut(Option<&Schema>) -> Option<Schema>,
    ) -> Result<Schema> {
        let key = self.ledger.source_schema_key();
        let known = self.ledger.get(key.clone()).await?;
        let revision = Stored::revision_of(&known);
        let Some(stored) = self.ledger.update(key, known, change).await? else {
            return Ok(Schema::default());
        };
        if Some(stored.revision) != revision {
            self.manifests.copy_schema(SchemaOf::Source, stored.revision, &stored.value).await?;
        }
        Ok(stored.value)
    }
}
