//! Retyping, renaming and dropping columns at a user's request.

use std::sync::Arc;

use lakemark_formats::{Alteration, ColumnChange, FieldPath, Schema, Type, is_at_or_below};
use serde::Serialize;

use super::Maintenance;
use crate::{
    Deadline, Error, Result,
    config::suggest,
    ledger::Head,
    model::{error::warn_on_error, rows::SEQUENCE},
    rewrite::{Alter, Counts, Recipe},
};

/// What some changes of columns did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Altered {
    /// The first of `changes`, where the first release's answer has it.
    #[serde(flatten)]
    first: ChangedColumn,
    pub changes: Vec<ChangedColumn>,
    pub rows: u64,
    /// Values that came back from `_rescued`.
    pub restored: u64,
    /// Values that a new type cannot hold, and that went there.
    pub rescued: u64,
    /// The files that are held for these columns, and are worth another try.
    pub held: Vec<String>,
}

/// One change.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ChangedColumn {
    /// As it was called.
    pub column: String,
    /// `retype`, `rename` or `drop`.
    pub change: &'static str,
    /// Its type so far.
    pub from: String,
    /// Its new type or name; empty if it is dropped.
    pub to: String,
}

impl ChangedColumn {
    fn new(path: &FieldPath, ty: &Type, alteration: &Alteration) -> Self {
        let (change, to) = match alteration {
            Alteration::Retype(ty) => ("retype", ty.to_string()),
            Alteration::Rename(name) => ("rename", name.clone()),
            Alteration::Drop => ("drop", String::new()),
        };
        Self { column: path.to_string(), change, from: ty.to_string(), to }
    }
}

fn is_retype(change: &ColumnChange) -> bool {
    matches!(change.alteration, Alteration::Retype(_))
}

impl Maintenance {
    /// Makes `changes` in one commit, and brings back the rescued values that then fit.
    pub(crate) async fn alter(
        &self,
        changes: &[ColumnChange],
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Altered> {
        if self.settings.is_derived() {
            return Err(Error::config(
                "a derived table has the columns and types of its query. Change or cast the column there",
            ));
        }
        let head = self.head_for_names(dry_run, deadline).await?;
        let schema = Arc::new(self.committer.current_schema().await?.schema);
        let source = self.committer.source_schema(&schema).await?;
        let renames: Vec<_> = changes
            .iter()
            .filter(|it| matches!(it.alteration, Alteration::Rename(_)))
            .cloned()
            .collect();
        // A later change may use the name that a rename gives.
        let renamed = schema.altered(&renames).map_or(Schema::clone(&schema), |it| it.schema);

        let (mut done, mut of_table, mut of_source) = (Altered::default(), Vec::new(), Vec::new());
        for change in changes {
            // Under a query, the name may be that of the table's column, of the source's, or of both.
            let ours = schema.find(&change.path).or_else(|| renamed.find(&change.path));
            let is_its_source = |(_, ty): &(_, Type)| {
                self.settings.shaping.sql.is_some()
                    && is_retype(change)
                    && ours.as_ref().is_none_or(|ours| ours.1 == *ty)
            };
            let theirs = source.find(&change.path).filter(is_its_source);
            of_source.extend(theirs.is_some().then(|| change.clone()));
            let Some((path, ty)) = ours.as_ref().or(theirs.as_ref()) else {
                let nearest =
                    suggest(&change.path, schema.columns.iter().map(|it| it.name.as_str()));
                return Err(Error::config(format!(
                    "job {:?} has no column {:?}{nearest}",
                    self.settings.name, change.path
                )));
            };
            done.changes.push(ChangedColumn::new(path, ty, &change.alteration));
            if ours.is_none() {
                tracing::info!(
                    "{:?} is a column of the source, so no row is rewritten",
                    change.path
                );
                continue;
            }
            self.check_change(&head, &renamed, change).await?;
            of_table.push(change.clone());
        }
        let after = schema.altered(&of_table).map_err(Error::config)?.schema;

        if !dry_run && !of_source.is_empty() {
            self.committer.retype_source(&source, &of_source).await?;
        }
        let Counts { rows, moved } = self.alter_table(&head, of_table, dry_run, deadline).await?;
        if let Err(error) = self.committer.check_declared_types(&after) {
            tracing::warn!("loads stop until the config agrees with the table: {error}");
        }
        // A hold without a cause may be about any column, and trying it again does no harm.
        let mut held = self.ledger.held_files().await?;
        held.retain(|held| {
            held.cause
                .as_ref()
                .is_none_or(|cause| done.changes.iter().any(|it| cause.concerns(&it.column)))
        });
        Ok(Altered {
            first: done.changes.first().cloned().unwrap_or_default(),
            rows,
            restored: moved.restored,
            rescued: moved.rescued,
            held: held.into_iter().map(|held| held.file).collect(),
            ..done
        })
    }

    /// The head, for a command that names columns. A rename that has reached the table and not yet the
    /// ledger would hide the old name, so its commit is finished first.
    pub(super) async fn head_for_names(&self, dry_run: bool, deadline: &Deadline) -> Result<Head> {
        let head = self.ledger.head().await?.value;
        if dry_run || head.plan.is_none() {
            return Ok(head);
        }
        Ok(self.committer.finished_head(&self.runtime.new_id(), deadline).await?.value)
    }

    async fn alter_table(
        &self,
        head: &Head,
        changes: Vec<ColumnChange>,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Counts> {
        if changes.is_empty() {
            return Ok(Counts::default());
        }
        let alter = Alter::new(changes);
        if dry_run {
            return match self.committer.checked_table(head).await? {
                Some(table) => alter.try_out(&self.committer, head, &table, deadline).await,
                None => Ok(Counts::default()),
            };
        }
        self.committer.claimed_head().await?;
        let rewritten =
            self.rewrite_table(async |_| Ok(Recipe::Alter(alter.clone())), deadline).await?;
        warn_on_error("update the catalog", self.registrar.register_table().await);
        Ok(rewritten.counts)
    }

    /// Refuses a change after which the job could not go on as its config says.
    async fn check_change(
        &self,
        head: &Head,
        schema: &Schema,
        change: &ColumnChange,
    ) -> Result<()> {
        let (settings, name) = (&self.settings, &change.path);
        let Some((path, old)) = schema.find(name) else { return Ok(()) };
        let is_it = |other: &str| schema.find(other).is_some_and(|(other, _)| other == path);
        let is_within = |other: &str| {
            schema.find(other).is_some_and(|(other, _)| {
                is_at_or_below(&other.to_string().replace("[]", ""), &path.to_string())
            })
        };
        let is_partition =
            settings.partition_by.iter().chain(&head.partition_by).any(|it| is_it(it));
        let has_parts = settings.shaping.date_parts.iter().any(|part| is_it(part.source()));
        let orders = settings.changes.order_by.as_deref().is_some_and(is_it);

        let fault = match &change.alteration {
            _ if is_partition => {
                "divides the table into folders. Take it out of `partition_by`, and run \
                 `lakemark repartition` first"
                    .to_owned()
            }
            Alteration::Retype(ty) if has_parts && !matches!(ty, Type::Date | Type::Timestamp) => {
                return Err(Error::config(format!(
                    "`partition_by` takes a part of {name:?}, so it must stay a date or a \
                     timestamp"
                )));
            }
            Alteration::Retype(Type::String)
                if orders && !matches!(old, Type::String | Type::Unknown) =>
            {
                "orders versions, and as text 4 would outrank 10. Choose a type of number or \
                 time"
                    .to_owned()
            }
            Alteration::Retype(_) => return Ok(()),
            _ if settings.log().is_some() => {
                "is a column of a captured table, whose copy would bring it back. Use `rename` \
                 or `drop` in the config"
                    .to_owned()
            }
            _ if has_parts => {
                "has a part in `partition_by`. Take that out, and run `lakemark repartition` \
                 first"
                    .to_owned()
            }
            alteration => {
                let key = self.manifests.source_checkpoint(head).await?.key;
                let mut keys = key
                    .iter()
                    .chain(&settings.changes.primary_key)
                    .chain(&settings.changes.order_by);
                if keys.any(|key| is_within(key)) || is_it(SEQUENCE) {
                    "identifies or orders the rows of an upsert, which remembers deleted rows by \
                     that name. Give readers another name in a view"
                        .to_owned()
                } else if let Some(user) = self.user_of(head, alteration, is_within).await? {
                    format!("is named by {user}")
                } else {
                    return Ok(());
                }
            }
        };
        Err(Error::config(format!("{name:?} {fault}")))
    }

    /// What would not find a column after `alteration`, and what to do about that. Most options
    /// find a renamed column by its old name.
    async fn user_of(
        &self,
        head: &Head,
        alteration: &Alteration,
        is_meant: impl Fn(&str) -> bool,
    ) -> Result<Option<&'static str>> {
        let (settings, drops) = (&self.settings, *alteration == Alteration::Drop);
        let shaping = &settings.shaping;
        let of_table = shaping.filter.iter().filter(|_| shaping.sql.is_none());
        let conditions = of_table
            .chain(&settings.changes.delete_when)
            .chain(shaping.rules.iter().map(|it| &it.check));
        let mut declared = settings.table_options().columns.iter().filter(|it| is_meant(&it.name));
        let users = [
            (
                settings.compaction.sort_by.iter().any(|it| is_meant(it)),
                "`compaction.sort_by`. Take it out there first",
            ),
            (
                drops && conditions.flat_map(|it| it.columns()).any(|it| is_meant(it)),
                "`filter`, `delete_when` or `expect`. Take it out there first",
            ),
            (
                declared.any(|it| drops || it.name.contains('.')),
                "`columns` or `hash`. Take it out there first",
            ),
            (
                drops && self.committer.erasures(head).await?.paths().any(|it| is_meant(it)),
                "an erasure, whose rows would come back without it, so it must stay",
            ),
        ];
        Ok(users.into_iter().find(|(is_so, _)| *is_so).map(|(_, user)| user))
    }
}
