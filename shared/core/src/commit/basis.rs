//! What a load reads before it classifies anything, and the checks that the config still describes
//! the table.

use std::sync::Arc;

use lakemark_formats::{Field, Schema, same_name};

use super::{Committer, schema::following};
use crate::{
    Error, Result,
    config::Settings,
    ledger::{Head, Manifest, Stored, StoredSchema},
    model::{DatePart, Race, error::shell_word},
    table::Snapshot,
};

/// The head, and a schema that is no older.
#[derive(Clone)]
pub(crate) struct Basis {
    pub(crate) head: Head,
    pub(crate) schema: Arc<Schema>,
    /// What the source is decoded under. It is `schema`, unless a query stands between them.
    pub(crate) source: Arc<Schema>,
    /// See [`StoredSchema::epoch`].
    pub(crate) epoch: u64,
}

impl Basis {
    /// The manifest that a load begins with.
    pub(crate) fn new_manifest(&self) -> Manifest {
        Manifest { schema_epoch: self.epoch, ..Manifest::default() }
    }
}

impl Committer {
    /// Reads the head, and on a job's first run claims its target.
    pub(crate) async fn claimed_head(&self) -> Result<Head> {
        self.claim_target(self.ledger.find_head().await?).await
    }

    async fn claim_target(&self, head: Option<Stored<Head>>) -> Result<Head> {
        let head = match head {
            Some(head) => head,
            None => self.create_head(false).await?,
        };
        let head = self.agree_on_layout(head).await?;
        if head.is_adopting && head.txn == 0 {
            return Err(Error::blocked(format!(
                "adopting the files in {} has not finished. Run `lakemark adopt {}` again",
                self.settings.target, self.settings.name
            )));
        }
        Ok(head)
    }

    /// As [`Self::claimed_head`], with the schema that follows the table's. Fails if rows that are
    /// converted as the config says would not fit the table.
    pub(crate) async fn basis(&self) -> Result<Basis> {
        // A warm process reads the table meanwhile. If that fails, `follow_table` reads it again.
        let glance = async {
            self.table.cached()?;
            self.table.latest().await.ok()?
        };
        let (items, glance) = futures::join!(
            self.ledger.get_raw([self.ledger.head_key(), self.ledger.schema_key()]),
            glance
        );
        let [head, schema] = items?;
        let head = self.claim_target(self.ledger.decode_some(head)?).await?;
        let mut schema = self.ledger.decode_some::<StoredSchema>(schema)?;
        // The two were not read at one instant.
        if schema.as_ref().map_or(0, |schema| schema.value.retyped) < head.retyped {
            schema = self.ledger.get(self.ledger.schema_key()).await?;
        }

        let agrees = |known: &StoredSchema, table: &Snapshot| {
            table.id() == head.table_id
                && table.txn(&head.app_id()) <= head.txn
                && table.check_writable().is_ok()
                && following(known, Some(table)).is_ok_and(|schema| schema == known.schema)
        };
        let (StoredSchema { schema, epoch, .. }, table) = match (schema, glance) {
            (Some(known), Some(table)) if agrees(&known.value, &table) => {
                (known.value, Some(table))
            }
            (known, _) => self.follow_table(&head, known).await?,
        };
        if let Some(table) = &table {
            self.check_partitions(&schema, table)?;
        }
        self.check_declared_types(&schema)?;
        let schema = Arc::new(schema);
        Ok(Basis { head, source: self.source_schema(&schema).await?, schema, epoch })
    }

    /// The ledger's schema, once it has followed the table's.
    pub(crate) async fn followed_schema(&self, head: &Head) -> Result<Schema> {
        Ok(self.followed_table(head).await?.0.schema)
    }

    /// The same with the table, if there is one.
    pub(crate) async fn followed_table(
        &self,
        head: &Head,
    ) -> Result<(StoredSchema, Option<Arc<Snapshot>>)> {
        self.follow_table(head, self.ledger.get(self.ledger.schema_key()).await?).await
    }

    /// Makes the checks of [`Self::basis`], and changes nothing.
    pub(crate) async fn check_config(&self, head: &Head) -> Result<()> {
        if !self.may_take_layout(head).await? {
            return Err(self.fixed_layout(head));
        }
        let schema = self.current_schema().await?.schema;
        if let Some(table) = self.table.latest().await? {
            self.check_partitions(&schema, &table)?;
        }
        self.check_declared_types(&schema)
    }

    fn has_layout_of(&self, head: &Head) -> bool {
        head.format == self.settings.table_format && head.partition_by == self.settings.partition_by
    }

    /// The format and the partitions are free until the table exists. After that, the partitions
    /// may change only to those that another engine has given the table.
    async fn may_take_layout(&self, head: &Head) -> Result<bool> {
        if head.txn == 0 || self.has_layout_of(head) {
            return Ok(true);
        }
        if head.format != self.settings.table_format {
            return Ok(false);
        }
        let wanted = &self.settings.partition_by;
        Ok(self.checked_table(head).await?.is_some_and(|table| {
            let actual = table.partition_columns();
            actual.len() == wanted.len() && actual.iter().zip(wanted).all(|(a, b)| same_name(a, b))
        }))
    }

    /// Gives the head the config's layout. Batches that were opened under another are then refused.
    pub(crate) async fn agree_on_layout(&self, mut head: Stored<Head>) -> Result<Head> {
        while !self.has_layout_of(&head.value) {
            if !self.may_take_layout(&head.value).await? {
                return Err(self.fixed_layout(&head.value));
            }
            let changed = Head {
                format: self.settings.table_format,
                partition_by: self.settings.partition_by.clone(),
                generation: head.value.generation + 1,
                ..head.value
            };
            if self.ledger.swap(self.ledger.head_key(), Some(head.revision), &changed).await?
                == Race::Won
            {
                return Ok(changed);
            }
            head = self.ledger.head().await?;
        }
        Ok(head.value)
    }

    fn fixed_layout(&self, head: &Head) -> Error {
        let Settings { name, table_format, .. } = &*self.settings;
        let remedy = match head.format == *table_format {
            true => format!(
                "Set `partition_by` back, or rewrite the table with `lakemark repartition {}`",
                shell_word(name)
            ),
            false => {
                "The format cannot change, so set it back, or load a new job into a new target"
                    .to_owned()
            }
        };
        Error::config(format!(
            "job {name:?} made its table with table_format = \"{}\" and partition_by = {:?}. {remedy}",
            head.format.name(),
            head.partition_by
        ))
    }

    fn check_partitions(&self, schema: &Schema, table: &Snapshot) -> Result<()> {
        let parts = &self.settings.shaping.date_parts;
        let is_unknown =
            |it: &Field| !DatePart::hidden_columns(parts, &schema.stored()).contains(&it.name);
        if let Some(Field { name, .. }) = table.hidden_columns().into_iter().find(is_unknown) {
            let (source, unit) = name.rsplit_once('_').unwrap_or_default();
            return Err(Error::config(format!(
                "the table of job {:?} is partitioned by the {unit} of {source:?} in UTC. Have \
                 \"{unit}({source})\" in `partition_by`, and leave `time_zone` out",
                self.settings.name
            )));
        }
        let wanted = &self.settings.partition_by;
        let actual = table.partition_columns();
        let in_table = |name: &String| schema.column(name).map(|column| &column.name);
        if wanted.iter().map(in_table).eq(actual.iter().map(Some)) {
            return Ok(());
        }
        Err(Error::config(format!(
            "another engine has changed the partitions of job {:?}'s table from {wanted:?} to \
             {actual:?}. Set partition_by = {actual:?}",
            self.settings.name
        )))
    }

    /// Under the table's type, a value would be read otherwise than was declared: `007` as 7.
    pub(crate) fn check_declared_types(&self, schema: &Schema) -> Result<()> {
        for declared in &self.settings.table_options().columns {
            let mut concerned = schema.as_declared(declared);
            let Some((column, ty)) = &concerned.find(|(column, ty)| column.ty.contradicts(ty))
            else {
                continue;
            };

            let retype = shell_word(&format!("{}={}", column.name, column.ty.as_declared(ty)));
            let retype = format!(
                "Retype it with `lakemark schema {} --retype {retype}`",
                self.settings.name
            );
            let redeclare = format!("declare it as {} under `columns`", column.ty);
            let remedy = match (declared.names_folder, declared.implied) {
                (true, _) => format!("A partition column cannot be retyped, so {redeclare}"),
                (false, true) => retype,
                (false, false) => format!("{retype}, or {redeclare}"),
            };
            return Err(Error::config(format!(
                "the table has the column {:?} as {}, and the job's options make it {ty}. {remedy}",
                column.name, column.ty
            )));
        }
        Ok(())
    }
}
