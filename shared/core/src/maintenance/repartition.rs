//! Giving a table the partitions that the config names.

use serde::Serialize;

use super::Maintenance;
use crate::{
    Deadline, Result,
    model::DatePart,
    rewrite::{Recipe, Repartition},
    table::{Snapshot, partition},
};

/// What a repartition did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Repartitioned {
    /// The partition columns before and after.
    pub from: Vec<String>,
    pub to: Vec<String>,
    /// `false` if the table is partitioned so already.
    pub rewrites: bool,
    pub rows: u64,
    pub partitions: usize,
    /// Rows with a value that can name no folder, and that went to `_rescued`.
    pub rescued: u64,
    /// Columns that seem to have been parts of a date, which loads no longer fill.
    pub unfilled: Vec<String>,
}

impl Maintenance {
    pub(crate) async fn repartition(
        &self,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Repartitioned> {
        let (settings, committer) = (&self.settings, &self.committer);
        let head = committer.finished_head(&self.runtime.new_id(), deadline).await?;
        let mut done = Repartitioned {
            from: head.value.partition_by.clone(),
            to: settings.partition_by.clone(),
            ..Repartitioned::default()
        };
        let table = match head.value.format == settings.table_format {
            true => committer.checked_table(&head.value).await?,
            false => None,
        };
        let Some(table) = table else {
            return committer.check_config(&head.value).await.map(|()| done);
        };

        // A part of a date may have been worked out in another zone.
        done.rewrites = done.from != done.to
            || table.partition_columns().len() != done.to.len()
            || !settings.shaping.date_parts.is_empty();
        done.unfilled = self.unfilled_parts(&table).await?;
        let recipe = Repartition::new(settings);
        let counts = match (done.rewrites, dry_run) {
            (false, _) => Default::default(),
            (true, true) => {
                let counts;
                (counts, done.partitions) = recipe.try_out(committer, &table, deadline).await?;
                counts
            }
            (true, false) => {
                self.rewrite_table(async |_| Ok(Recipe::Repartition(recipe.clone())), deadline)
                    .await?
                    .counts
            }
        };
        if !dry_run {
            // Even if nothing was rewritten, since an earlier attempt may have ended just before this.
            let updated = self.registrar.register_anew().await;
            updated.map_err(|error| {
                error
                    .about("the table is repartitioned, but the catalog is not")
                    .and(". Mend that, and run this again")
            })?;
            let table = self.table.latest().await?.unwrap_or_default();
            done.partitions = partition::group(&table, table.files())?.len();
        }
        Ok(Repartitioned { rows: counts.rows, rescued: counts.moved.rescued, ..done })
    }

    /// They are kept, since nothing tells them from a source's own columns of those names.
    async fn unfilled_parts(&self, table: &Snapshot) -> Result<Vec<String>> {
        let (stored, hidden) =
            (self.committer.current_schema().await?.schema.stored(), table.hidden_columns());
        let is_unfilled = |name: &&String| {
            let is_kept = !self.settings.partition_by.contains(name)
                && hidden.iter().all(|it| it.name != **name);
            is_kept && DatePart::may_be_called(name, &stored)
        };
        Ok(table.partition_columns().iter().filter(is_unfilled).cloned().collect())
    }
}
