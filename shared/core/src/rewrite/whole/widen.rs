//! Giving columns wider types. Every data file is rewritten, since the readers of a Delta table at
//! version 1, and of plain Parquet, expect one type in all.

use std::sync::Arc;

use arrow::datatypes::Schema as ArrowSchema;
use lakemark_formats::{Needs, Schema, Widening, stored_fields, widen};
use serde::{Deserialize, Serialize};

use super::{Bin, Plan, convert::Convert};
use crate::{
    Error, Result,
    commit::OpenBatch,
    ledger::{Head, Manifest},
    model::{DataFile, EventKind, Outgrown, digest::digest},
    rewrite::Rewriter,
    table::Snapshot,
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Widen {
    needs: Needs,
    /// What the bins were written under.
    pub(crate) widenings: Vec<Widening>,
    /// The paths for which no type holds both the old values and the new.
    pub(crate) unmet: Vec<String>,
}

impl Widen {
    pub(crate) fn new(needs: Needs) -> Self {
        Self { needs, widenings: Vec::new(), unmet: Vec::new() }
    }

    /// Chooses the types.
    pub(super) fn plan(&mut self, schema: &Schema, table: Option<&Snapshot>) -> Result<Plan> {
        if table.is_some_and(Snapshot::is_append_only) {
            self.needs.rule_out(|_| true);
        }
        let earlier = std::mem::replace(&mut self.widenings, schema.widenings(&self.needs));
        self.unmet = self.needs.unmet(schema);
        Ok(match table {
            _ if self.widenings.is_empty() => Plan::Nothing,
            Some(table) if !table.is_changed_by(&self.widenings)? => Plan::SchemaOnly,
            _ if earlier == self.widenings => Plan::GoOn,
            _ => Plan::StartAgain,
        })
    }

    /// `None` if a value of `files` would change, and so needs another type than was chosen.
    pub(super) async fn rewrite(
        &mut self,
        rewriter: &Rewriter<'_>,
        files: Vec<DataFile>,
    ) -> Result<Option<Bin>> {
        let Rewriter { batch, table, reader } = rewriter;
        let wider = Schema { columns: table.columns()? }.widened(&self.widenings);
        let schema = Arc::new(ArrowSchema::new(stored_fields(&wider.columns)));
        let (widenings, zone) = (self.widenings.clone(), batch.committer.settings.read.time_zone);
        let convert: Convert = Arc::new(move |rows, _| {
            let outgrown = |needs| Error::from(Outgrown { needs, is_of_source: false });
            widen(&rows, &widenings, zone)?.map_err(outgrown)
        });
        let layout = (schema, table.partition_columns().to_vec());
        let written = rewriter.convert((reader, files), &convert, layout).await;
        match written.as_ref().err().and_then(Error::outgrown) {
            Some(outgrown) => {
                self.needs.learn(outgrown.needs.clone());
                Ok(None)
            }
            None => written.map(Some),
        }
    }

    pub(super) async fn finish(&self, batch: &OpenBatch<'_>, head: &Head, manifest: &mut Manifest) {
        // Before the seal, and named so that another attempt at the same change repeats the name.
        let id = digest(format!("{}{:?}", head.generation, self.widenings).as_bytes());
        let words = self.widenings.iter().map(|widening| format!("widened {widening}"));
        batch
            .committer
            .outbox
            .notice(EventKind::SchemaChange, &id, &batch.status().run, words)
            .await;
        manifest.widened.clone_from(&self.widenings);
    }
}
