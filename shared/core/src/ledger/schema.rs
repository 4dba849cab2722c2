//! The job's schema, and the history of its changes.

use lakemark_formats::Schema;
use serde::{Deserialize, Serialize};

use super::{JobLedger, Manifest, is_default};
use crate::{
    Result,
    model::{RunId, Time, error::some_of},
    ports::Key,
};

const HISTORY_KEPT: usize = 50;

/// The ledger's item for a job's schema.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StoredSchema {
    pub(crate) schema: Schema,
    /// The head's sequence at the last retype.
    pub(crate) retyped: u64,
    /// Rises when the schema gives way to a table that names or types a column otherwise. Rows that
    /// were converted in an earlier epoch are refused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) epoch: u64,
    /// How often loads have added to it.
    #[serde(default)]
    pub(crate) growths: u64,
    pub(crate) history: Vec<SchemaChange>,
}

/// One step in a schema's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SchemaChange {
    pub at: Time,
    pub run_id: String,
    pub change: String,
}

impl StoredSchema {
    pub(crate) fn changed(&self, schema: Schema, change: SchemaChange) -> Self {
        let mut history = self.history.clone();
        if !change.change.is_empty() {
            history.push(change);
        }
        history.drain(..history.len().saturating_sub(HISTORY_KEPT));
        Self { schema, history, ..*self }
    }

    /// What a commit records in the table to say that it gave the table every column of this
    /// schema.
    pub(crate) fn mark(&self) -> u64 {
        self.growths + 1
    }
}

impl JobLedger {
    pub(crate) fn schema_key(&self) -> Key {
        self.key("job", "schema")
    }

    pub(crate) async fn stored_schema(&self) -> Result<StoredSchema> {
        Ok(self.get(self.schema_key()).await?.map(|stored| stored.value).unwrap_or_default())
    }

    /// The item in which a job with a query keeps the columns of its source.
    pub(crate) fn source_schema_key(&self) -> Key {
        self.key("job", "source schema")
    }

    /// Records the new columns of the batch at `sequence`, unless a finisher has already.
    pub(crate) async fn record_retype(
        &self,
        sequence: u64,
        manifest: &Manifest,
        run: &RunId,
    ) -> Result<()> {
        let known = self.get::<StoredSchema>(self.schema_key()).await?;
        let retyped = self.update(self.schema_key(), known, |stored| {
            let stored = Some(stored.cloned().unwrap_or_default())
                .filter(|stored| stored.retyped < sequence)?;
            let change = match &manifest.retype {
                Some((column, ty)) => format!("retyped {column} to {ty}"),
                None if !manifest.alteration.is_empty() => manifest.alteration.clone(),
                None if manifest.widened.is_empty() => {
                    "took the columns of its query or source".to_owned()
                }
                None => format!("widened {}", some_of(&manifest.widened)),
            };
            let change = SchemaChange { at: self.runtime.now(), run_id: run.to_string(), change };
            Some(StoredSchema {
                retyped: sequence,
                ..stored.changed(manifest.applied_to(stored.schema.clone()), change)
            })
        });
        retyped.await.map(drop)
    }
}
