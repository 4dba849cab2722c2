//! Choosing the loaded files that are to be read again under today's options.

use std::{cell::RefCell, collections::BTreeMap};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::{FileRows, Maintenance, out_of_time, reloadable::Reloadable, rewind::lost_file};
use crate::{
    Deadline, Error, Failure, Result, Tally,
    config::{BookmarkMode, Source, WriteMode},
    ingest::Load,
    ledger::{Batch, BatchKind, FileOutcome, FileRecord, Head, State},
    model::{
        Time,
        error::{shell_word, some_of},
    },
    ports::Object,
};

const MANIFESTS_IN_MEMORY: usize = 16;
const CONCURRENT_CHECKS: usize = 32;

/// Which loaded files to read again. A file must meet every condition that is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReloadRequest {
    /// As a user writes them.
    pub keys: Vec<String>,
    /// Below the source.
    pub prefix: String,
    /// They were loaded at or after this time.
    pub since: Option<Time>,
    /// They were loaded at or before this time.
    pub until: Option<Time>,
    /// They were loaded under other options than today's.
    pub outdated: bool,
}

/// What a reload did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Reloaded {
    /// The files that are read again, each with the rows that it gave before.
    pub files: Vec<FileRows>,
    /// The rows that they give now. A dry run does not know.
    pub rows: Option<u64>,
    /// The files that keep their rows as they are, each with the reason.
    pub kept: Vec<Failure>,
    /// The id under which `rewind` knows it.
    pub run_id: Option<String>,
}

/// The last load of one file.
struct Loaded {
    batch: Batch,
    record: FileRecord,
    /// The table also has rows of other versions of it.
    is_mixed: bool,
}

impl Maintenance {
    pub(crate) async fn reload(
        &self,
        request: &ReloadRequest,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Reloaded> {
        self.check_reload(request, &self.ledger.head().await?.value)?;
        if dry_run {
            return Ok(self.select(request, &self.ledger.head().await?.value).await?.1);
        }
        let (run, planned) = (self.runtime.new_id(), RefCell::default());
        let select = async |head: &Head| {
            let (files, plan) = self.select(request, head).await?;
            planned.replace(plan);
            Ok(files)
        };
        let ending =
            Load::new(&self.loader, &run, deadline).reread(select, &mut Tally::default()).await?;
        if ending.is_handed_over {
            return Err(out_of_time());
        }
        self.check_complete(&ending.kept)?;
        self.registrar
            .register_table()
            .await
            .map_err(|it| it.about("the rows are loaded, but the catalog was not updated"))?;

        let mut done: Reloaded = planned.take();
        done.files.retain(|it| ending.kept.iter().all(|kept| kept.file != it.file));
        done.kept.extend(ending.kept);
        Ok(Reloaded {
            rows: Some(ending.tally.rows.written),
            run_id: Some(run.to_string()),
            ..done
        })
    }

    fn check_reload(&self, request: &ReloadRequest, head: &Head) -> Result<()> {
        let (settings, job) = (&self.settings, shell_word(&self.settings.name));
        let upserts = settings.write_mode == WriteMode::Upsert;
        let fault = match settings.source {
            Source::Files(_) if settings.bookmark != BookmarkMode::Enable => {
                format!("it keeps no bookmarks, so `lakemark run {job}` reads its files again")
            }
            Source::Files(_) if settings.write_mode.overwrites() => {
                format!(
                    "later files have replaced the rows of earlier ones. Copy the files that \
                     should count to new names, and run `lakemark run {job}`"
                )
            }
            Source::Files(_)
                if upserts
                    && *request
                        != ReloadRequest {
                            outdated: request.outdated,
                            ..ReloadRequest::default()
                        } =>
            {
                format!(
                    "an upserted row depends on every file that has its key, so they are all \
                     read again or none. Run `lakemark reload {job}` alone"
                )
            }
            Source::Files(_) if upserts && head.is_adopting => {
                "the table has adopted rows, which no file would bring back".to_owned()
            }
            Source::Files(_) => return Ok(()),
            _ if settings.can_recompute() => format!(
                "it reads tables, and no files. `lakemark run {job} --bookmark disable` computes it anew"
            ),
            _ if settings.log().is_some() => {
                format!("it reads a log, and no files. `lakemark recopy {job}` copies it anew")
            }
            _ => {
                format!("it reads no files. `lakemark reset {job}` and a run load its source anew")
            }
        };
        Err(Error::config(format!("job {:?} cannot reload these files: {fault}", settings.name)))
    }

    /// An upsert without one of its files would be a wrong table.
    fn check_complete(&self, kept: &[Failure]) -> Result<()> {
        if kept.is_empty() || self.settings.write_mode != WriteMode::Upsert {
            return Ok(());
        }
        Err(Error::blocked(format!(
            "nothing was reloaded, since an upsert needs all its files, and these cannot be read \
             again: {}. Put them back or mend them, or give their rows up with `lakemark unload`",
            some_of(kept)
        )))
    }

    /// The files to read, in the order of their loads, and the plan that they are part of.
    async fn select(
        &self,
        request: &ReloadRequest,
        head: &Head,
    ) -> Result<(Vec<Object>, Reloaded)> {
        let source = self.settings.file_source()?;
        let mut loaded = self.loaded_files(head).await?;
        if !request.keys.is_empty() {
            let mut named = BTreeMap::new();
            for key in request.keys.iter().map(|written| self.settings.key_of(written)) {
                let key = key?;
                named.extend(loaded.remove_entry(&key));
                if !named.contains_key(&key) {
                    return Err(Error::blocked(format!(
                        "{key} is not loaded by job {:?}. `lakemark explain` says why",
                        self.settings.name
                    )));
                }
            }
            loaded = named;
        }
        let (prefix, options) =
            (source.key(source.prefix(&request.prefix)), self.settings.shaping_digest());
        // If any file of an upsert is outdated, all are read again.
        let is_current = |loaded: &Loaded| loaded.batch.options == options;
        let needs_all =
            self.settings.write_mode == WriteMode::Upsert && !loaded.values().all(is_current);
        let is_meant = |(key, file @ Loaded { batch, .. }): &(String, Loaded)| {
            (request.prefix.is_empty() || key.starts_with(&prefix))
                && request.since.is_none_or(|since| since <= batch.time)
                && request.until.is_none_or(|until| batch.time <= until)
                && (!request.outdated || needs_all || !is_current(file))
        };
        let mut meant: Vec<_> = loaded.into_iter().filter(is_meant).collect();
        meant.sort_by_key(|(_, loaded)| loaded.batch.sequence);

        let reloadable = Reloadable::of(self).await?;
        let find = async |(key, loaded): (String, Loaded)| {
            let found = match loaded.is_mixed {
                true => Err("the table also has rows of an earlier version of it"),
                false => reloadable.find(&key, &loaded.record).await?,
            };
            Ok::<_, Error>((FileRows { file: key, rows: loaded.record.rows }, found))
        };
        let mut found = stream::iter(meant).map(find).buffered(CONCURRENT_CHECKS);
        let (mut objects, mut plan) = (Vec::new(), Reloaded::default());
        while let Some((file, found)) = found.try_next().await? {
            match found {
                Ok(object) => {
                    objects.push(object);
                    plan.files.push(file);
                }
                Err(obstacle) => plan.kept.push(lost_file(&file.file, obstacle)),
            }
        }
        self.check_complete(&plan.kept).map(|()| (objects, plan))
    }

    /// By key: the files that have been read, and whose rows have not been taken out since.
    async fn loaded_files(&self, head: &Head) -> Result<BTreeMap<String, Loaded>> {
        let mut batches: Vec<_> =
            self.ledger.all_batches().await?.into_iter().map(|(id, it)| (id, it.value)).collect();
        batches.retain(|(_, batch)| {
            let has_files = matches!(batch.kind, BatchKind::Load | BatchKind::Unload);
            has_files && batch.state.was_published() && batch.sequence <= head.sequence
        });
        batches.sort_by_key(|(_, batch)| batch.sequence);
        let read = async |(id, batch): (_, Batch)| {
            Ok::<_, Error>((self.manifests.manifest(&id, &batch).await?, batch))
        };
        let mut manifests = stream::iter(batches).map(read).buffered(MANIFESTS_IN_MEMORY);

        let mut loaded = BTreeMap::<String, Loaded>::new();
        while let Some((manifest, batch)) = manifests.try_next().await? {
            // A rewind does not bring back the rows that a batch has replaced.
            if manifest.replaces_all {
                loaded.clear();
            }
            for (key, record) in &manifest.files {
                if record.replaces {
                    loaded.remove(key);
                }
                if record.outcome == FileOutcome::Loaded && batch.state != State::Rewound {
                    let is_other =
                        |it: &Loaded| it.record.rows > 0 && it.record.hash != record.hash;
                    let is_mixed = loaded.get(key).is_some_and(|it| it.is_mixed || is_other(it));
                    loaded.insert(
                        key.clone(),
                        Loaded { batch: batch.clone(), record: record.clone(), is_mixed },
                    );
                }
            }
        }
        Ok(loaded)
    }
}
