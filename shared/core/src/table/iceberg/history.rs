//! A table's earlier commits: what they did, and which of their files nobody needs any longer.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use lakemark_formats::FieldNames;

use super::{
    CONCURRENT_REQUESTS, ENGINE, Header, Iceberg,
    change::{CHANGES_SCHEMA, ERASURE, KEEPS_VALUES, RESTARTS},
    home::location_of,
    manifest::{Content, Entry, Manifest, Status},
    metadata::{Commit, Metadata},
};
use crate::{
    Error, ErrorKind, Result,
    model::{DataFile, Time, error::optional},
    ports::{Object, list_pages},
    table::RowChange,
};

fn missing(version: u64) -> Error {
    Error::new(ErrorKind::Missing, format!("the table no longer says what version {version} did"))
}

impl Iceberg {
    /// The current commit and those before it, each with its parent if the same metadata has that.
    /// Those that have expired are found in earlier metadata files, for as long as they are there.
    fn history(
        &self,
        metadata: &Metadata,
    ) -> impl Stream<Item = Result<(Commit, Option<Commit>)>> + '_ {
        let start = metadata.current_snapshot_id.map(|id| (metadata.clone(), id, i64::MAX));
        stream::try_unfold(start, move |place| async move {
            let Some((mut metadata, id, before_ms)) = place else { return Ok(None) };
            while metadata.commit(id).is_none() {
                let log = &metadata.metadata_log;
                let earlier =
                    log.iter().rfind(|file| file.timestamp_ms < before_ms).or(log.first());
                let is_past = metadata.last_updated_ms < before_ms;
                let Some(earlier) =
                    earlier.filter(|it| !is_past && it.timestamp_ms < metadata.last_updated_ms)
                else {
                    return Ok(None);
                };
                let Some(file) =
                    optional(self.home.read(location_of(&earlier.metadata_file)).await)?
                else {
                    return Ok(None);
                };
                metadata = file.metadata;
            }
            let Some(commit) = metadata.commit(id).cloned() else { return Ok(None) };
            let parent = commit.parent_snapshot_id.and_then(|id| metadata.commit(id)).cloned();
            let is_sound =
                parent.as_ref().is_none_or(|it| it.sequence_number < commit.sequence_number);
            let next = commit
                .parent_snapshot_id
                .filter(|_| is_sound)
                .map(|id| (metadata, id, commit.timestamp_ms));
            Ok(Some(((commit, parent), next)))
        })
    }

    /// The commits from `first` to `last`, which must lead on from the version before `first`.
    pub(super) async fn commits(
        &self,
        table: &Header,
        first: u64,
        last: u64,
    ) -> Result<Vec<(Commit, Option<Commit>)>> {
        let (mut history, mut commits) = (pin!(self.history(table.metadata())), Vec::new());
        if first > last {
            return Ok(commits);
        }
        loop {
            let (commit, parent) = history.try_next().await?.ok_or_else(|| missing(first))?;
            let number = commit.sequence_number;
            // A parent that has expired is taken for the version before.
            let before = match (&parent, commit.parent_snapshot_id) {
                (Some(parent), _) => parent.sequence_number,
                (None, Some(_)) => number.saturating_sub(1),
                (None, None) => 0,
            };
            commits.extend((first..=last).contains(&number).then_some((commit, parent)));
            match (before + 1).cmp(&first.max(1)) {
                Ordering::Greater => {}
                Ordering::Equal => break,
                // The table was rolled back past that version.
                Ordering::Less => return Err(missing(first)),
            }
        }
        commits.reverse();
        Ok(commits)
    }

    /// The manifests that `commit` wrote, and with `all` its others too.
    async fn manifests_of(
        &self,
        table: &Header,
        commit: &Commit,
        all: bool,
    ) -> Result<Vec<Arc<Manifest>>> {
        let mut listed = self.list(commit).await?;
        let has_deletes = listed.iter().any(|it| it.has_deletes);
        listed.retain(|it| it.commit == commit.snapshot_id || (all && has_deletes));
        self.manifests(listed, Some(table)).await
    }

    /// A data file that gains deletes is removed as it was, and added as it is.
    pub(super) async fn row_change(
        &self,
        table: &Header,
        names: Arc<FieldNames>,
        commit: Commit,
        parent: Option<Commit>,
    ) -> Result<RowChange> {
        let Commit { sequence_number: version, snapshot_id: id, .. } = commit;
        let is_ours = commit.says("engine-name") == Some(ENGINE);
        let before = parent.as_ref().unwrap_or(&commit).schema_id;
        let renames_columns = before.is_some_and(|id| table.has_renamed(id));
        let changes_schema = match parent {
            Some(parent) => parent.schema_id != commit.schema_id,
            None => !is_ours || commit.says(CHANGES_SCHEMA).is_some(),
        };
        let keeps_values = commit.says(KEEPS_VALUES).is_some();
        let mut change = RowChange {
            version,
            added: Vec::new(),
            removed: Vec::new(),
            changes_schema,
            renames_columns,
            keeps_values,
            erasure: commit.says(ERASURE).map(str::to_owned),
        };
        let operation = commit.says("operation");
        if operation == Some("replace") {
            return Ok(change);
        }

        let manifests = self.manifests_of(table, &commit, operation != Some("append")).await?;
        let entries = manifests.iter().flat_map(|manifest| &manifest.entries);
        let lacks_schema =
            commit.schema_id.is_some_and(|id| table.metadata().schema_json(id).is_none());
        if lacks_schema
            || commit.says(RESTARTS).is_some()
            || entries.clone().any(|it| it.file.content == Content::EqualityDeletes)
        {
            return Err(missing(version));
        }
        let was_live = |entry: &&Entry| match entry.status {
            Status::Existing => true,
            Status::Added => entry.commit != id,
            Status::Deleted => entry.commit == id,
        };
        let by_path = |files: Vec<(DataFile, u64)>| {
            files.into_iter().map(|(file, _)| (file.path.clone(), file)).collect::<BTreeMap<_, _>>()
        };
        let before = by_path(table.data_files(entries.clone().filter(was_live), None));
        let after = by_path(table.data_files(entries.filter(|entry| entry.is_live()), None));
        let only_in = |these: &BTreeMap<String, DataFile>, those: &BTreeMap<String, DataFile>| {
            let differs = |file: &&DataFile| {
                those.get(&file.path).is_none_or(|it| it.deletes != file.deletes)
            };
            let named =
                |file: &DataFile| DataFile { field_names: Some(names.clone()), ..file.clone() };
            these.values().filter(differs).map(named).collect()
        };
        (change.added, change.removed) = (only_in(&after, &before), only_in(&before, &after));
        Ok(change)
    }

    /// When other engines removed the files at `locations`, as far as the history shows it.
    pub(super) async fn removed_by_others(
        &self,
        table: &Header,
        locations: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, Time>> {
        let (mut history, mut removed) = (pin!(self.history(table.metadata())), BTreeMap::new());
        while removed.len() < locations.len()
            && let Some((commit, _)) = history.try_next().await?
        {
            if commit.says("engine-name") == Some(ENGINE)
                || commit.says("operation") == Some("append")
            {
                continue;
            }
            let manifests =
                optional(self.manifests_of(table, &commit, false).await)?.unwrap_or_default();
            for entry in manifests.iter().flat_map(|it| &it.entries).filter(|it| !it.is_live()) {
                let location =
                    Some(location_of(&entry.file.path)).filter(|it| locations.contains(it));
                removed.extend(location.zip(Time::from_timestamp_millis(commit.timestamp_ms)));
            }
        }
        Ok(removed)
    }

    /// The metadata files, lists and manifests from before the commit that was current at `expiry`,
    /// but for those which that commit or the table's metadata still names.
    pub(super) async fn unneeded(&self, table: &Header, expiry: Time) -> Result<Vec<String>> {
        let mut old = self.metadata_files(|file| file.modified < expiry).await?;
        let is_old = |(commit, _): &(Commit, _)| {
            std::future::ready(commit.timestamp_ms < expiry.timestamp_millis())
        };
        let floor = if old.is_empty() {
            None
        } else {
            pin!(self.history(table.metadata()).try_filter(is_old)).try_next().await?
        };
        let Some((floor, _)) = floor else { return Ok(Vec::new()) };
        let mut needed = self.named_by(table.metadata().snapshots.iter().chain([&floor])).await?;
        let earlier =
            table.metadata().metadata_log.iter().map(|file| location_of(&file.metadata_file));
        needed.extend(earlier.chain([table.file.location.clone()]));
        old.retain(|it| {
            it.modified.timestamp_millis() < floor.timestamp_ms && !needed.contains(&it.location)
        });
        Ok(old.into_iter().map(|file| file.location).collect())
    }

    /// The files that were there when the erasure at `first` or later began to be written, but for
    /// those which it or a later commit names.
    pub(super) async fn older_than_erasure(
        &self,
        table: &Header,
        first: u64,
    ) -> Result<Vec<String>> {
        let is_since =
            |(commit, _): &(Commit, _)| std::future::ready(Ok(commit.sequence_number >= first));
        let since: Vec<_> =
            self.history(table.metadata()).try_take_while(is_since).try_collect().await?;
        let mut commits = since.iter().map(|(commit, _)| commit);
        let Some(erasure) =
            commits.clone().rfind(|it| it.says(ERASURE).is_some()).or(commits.next_back())
        else {
            return Ok(Vec::new());
        };

        // The times are all the store's, so that no worker's clock matters.
        let files = self.metadata_files(|_| true).await?;
        let list = files.iter().find(|file| file.location == location_of(&erasure.manifest_list));
        let Some(began) = list.map(|list| list.modified) else { return Ok(Vec::new()) };
        let later = since
            .iter()
            .map(|(commit, _)| commit)
            .filter(|it| it.sequence_number >= erasure.sequence_number);
        let mut needed = self.named_by(later.chain(&table.metadata().snapshots)).await?;
        let earlier = table
            .metadata()
            .metadata_log
            .iter()
            .filter(|it| it.timestamp_ms >= erasure.timestamp_ms);
        needed.extend(
            earlier
                .map(|file| location_of(&file.metadata_file))
                .chain([table.file.location.clone()]),
        );
        let old =
            files.into_iter().filter(|it| it.modified <= began && !needed.contains(&it.location));
        Ok(old.map(|file| file.location).collect())
    }

    /// The metadata files, lists and manifests that are `wanted`, oldest first.
    async fn metadata_files(&self, wanted: impl Fn(&Object) -> bool) -> Result<Vec<Object>> {
        let (folder, mut files) = (format!("{}metadata/", self.home.root), Vec::new());
        let mut pages = pin!(list_pages(self.home.store.as_ref(), &folder, None));
        while let Some(page) = pages.try_next().await? {
            let is_metadata =
                |name: &str| name.ends_with(".avro") || name.ends_with(".metadata.json");
            files.extend(page.into_iter().filter(|it| is_metadata(&it.location) && wanted(it)));
        }
        files.sort_by_key(|file| file.modified);
        Ok(files)
    }

    /// The locations of the lists and the manifests of `commits`.
    async fn named_by<'a>(
        &self,
        commits: impl Iterator<Item = &'a Commit>,
    ) -> Result<BTreeSet<String>> {
        let lists = stream::iter(commits).map(async |commit| {
            let listed = optional(self.list(commit).await)?.unwrap_or_default();
            let paths = listed.iter().map(|listed| &listed.path).chain([&commit.manifest_list]);
            Ok(paths.map(|path| location_of(path)).collect::<BTreeSet<_>>())
        });
        lists.buffered(CONCURRENT_REQUESTS).try_concat().await
    }
}
