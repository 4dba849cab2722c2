//! Renaming, dropping and retyping columns and nested fields.

use std::sync::Arc;

use arrow::{
    array::{RecordBatch, new_null_array},
    datatypes::Schema as ArrowSchema,
};
use futures::TryStreamExt;
use lakemark_formats::{
    Alteration, Altered, ColumnChange, Field, Moved, RESCUED, Schema, conform, join_rescued,
    retype_within, stored_fields, under_current_names,
};
use serde::{Deserialize, Serialize};

use super::{
    Bin, Counts, Plan,
    cast::ColumnCast,
    convert::{Convert, each_converted},
};
use crate::{
    Deadline, Error, Result,
    commit::{Committer, OpenBatch},
    config::Settings,
    ledger::{Head, Manifest},
    model::{DataFile, error::some_of, rows::with_columns},
    rewrite::Rewriter,
    table::{Snapshot, TableReader},
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Alter {
    pub(super) changes: Vec<ColumnChange>,
    /// Each column that is concerned, as it was and as the bins have it.
    columns: Vec<(Field, Field)>,
}

/// The changes, for the rows of one schema.
struct Conversion {
    settings: Arc<Settings>,
    altered: Altered,
    /// One for each whole column that is retyped.
    casts: Vec<ColumnCast>,
}

impl Alter {
    pub(crate) fn new(changes: Vec<ColumnChange>) -> Self {
        Self { changes, columns: Vec::new() }
    }

    pub(super) fn plan(&mut self, schema: &Schema) -> Result<Plan> {
        let Altered { schema: after, retypes, .. } =
            schema.altered(&self.changes).map_err(Error::config)?;
        let is_concerned = |(old, new): &(Field, Field)| {
            old != new || retypes.iter().any(|(path, _)| path.column == new.name)
        };
        let pairs = schema.columns.iter().cloned().zip(after.columns);
        let earlier = std::mem::replace(&mut self.columns, pairs.filter(is_concerned).collect());
        Ok(match &self.columns {
            columns if columns.is_empty() => Plan::Nothing,
            columns if *columns == earlier => Plan::GoOn,
            _ => Plan::StartAgain,
        })
    }

    fn conversion(&self, settings: &Arc<Settings>, schema: &Schema) -> Result<Conversion> {
        let altered = schema.altered(&self.changes).map_err(Error::config)?;
        let whole = altered.retypes.iter().filter(|(path, _)| !path.is_nested());
        let casts = whole.filter_map(|(path, ty)| {
            let old = Field::called(&altered.renamed.columns, &path.column)?;
            Some(ColumnCast::new(
                old,
                &Field { ty: ty.clone(), ..old.clone() },
                &altered.renamed,
                settings,
            ))
        });
        Ok(Conversion { settings: settings.clone(), casts: casts.collect(), altered })
    }

    pub(super) async fn rewrite(
        &self,
        rewriter: &Rewriter<'_>,
        schema: &Schema,
        files: Vec<DataFile>,
    ) -> Result<Bin> {
        let conversion = self.conversion(&rewriter.batch.committer.settings, schema)?;
        let whole = self.columns.iter().filter(|(_, new)| {
            new.is_dropped() || conversion.casts.iter().any(|cast| cast.column() == new.name)
        });
        let reader =
            rewriter.reader.clone().for_retyping(whole.map(|(old, _)| old.name.clone()).collect());

        let mut fields = reader.schema.fields().to_vec();
        for (old, new) in &self.columns {
            let place = fields.iter().position(|field| *field.name() == old.name);
            fields
                .splice(place.map_or(0..0, |at| at..at + 1), stored_fields([new]).iter().cloned());
        }
        let layout =
            (Arc::new(ArrowSchema::new(fields)), rewriter.table.partition_columns().to_vec());
        let convert: Convert = Arc::new(move |rows, moved| conversion.apply(&rows, moved));
        rewriter.convert((&reader, files), &convert, layout).await
    }

    /// What [`Self::rewrite`] would count, from only the columns that are concerned.
    pub(crate) async fn try_out(
        mut self,
        committer: &Committer,
        head: &Head,
        table: &Snapshot,
        deadline: &Deadline,
    ) -> Result<Counts> {
        let schema = committer.current_schema().await?.schema;
        self.plan(&schema)?;
        self.check_tombstones(committer, head, &schema).await?;
        let conversion = self.conversion(&committer.settings, &schema)?;
        let names = self.columns.iter().map(|(old, _)| old.name.as_str()).chain([RESCUED]);
        let reader = TableReader::of(&committer.io, &committer.settings.target, table)?;
        let source = (&reader.only(&names.collect::<Vec<_>>()), table.files().cloned().collect());
        let convert: Convert = Arc::new(move |rows, moved| conversion.apply(&rows, moved));
        each_converted(committer, source, &convert, deadline, async |_| Ok(())).await
    }

    /// Tombstones are not rewritten, so a key must come out of a cast as it does of the retype.
    async fn check_tombstones(
        &self,
        committer: &Committer,
        head: &Head,
        schema: &Schema,
    ) -> Result<()> {
        let Committer { settings, io, manifests, .. } = committer;
        for cast in
            self.conversion(settings, schema)?.casts.into_iter().filter(ColumnCast::is_demanding)
        {
            let reader = TableReader::new(
                io,
                &settings.tombstone_root(),
                ArrowSchema::new(schema.stored()).into(),
            );
            let tombstones = manifests.source_checkpoint(head).await?.tombstones;
            let mut batches = reader.only(&[cast.column(), RESCUED]).rows(tombstones);
            while let Some((_, rows)) = batches.try_next().await? {
                let cast = cast.clone();
                io.compute.run(move || cast.check_tombstones(&rows)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn finish(
        &self,
        batch: &OpenBatch<'_>,
        head: &Head,
        schema: &Schema,
        manifest: &mut Manifest,
    ) -> Result<()> {
        self.check_tombstones(batch.committer, head, schema).await?;
        // The first release's functions can finish such a commit too.
        if let ([ColumnChange { alteration: Alteration::Retype(_), .. }], [(_, new)]) =
            (&self.changes[..], &self.columns[..])
            && !new.ty.is_nested()
        {
            manifest.retype = Some((new.name.clone(), new.ty.clone()));
            return Ok(());
        }
        let words = self.changes.iter().map(|ColumnChange { path, alteration }| match alteration {
            Alteration::Retype(ty) => format!("retyped {path} to {ty}"),
            Alteration::Rename(name) => format!("renamed {path} to {name}"),
            Alteration::Drop => format!("dropped {path}"),
        });
        manifest.alteration = some_of(words);
        manifest.altered =
            self.columns.iter().map(|(old, new)| (old.name.clone(), Some(new.clone()))).collect();
        Ok(())
    }
}

impl Conversion {
    fn apply(&self, rows: &RecordBatch, moved: &mut Moved) -> Result<RecordBatch> {
        let Altered { renamed, schema, retypes } = &self.altered;
        let mut rows = under_current_names(rows, renamed)?;
        for cast in &self.casts {
            let (converted, after) = cast.apply(&rows)?;
            moved.count(rows.column_by_name(cast.column()), &after);
            rows = converted;
            let parts = self.settings.shaping.date_parts.iter();
            for part in parts
                .filter(|it| schema.column(cast.column()).is_some_and(|of| it.is_of(of, schema)))
            {
                rows = part.add_to(&rows, schema)?;
            }
        }
        for (path, ty) in retypes.iter().filter(|(path, _)| path.is_nested()) {
            let Some((column, rescued)) =
                rows.column_by_name(&path.column).zip(rows.column_by_name(RESCUED))
            else {
                continue;
            };
            let options = self.settings.table_options();
            let [column, rescued] = match self.settings.shaping.sql {
                None => retype_within((path, ty), [column, rescued], options, moved)?,
                // What was rescued is a value of the query's input, and not of this field.
                Some(_) => {
                    let none = new_null_array(rescued.data_type(), rescued.len());
                    let [column, newly] =
                        retype_within((path, ty), [column, &none], options, moved)?;
                    [column, join_rescued(rescued, &newly)?]
                }
            };
            rows = with_columns(&rows, [(path.column.as_str(), column), (RESCUED, rescued)])?;
        }

        // A retyped field comes last in its struct.
        for (path, _) in retypes.iter().filter(|(path, _)| path.is_nested()) {
            let ty = schema.column(&path.column).and_then(|column| column.ty.to_arrow());
            if let Some((column, ty)) = rows.column_by_name(&path.column).zip(ty) {
                rows = with_columns(&rows, [(path.column.as_str(), conform(column, &ty)?)])?;
            }
        }
        Ok(rows)
    }
}
