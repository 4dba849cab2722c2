//! Erasing rows from one table. A commit takes them out and keeps them out, and `purge` then
//! destroys their traces.

mod purge;
mod quarantine;

use std::{collections::BTreeSet, sync::Arc};

use arrow::array::{Array, ArrayRef, StringArray, new_null_array};
use lakemark_formats::{
    Field, FieldPath, NewColumns, ReadOptions, Schema, Type, retype, same_name,
};
use serde::Serialize;

use super::{FileRows, Maintenance};
use crate::{
    Deadline, Error, Result,
    config::suggest,
    ledger::{Head, Manifest},
    rewrite::{Erase, Recipe},
    shape::{Erasures, Shaper, erasable_text, sign},
};

/// Pairs of a column, or the path of a nested field, and a value.
pub(crate) type Values = BTreeSet<(String, String)>;

/// What an erasure did to one table, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ErasedTable {
    pub job: String,
    pub rows: u64,
    /// `false` if its job has computed it anew, so that `rows` says nothing.
    pub is_counted: bool,
    pub quarantined_rows: u64,
    /// The source files that the rows came from, and that are still there.
    pub sources: Vec<FileRows>,
    /// Where the values may remain, in sentences.
    pub out_of_reach: Vec<String>,
    #[serde(skip)]
    pub(crate) id: String,
    /// As the table names and stores them.
    #[serde(skip)]
    pub(crate) values: Values,
    /// The same under the names that their columns had, which a follower may still have.
    #[serde(skip)]
    pub(crate) by_former_names: Values,
    /// A value may be in the paths of the files that the commit removes.
    #[serde(skip)]
    pub(crate) names_folders: bool,
}

/// The type of the single values at `path`, below any lists.
fn leaf_type(written: &str, schema: &Schema) -> Option<(FieldPath, Type)> {
    match schema.find(written)? {
        (_, Type::List(_) | Type::Map(..)) => leaf_type(&format!("{written}[]"), schema),
        (_, Type::Dropped) => None,
        found => Some(found),
    }
}

/// `text` as a column of type `ty` would give it back, if that holds it: `7` for `007`.
fn as_stored(text: &str, ty: &Type, options: &ReadOptions) -> Result<Option<String>> {
    let texts: ArrayRef = Arc::new(StringArray::from(vec![text]));
    let none = new_null_array(texts.data_type(), 1);
    let [value, _] = retype(&Field::new("value", ty.clone()), Some(&texts), &none, options)?;
    Ok((ty.to_arrow().is_some() && value.is_valid(0)).then(|| erasable_text(&value, 0)))
}

impl Maintenance {
    /// Also without a table, a sealed batch may have rows. Their columns are in the ledger by then.
    pub(crate) async fn has_read_rows(&self) -> Result<bool> {
        Ok(!self.committer.current_schema().await?.schema.columns.is_empty())
    }

    /// Whether its table has a column for each of `values`.
    pub(crate) async fn has_columns_for(&self, values: &Values) -> Result<bool> {
        let schema = self.committer.current_schema().await?.schema;
        Ok(values
            .iter()
            .all(|(column, _)| leaf_type(self.settings.read.renamed(column), &schema).is_some()))
    }

    /// Takes out the rows that have any of `values`. `upstream` is the id of the erasure in the
    /// job's source that this one follows.
    pub(crate) async fn erase(
        &self,
        values: &Values,
        upstream: Option<&str>,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<ErasedTable> {
        let head = self.head_for_names(dry_run, deadline).await?;
        let table = self.committer.checked_table(&head).await?.unwrap_or_default();
        if let Some(name) = table.other_ref() {
            return Err(Error::blocked(format!(
                "the tag or branch {name:?} of job {:?}'s table would keep the rows. Drop it, \
                 and erase again",
                self.settings.name
            )));
        }
        let mut done = ErasedTable { job: self.settings.name.clone(), ..ErasedTable::default() };
        self.spell(values, &mut done).await?;
        let schema = Arc::new(self.committer.current_schema().await?.schema);
        let erase = async |head: &Head| {
            let mut erasures = match head.erasures.is_empty() {
                true => Erasures::new(&self.runtime),
                false => Erasures::clone(&*self.committer.erasures(head).await?),
            };
            erasures.followed.extend(upstream.map(str::to_owned));
            let id = erasures.add(&done.values)?;
            // The config may stop renaming the column.
            for (from, to) in
                self.settings.read.rename.iter().filter(|(from, _)| schema.find(from).is_none())
            {
                erasures.add_alias(schema.column(to).map_or(to, |column| &column.name), from);
            }
            Ok(Erase { id, erasures })
        };

        let (erase, mut files, rows) = if dry_run {
            let erase = erase(&head).await?;
            let files = erase.try_out(&self.committer, &table).await?;
            let rows = files.values().sum();
            (erase, files, rows)
        } else {
            let recipe = async |head: &Head| erase(head).await.map(Recipe::Erase);
            let rewritten = self.rewrite_table(recipe, deadline).await?;
            let Recipe::Erase(erase) = rewritten.recipe else {
                return Err(Error::bug("another rewrite was made"));
            };
            let head = self.committer.finished_head(&self.runtime.new_id(), deadline).await?;
            let (id, files) = self.committer.erasures(&head.value).await?.last.clone();
            let files = if id == erase.id { files } else { Default::default() };
            (erase, files, rewritten.removed_rows.values().flatten().map(|(_, rows)| rows).sum())
        };

        let shaper = self.quarantine_shaper(&schema, &erase.erasures).await?;
        for (file, rows) in
            self.erase_from_quarantine(&head, &erase.erasures, shaper.as_ref(), dry_run).await?
        {
            done.quarantined_rows += rows;
            *files.entry(file).or_default() += rows;
        }
        if let Some(source) = self.settings.files() {
            for (file, rows) in files.into_iter().filter(|(file, _)| !file.is_empty()) {
                let location =
                    source.location(&file).unwrap_or_else(|| source.former_location(&file));
                if self.loader.look_at(&location).await?.is_some() {
                    done.sources.push(FileRows { file: location, rows });
                }
            }
        }
        done.names_folders = !table.partition_columns().is_empty();
        self.note_limits(&head, &erase.erasures, &mut done).await?;
        Ok(ErasedTable { id: erase.id, rows, is_counted: !values.is_empty(), ..done })
    }

    /// What puts quarantined rows through the job's query, if it has both.
    async fn quarantine_shaper(
        &self,
        schema: &Arc<Schema>,
        erasures: &Erasures,
    ) -> Result<Option<Shaper>> {
        let shaping = &self.settings.shaping;
        if shaping.sql.is_none() || !shaping.has_quarantine() {
            return Ok(None);
        }
        let lookups = self.loader.latest_lookups(&mut Manifest::default()).await?;
        let mut shaper = self.loader.shaper("", None, schema, &lookups).await?;
        shaper.erasures = Arc::new(erasures.clone());
        Ok(Some(shaper))
    }

    /// Gives `done` every spelling under which the source or the table may have `values`.
    async fn spell(&self, values: &Values, done: &mut ErasedTable) -> Result<()> {
        let settings = &self.settings;
        let table = Arc::new(self.committer.current_schema().await?.schema);
        let source = self.committer.source_schema(&table).await?;
        let hash_key = match &settings.shaping.hash {
            Some((_, key)) => Some(self.loader.secrets.reveal(key).await?),
            None => None,
        };
        for (column, value) in values {
            let name = settings.read.renamed(column);
            let [in_table, in_source] = [&table, &source].map(|schema| leaf_type(name, schema));
            let hint = || suggest(name, table.columns.iter().map(|column| column.name.as_str()));
            match (&in_table, &in_source) {
                (None, None) if table.find(name).is_some() => {
                    return Err(Error::config(format!(
                        "{column:?} is dropped, and only earlier versions of the table have it. \
                     Erase by another column, which takes those versions too"
                    )));
                }
                (None, None) if settings.read.new_columns == NewColumns::Rescue => {
                    done.values.insert((name.to_owned(), value.clone()));
                    done.out_of_reach.push(format!(
                        "the table has no column {column:?}, so only `_rescued` was searched for it{}",
                        hint()
                    ));
                }
                (None, None) => {
                    return Err(Error::config(format!(
                        "job {:?} has no column {column:?}{}",
                        settings.name,
                        hint()
                    )));
                }
                (Some((_, Type::Struct(_))), _) => {
                    return Err(Error::config(format!(
                        "{column:?} is a struct. Name one of its fields, as {column}.FIELD"
                    )));
                }
                (None, Some(_)) => done.out_of_reach.push(format!(
                    "`sql` makes no column {column:?}, so the rows that the table has are not \
                     found by it. Name a column of the table too, or run `lakemark reload`"
                )),

                _ => {}
            }
            // Rows that were loaded before the config renamed the column have it under the old name.
            let old_names = settings.read.rename.iter().filter(|(_, to)| same_name(to, name));
            let earlier = old_names.filter_map(|(from, _)| leaf_type(from, &table));
            for (path, ty) in in_table.into_iter().chain(in_source).chain(earlier) {
                let hashed =
                    hash_key.as_ref().map(|key| sign(key, value.as_bytes())).transpose()?;
                let spellings =
                    [Some(value.clone()), as_stored(value, &ty, settings.table_options())?, hashed];
                done.values
                    .extend(spellings.into_iter().flatten().map(|text| (path.to_string(), text)));
            }
        }
        for (path, value) in &done.values {
            let former = table.column(path).into_iter().flat_map(|column| &column.former_names);
            done.by_former_names.extend(former.map(|name| (name.clone(), value.clone())));
        }
        Ok(())
    }

    async fn note_limits(
        &self,
        head: &Head,
        erasures: &Erasures,
        done: &mut ErasedTable,
    ) -> Result<()> {
        let settings = &self.settings;
        let checkpoint = self.manifests.source_checkpoint(head).await?;
        let cursor = checkpoint.cursor.to_string();
        let names_key = checkpoint
            .key
            .iter()
            .any(|key| done.values.iter().any(|(path, _)| same_name(path, key)));
        let names_files = done.values.iter().any(|(_, value)| {
            done.sources.iter().any(|it| it.file.split(['/', '=']).any(|part| part == value))
        });
        let is_database = settings.database().is_some();
        let keys_cursor = settings.database().is_some_and(|it| it.log.is_none());
        let limits = [
            (is_database, "the source database keeps its rows"),
            (
                keys_cursor && erasures.is_named_in(&cursor)?,
                "the job's cursor has such a value, and needs it to go on from",
            ),
            (
                names_files,
                "the names of source files have the value, and stay in the bookmarks and manifests",
            ),
            (
                !checkpoint.tombstones.is_empty() && !names_key && !done.values.is_empty(),
                "a row that was deleted earlier has left its key, which only an erasure by that \
                 key finds",
            ),
            (head.is_adopting, "adopted rows have no known source file"),
            (
                !done.values.is_empty() && self.ledger.first_held().await?.1 > 0,
                "held files have not been searched",
            ),
            (
                settings.is_managed(),
                "a table bucket deletes earlier data files and metadata by itself, when its \
                 maintenance next removes unreferenced files",
            ),
            (
                [&settings.target, &settings.work_folder].iter().any(|it| it.starts_with("s3://")),
                "if the table's or the work folder's bucket is versioned or replicated, its \
                 older versions and replicas stay until they expire",
            ),
        ];
        done.out_of_reach
            .extend(limits.into_iter().filter(|(is_so, _)| *is_so).map(|(_, it)| it.to_owned()));
        Ok(())
    }
}
