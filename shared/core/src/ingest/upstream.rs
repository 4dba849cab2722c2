//! A table as a source: first all its rows, and from then on those that each commit adds.

use std::{collections::BTreeSet, sync::Arc};

use futures::TryStreamExt;
use lakemark_formats::{ReadOptions, Schema, Type};
use serde::{Deserialize, Serialize};

use super::{
    Load, Tally,
    corrections::Correction,
    progress::{BatchProgress, Part},
    source::{Advance, CursorSource, Start},
};
use crate::{
    Error, ErrorKind, Result,
    commit::{Basis, Claim, OpenBatch, Prepared},
    config::{BookmarkMode, OnUpstreamRemoval, Sql, Upstream, WriteMode},
    ledger::{SourceCheckpoint, is_default},
    model::{
        DataFile, Reached,
        error::{optional, shell_word},
    },
    table::{self, RowChange, Snapshot, Table},
};

/// The other ways out of a stop, as they end its message.
const OR_SKIP: &str = ", or to \"skip\" to pass over such commits";
const OR_RESET: &str = ", or start again with `lakemark reset`";

const RENAMED: &str = "has renamed a column";

/// How far the upstream table has been read. `table` is the id in its metadata.
#[derive(Serialize, Deserialize)]
struct Cursor {
    table: String,
    version: u64,
    /// The job's rows have the groups of their upstream rows, as `"follow"` needs.
    #[serde(default, skip_serializing_if = "is_default")]
    has_groups: bool,
    /// The names of the table's columns at that version.
    #[serde(default, skip_serializing_if = "is_default")]
    columns: Vec<String>,
}

/// The files to read, and the version up to which they reach.
#[derive(Default)]
struct Increment {
    files: Vec<DataFile>,
    version: u64,
    /// The files replace the job's rows.
    rebuilds: bool,
    /// If there are any, only the rows of these groups are read, and replace those that the job has.
    groups: BTreeSet<String>,
}

impl Increment {
    /// Every live file of `table`, oldest first.
    fn everything(table: &Snapshot) -> Self {
        let mut files: Vec<_> = table.files().cloned().collect();
        files.sort_by_key(|file| file.modification_time);
        Self { files, version: table.version, ..Self::default() }
    }

    fn rebuild(table: &Snapshot) -> Self {
        Self { rebuilds: true, ..Self::everything(table) }
    }
}

/// A job's view of its upstream table.
struct Follower<'a> {
    load: &'a Load<'a>,
    upstream: &'a Upstream,
    on_removal: OnUpstreamRemoval,
    table: Arc<dyn Table>,
}

impl Load<'_> {
    /// Loads what the upstream table has gained, a batch at a time.
    pub(crate) async fn upstream(
        &self,
        upstream: &Upstream,
        on_removal: OnUpstreamRemoval,
        bookmark: BookmarkMode,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let table = table::at(&self.loader.io, upstream);
        let follower = Follower { load: self, upstream, on_removal, table };
        self.follow(&follower, bookmark, tally, || ()).await
    }
}

impl CursorSource for Follower<'_> {
    type Increment = (Arc<Snapshot>, Increment);

    const SAVES_PROGRESS: bool = true;

    async fn since(&self, start: &Start, tally: &mut Tally) -> Result<Option<Self::Increment>> {
        let cursor: Option<Cursor> = if start.bookmark == BookmarkMode::Disable {
            None
        } else {
            start.checkpoint.cursor()?
        };
        let Some(table) = self.table.latest().await? else {
            tally.warn(format!("there is no table at {} yet", self.upstream.log_root));
            return Ok(None);
        };
        table.check_readable()?;
        if let Some(cursor) = &cursor {
            self.check_columns(&table, cursor, &start.basis)?;
        }
        let increment = match cursor {
            _ if self.follows() => self.next_following(&table, cursor, start).await?,
            Some(cursor) => {
                let erasures = self.load.loader.committer.erasures(&start.basis.head).await?;
                self.next_step(&table, cursor, &erasures.followed, tally).await?
            }
            None => Some(Increment::everything(&table)),
        };
        Ok(increment.map(|increment| (table, increment)))
    }

    async fn prepare(
        &self,
        (table, increment): Self::Increment,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Advance)> {
        let Self { load, upstream, .. } = self;
        let Increment { files, version, rebuilds, groups } = increment;
        tracing::debug!(
            "reading {} data file(s) of {}, up to version {version}",
            files.len(),
            upstream.name
        );

        let basis = &start.basis;
        let mut parts: Vec<_> = files.iter().map(|file| part(file, upstream, version)).collect();
        mark_as_utc(&mut parts, &table, &basis.source, &load.loader.settings.read)?;
        let mut progress = BatchProgress::new(load, basis, parts, true, None);
        progress.scope = None;
        progress.field_names = files.first().and_then(|file| file.field_names.clone());
        progress.follows = Some(basis.head.checkpointed_by.clone());
        let columns = table.columns()?.into_iter().map(|column| column.name).collect();
        let cursor =
            Cursor { table: table.id().to_owned(), version, has_groups: self.follows(), columns };
        progress.manifest.source_checkpoint = start.checkpoint_at(&cursor)?;
        if rebuilds && self.follows() {
            let cursor = serde_json::to_value(cursor).map_err(Error::bug)?;
            progress.manifest.source_checkpoint =
                Some(SourceCheckpoint { cursor, ..SourceCheckpoint::default() });
            progress.manifest.replaces_all = true;
        }
        if rebuilds && load.mode != WriteMode::Upsert {
            progress.mode = WriteMode::Overwrite;
        }
        groups.iter().for_each(|group| progress.manifest.replace(group));

        let (prepared, ending) = progress.start(load.loader, batch, basis).await?;
        Ok((prepared, Advance::of_files(ending, start.bookmark)))
    }
}

impl Follower<'_> {
    fn follows(&self) -> bool {
        self.on_removal == OnUpstreamRemoval::Follow
    }

    /// Fails if `table` has lost a column that the job needs. A rename or a drop rewrites every row,
    /// and to follow that would replace the job's values with nulls.
    fn check_columns(&self, table: &Snapshot, cursor: &Cursor, basis: &Basis) -> Result<()> {
        let settings = &self.load.loader.settings;
        let rewrites = self.follows()
            || (self.on_removal == OnUpstreamRemoval::Rebuild && table.job().is_some());
        if !rewrites {
            return Ok(());
        }
        let current = table.columns()?;
        let has_no_source = |schema: &Schema, name: &str| {
            let own = |name: &str| Some(&schema.column(settings.read.renamed(name))?.name);
            own(name).is_some() && current.iter().all(|theirs| own(&theirs.name) != own(name))
        };
        let is_lost = |name: &&String| {
            let is_read = settings.shaping.sql.as_ref().is_none_or(|Sql { query, .. }| {
                query.mentions(settings.read.renamed(name))
                    || (query.has_wildcard() && has_no_source(&basis.schema, name))
            });
            is_read && has_no_source(&basis.source, name)
        };
        let Some(lost) = cursor.columns.iter().find(is_lost) else { return Ok(()) };
        let own = settings.read.renamed(lost);
        Err(Error::blocked(format!(
            "the upstream table {} no longer has the column {lost:?}, so job {:?} has stopped. If \
             it was renamed, set `rename = {{ NEW_NAME = {own:?} }}`. If it was dropped, take it out \
             of `sql`, or run `lakemark schema {} --drop {}`",
            self.upstream.name,
            settings.name,
            shell_word(&settings.name),
            shell_word(own)
        )))
    }

    /// As [`Self::next_step`], through whatever the commits did.
    async fn next_following(
        &self,
        table: &Snapshot,
        cursor: Option<Cursor>,
        start: &Start,
    ) -> Result<Option<Increment>> {
        let rebuild = |cause: &str| self.cannot_follow(table, cause, "").map(Some);
        let cursor = match cursor {
            // Rows that were adopted before the first run stay.
            None if start.basis.head.checkpointed_by.is_empty()
                && start.bookmark == BookmarkMode::Enable =>
            {
                return Ok(Some(Increment::everything(table)));
            }
            None => return Ok(Some(Increment::rebuild(table))),
            Some(cursor) if !cursor.has_groups => return rebuild("was not followed so far"),
            Some(cursor) if cursor.table != table.id() || cursor.version > table.version => {
                return rebuild("was replaced");
            }
            Some(cursor) if cursor.version == table.version => return Ok(None),
            Some(cursor) => cursor,
        };

        let commits = self.table.changes(cursor.version + 1, table.version).try_collect::<Vec<_>>();
        let Some(commits) = optional(commits.await)? else {
            return rebuild(&format!("no longer has the commits after version {}", cursor.version));
        };
        if commits.iter().any(|commit| commit.renames_columns) {
            return rebuild(RENAMED);
        }
        let removes_rows = commits.iter().any(|commit| !commit.removed.is_empty());
        let added: Vec<_> = commits.iter().flat_map(|commit| commit.added.clone()).collect();
        if self.load.mode == WriteMode::Overwrite && (removes_rows || !added.is_empty()) {
            return Ok(Some(Increment::rebuild(table)));
        }
        if !removes_rows {
            return match self.first_deleted(table, &added).await? {
                Some(cause) => rebuild(&cause),
                None => Ok(Some(Increment {
                    files: added,
                    version: table.version,
                    ..Increment::default()
                })),
            };
        }
        match self.load.loader.correction(self.upstream, table, commits, &start.checkpoint).await? {
            Some(Correction { groups, files }) => {
                Ok(Some(Increment { files, version: table.version, rebuilds: false, groups }))
            }
            None => rebuild("changed rows that cannot be traced one by one"),
        }
    }

    /// Why `files` cannot all be read, if they cannot.
    async fn first_deleted(&self, table: &Snapshot, files: &[DataFile]) -> Result<Option<String>> {
        for file in files.iter().filter(|file| !table.is_live(file)) {
            let location = file.location(&self.upstream.data_root);
            if self.load.loader.io.store.stat(&location).await?.is_none() {
                return Ok(Some(format!(
                    "has deleted {}, which this job had yet to read",
                    file.name()
                )));
            }
        }
        Ok(None)
    }

    /// `None` if `cursor` is at the end of `table`. The job has made the `erasures` with these ids too.
    async fn next_step(
        &self,
        table: &Snapshot,
        cursor: Cursor,
        erasures: &BTreeSet<String>,
        tally: &mut Tally,
    ) -> Result<Option<Increment>> {
        if cursor.table != table.id() || cursor.version > table.version {
            return self.cannot_follow(table, "was replaced", OR_RESET).map(Some);
        }

        let step = self.commits_after(table, cursor.version, erasures, tally).await?;
        if step.rebuilds {
            return Ok(Some(step));
        }
        if let Some(cause) = self.first_deleted(table, &step.files).await? {
            return self.cannot_follow(table, &cause, OR_RESET).map(Some);
        }
        Ok((step.version > cursor.version).then_some(step))
    }

    /// The files that the commits after version `start` add, as far as they can be followed.
    async fn commits_after(
        &self,
        table: &Snapshot,
        start: u64,
        erasures: &BTreeSet<String>,
        tally: &mut Tally,
    ) -> Result<Increment> {
        let mut step = Increment { version: start, ..Increment::default() };
        let mut commits = self.table.changes(start + 1, table.version);
        loop {
            let RowChange { version, added, removed, renames_columns, erasure, .. } =
                match commits.try_next().await {
                    Ok(Some(commit)) => commit,
                    Ok(None) => break,
                    Err(error) if error.is(ErrorKind::Missing) => {
                        let cause =
                            format!("no longer has the commits after version {}", step.version);
                        return self.cannot_follow(table, &cause, OR_RESET);
                    }
                    Err(error) => return Err(error),
                };
            let removes_rows = !removed.is_empty();
            if self.load.mode == WriteMode::Overwrite && (removes_rows || !added.is_empty()) {
                return Ok(Increment::rebuild(table));
            }
            if renames_columns && self.on_removal != OnUpstreamRemoval::Skip {
                return self.cannot_follow(table, RENAMED, OR_RESET);
            }
            if renames_columns {
                tally.warn(format!(
                    "{} {RENAMED}; earlier rows keep the old name",
                    self.upstream.name
                ));
            }
            match self.on_removal {
                _ if !removes_rows => step.files.extend(added),
                _ if erasure.is_some_and(|id| erasures.contains(&id)) => {}
                OnUpstreamRemoval::Skip => tally.warn(format!(
                    "version {version} of {} removed or changed rows, and was skipped",
                    self.upstream.name
                )),
                // What came before is loaded first, and the next step stops here.
                OnUpstreamRemoval::Stop if step.version > start => break,
                _ => {
                    let cause = format!("removed or changed rows in version {version}");
                    return self.cannot_follow(table, &cause, OR_SKIP);
                }
            }
            step.version = version;
        }
        Ok(step)
    }

    /// A rebuild if the job allows one, and otherwise the error that stops it.
    fn cannot_follow(&self, table: &Snapshot, cause: &str, other_way: &str) -> Result<Increment> {
        let name = &self.upstream.name;
        if matches!(self.on_removal, OnUpstreamRemoval::Rebuild | OnUpstreamRemoval::Follow) {
            tracing::warn!("the upstream table {name} {cause}, so this one is rebuilt from it");
            return Ok(Increment::rebuild(table));
        }
        // The config refuses "rebuild" for an upsert.
        let remedy = if self.load.mode == WriteMode::Upsert {
            "Start again with `lakemark reset`, or set `on_upstream_removal` to \"follow\""
                .to_owned()
        } else {
            format!("Set `on_upstream_removal` to \"rebuild\" or \"follow\"{other_way}")
        };
        Err(Error::blocked(format!(
            "the upstream table {name} {cause}, so job {:?} has stopped. {remedy}",
            self.load.loader.settings.name
        )))
    }
}

/// A log's partition values are in UTC without saying so, and a job would read them in its own
/// zone.
fn mark_as_utc(
    parts: &mut [Part],
    table: &Snapshot,
    schema: &Schema,
    options: &ReadOptions,
) -> Result<()> {
    let is_read_as_time = |source: &str| {
        let name = options.renamed(source);
        let declared = options.declared(name).and_then(|declared| declared.ty.as_ref());
        declared.or(schema.column(name).map(|column| &column.ty)) == Some(&Type::Timestamp)
    };
    let mut times = table.columns()?;
    times.retain(|column| column.ty == Type::Timestamp && is_read_as_time(&column.name));
    for (name, value) in parts.iter_mut().flat_map(|part| &mut part.supplied) {
        let is_time = times.iter().any(|column| column.name == *name);
        if let Some(value) = value.as_mut().filter(|value| is_time && value.contains(' ')) {
            value.push('Z');
        }
    }
    Ok(())
}

/// An upstream data file as a part. It has no bookmark, so its claim only names its rows' source.
fn part(file: &DataFile, upstream: &Upstream, version: u64) -> Part {
    let claim = Claim {
        key: format!("table:{}@{version}", upstream.name),
        fingerprint: String::new(),
        size: file.size,
        deaths: 0,
        counted: None,
        revision: None,
    };
    Part {
        claim,
        location: file.location(&upstream.data_root),
        supplied: file.partition_values.clone().into_iter().collect(),
        is_marker: false,
        deletes: file.deletes.clone(),
    }
}
