//! Taking over a folder of Parquet files in place.

use futures::{StreamExt, TryStreamExt, stream};
use lakemark_formats::{Field, OWN_COLUMNS, ReadOptions, Schema, Shape, Stats, Type, same_name};
use serde::Serialize;

use super::Maintenance;
use crate::{
    Deadline, Error, Result,
    commit::{Begin, OpenBatch},
    ledger::{BatchKind, Manifest},
    model::{Column, DataFile, columns},
    ports::{Object, list_all},
    table::{open_footer, partition},
};

const CONCURRENT_READS: usize = 8;

/// What was adopted, or would be.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Adopted {
    pub data_files: usize,
    pub rows: u64,
    pub columns: Vec<Column>,
}

/// Whether readers of a Hive-style folder would take the file at `path` for data.
fn is_data(path: &str) -> bool {
    !path.ends_with("_$folder$")
        && path
            .split('/')
            .all(|name| !name.is_empty() && (!name.starts_with(['.', '_']) || name.contains('=')))
}

/// Whether a file's column of type `theirs` is read rightly under `ours` by engines that match
/// names and types exactly.
fn is_within(theirs: &Type, ours: &Type) -> bool {
    match (theirs, ours) {
        (Type::Struct(theirs), Type::Struct(ours)) => theirs.iter().all(|field| {
            ours.iter().any(|own| own.name == field.name && is_within(&field.ty, &own.ty))
        }),
        (Type::List(theirs), Type::List(ours)) => is_within(theirs, ours),
        (Type::Map(key, theirs), Type::Map(same, ours)) => key == same && is_within(theirs, ours),
        _ => theirs == ours || *theirs == Type::Unknown,
    }
}

/// What a Parquet file says of itself.
struct Footer {
    rows: u64,
    columns: Vec<(String, Type)>,
}

/// The folder's data files, and what they hold between them.
#[derive(Default)]
struct Survey {
    schema: Schema,
    files: Vec<DataFile>,
    rows: u64,
}

impl Maintenance {
    /// Makes a table of the Parquet files in the target, without moving or rewriting them.
    pub(crate) async fn adopt(&self, dry_run: bool, deadline: &Deadline) -> Result<Adopted> {
        let target = &self.settings.target;
        if self.settings.is_iceberg() {
            return Err(Error::config(
                "Iceberg needs ids in its files, which these lack. Load the folder as a `source` \
                 into another target",
            ));
        }
        if self.ledger.find_head().await?.is_some_and(|head| head.value.txn > 0)
            || self.table.latest().await?.is_some()
        {
            return Err(Error::blocked(format!(
                "{target} is a table already. Only a plain folder of Parquet files can be adopted, \
                 before the job's first run"
            )));
        }

        let mut objects = list_all(self.io.store.as_ref(), target, None).await?;
        objects.retain(|object| is_data(&object.location[target.len()..]) && object.size > 0);
        if objects.is_empty() {
            return Err(Error::blocked(format!(
                "{target} holds no data files, so there is nothing to adopt"
            )));
        }

        let survey = self.survey_footers(&objects, deadline).await?;
        let adopted = Adopted {
            data_files: survey.files.len(),
            rows: survey.rows,
            columns: columns(&survey.schema.columns),
        };
        if dry_run {
            return Ok(adopted);
        }
        self.commit_adoption(survey, deadline).await?;
        Ok(adopted)
    }

    async fn survey_footers(&self, objects: &[Object], deadline: &Deadline) -> Result<Survey> {
        let mut survey = Survey::default();
        let mut footers = stream::iter(objects)
            .map(async |object| Ok::<_, Error>((object, self.footer(object).await?)))
            .buffered(CONCURRENT_READS);
        while let Some((object, footer)) = footers.try_next().await? {
            deadline.check(&self.runtime)?;
            survey.rows += footer.rows;
            let file = self.adopt_file(object, footer, &mut survey.schema).map_err(|error| {
                Error::blocked(format!("{} cannot be adopted: {error}", object.location))
            })?;
            survey.files.push(file);
        }
        Ok(survey)
    }

    async fn commit_adoption(&self, survey: Survey, deadline: &Deadline) -> Result<()> {
        let Survey { schema, files, rows } = survey;
        let run = self.runtime.new_id();
        let head = self.committer.agree_on_layout(self.committer.create_head(true).await?).await?;
        let prepare = async |batch: &OpenBatch<'_>| {
            let head = batch.hold_head().await?;
            let agreed = self.committer.grow_schema(&schema, &run).await?;
            if head.txn > 0 || !agreed.covers(&schema) {
                return Err(Error::blocked(format!(
                    "job {:?} began to load meanwhile. Adopt under a new job name, before its \
                     first run",
                    self.settings.name
                )));
            }

            let mut manifest = Manifest { adds: files, ..Manifest::default() };
            manifest.count_added("", rows);
            Ok((manifest.into(), ()))
        };
        let begin = Begin::New { head: &head, kind: BatchKind::Adopt, run: &run };
        self.committer.transact(begin, deadline, prepare).await
    }

    async fn footer(&self, object: &Object) -> Result<Footer> {
        let read = async {
            let file = open_footer(&self.io, &object.location, object.size).await?;
            match file.foreign_type() {
                Some(column) => Err(Error::content(format!(
                    "its column {column} is of a type that Delta lacks. Load the folder as a \
                     source instead"
                ))),
                None => Ok(Footer { rows: file.rows(), columns: file.columns() }),
            }
        };
        read.await
            .map_err(|error| error.about(format_args!("{} cannot be adopted", object.location)))
    }

    /// The file's entry in the table. `schema` gains its columns.
    fn adopt_file(&self, object: &Object, footer: Footer, schema: &mut Schema) -> Result<DataFile> {
        let settings = &self.settings;
        let path = &object.location[settings.target.len()..];
        let folders = partition::of_path(path);
        if !folders.iter().map(|(name, _)| name).eq(&settings.partition_by) {
            return Err(Error::config(format!(
                "its folders call for partition_by = {:?}. Set that",
                folders.iter().map(|(name, _)| name).collect::<Vec<_>>()
            )));
        }
        make_room(schema, footer.columns, &folders, settings.table_options())?;

        let stats =
            serde_json::to_string(&Stats { num_records: Some(footer.rows), ..Stats::default() })
                .map_err(Error::bug)?;
        Ok(DataFile {
            path: DataFile::escape(path),
            partition_values: folders.into_iter().collect(),
            size: object.size,
            modification_time: object.modified.timestamp_millis(),
            data_change: true,
            stats: Some(stats),
            ..DataFile::default()
        })
    }
}

/// Extends `schema` to a file's `columns` and the partition values of its `folders`. Fails if the
/// file could not be read under it as it is.
fn make_room(
    schema: &mut Schema,
    columns: Vec<(String, Type)>,
    folders: &[(String, Option<String>)],
    options: &ReadOptions,
) -> Result<()> {
    let is_own = |name: &str| {
        OWN_COLUMNS.contains(&name) || folders.iter().any(|(folder, _)| same_name(folder, name))
    };
    if let Some((name, _)) = columns.iter().find(|(name, _)| is_own(name)) {
        return Err(Error::content(format!(
            "it stores the column {name:?}, which Lakemark or a folder supplies. Load the folder \
             as a source instead"
        )));
    }

    let field = |(name, ty): (String, Type)| Field::new(&name, ty);
    let stored = columns.into_iter().map(field).collect::<Vec<_>>();
    let mut shape = Shape::default();
    let of_folders = folders.iter().map(|(name, _)| field((name.clone(), Type::String)));
    shape.see_type(&Type::Struct(stored.iter().cloned().chain(of_folders).collect()));
    *schema = schema.extended(&shape, options)?;

    let fits = |theirs: &Field| {
        schema
            .columns
            .iter()
            .any(|ours| ours.name == theirs.name && is_within(&theirs.ty, &ours.ty))
    };
    if let Some(odd) = stored.iter().find(|theirs| !fits(theirs)) {
        return Err(Error::content(format!(
            "its column {:?} ({}) is spelt or typed otherwise in the table. Load the folder as a \
             source instead",
            odd.name, odd.ty
        )));
    }

    // Building the column shows that the folder's value is of its type.
    for (name, value) in folders {
        if let Some(ty) = schema.column(name).and_then(|column| column.ty.to_arrow()) {
            partition::column(value.as_deref(), &ty, 1)?;
        }
    }
    Ok(())
}
