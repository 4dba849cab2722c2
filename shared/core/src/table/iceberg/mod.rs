//! Iceberg at format version 2. A table's version is the sequence number of its current snapshot.
//!
//! The `iceberg` crate cannot rewrite files, and reads the real clock, which a seeded simulation
//! cannot repeat.

mod avro;
mod change;
mod deletes;
mod files;
mod header;
mod history;
mod home;
mod ids;
mod manifest;
mod metadata;
mod metrics;
mod schema;
mod spec;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use change::Change;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};
pub(super) use header::Header;
use home::{Home, MetadataFile, damaged, location_of};
pub(crate) use ids::FieldIds;
use manifest::{Content, Listed, Manifest};
use metadata::{Commit, Metadata};
pub(crate) use metrics::metrics_tag;

use super::{Edit, RowChange, Snapshot, Table, Transaction};
use crate::{
    Error, ErrorKind, Result,
    config::Settings,
    model::{CatalogName, DatePart, Race, Time, digest::short_hash, lock},
    ports::{Compute, FileIo},
};

/// What Lakemark's commits name as their engine.
const ENGINE: &str = "lakemark";
const CONCURRENT_REQUESTS: usize = 16;
/// Files can expire between two reads, so that one is missing is believed only at the last try.
const READ_ATTEMPTS: usize = 3;

/// One table, with the snapshot that was last read from it.
pub(super) struct Iceberg {
    home: Home,
    options: Options,
    cache: Mutex<Option<Arc<Snapshot>>>,
}

/// How a job writes its table.
#[derive(Default)]
struct Options {
    date_parts: Vec<DatePart>,
    /// How long snapshots stay. `None` if a service expires them.
    retention: Option<Duration>,
    in_lower_case: bool,
}

impl Iceberg {
    /// `place` is the table's name in a catalog, or else its folder `root`.
    pub(super) fn at(io: &FileIo, place: &str, root: &str) -> Self {
        let name = CatalogName::split(place).map(|(name, _)| name);
        let home = Home {
            store: io.store.clone(),
            catalog: io.catalog.clone(),
            root: root.to_owned(),
            name,
        };
        Self { home, options: Options::default(), cache: Mutex::default() }
    }

    pub(super) fn of_job(io: &FileIo, settings: &Settings) -> Self {
        let table = Self::at(io, &settings.log_root(), &settings.target);
        let is_managed = table.home.is_managed();
        let options = Options {
            date_parts: settings.shaping.date_parts.clone(),
            retention: Some(settings.compaction.retention).filter(|_| !is_managed),
            in_lower_case: is_managed,
        };
        Self { options, ..table }
    }

    async fn list(&self, commit: &Commit) -> Result<Vec<Listed>> {
        let location = location_of(&commit.manifest_list);
        let bytes = self.home.store.read(&location, None, None).await?;
        manifest::read_list(bytes).map_err(|cause| damaged(&location, cause))
    }

    /// A manifest never changes, so those that `known` has are not read again.
    async fn manifests(
        &self,
        listed: Vec<Listed>,
        known: Option<&Header>,
    ) -> Result<Vec<Arc<Manifest>>> {
        let known = known.iter().flat_map(|known| &known.manifests);
        let known: HashMap<_, _> =
            known.map(|manifest| (&manifest.listed.path, manifest)).collect();
        let read = async |listed: Listed| {
            if let Some(manifest) = known.get(&listed.path) {
                return Ok(Arc::clone(manifest));
            }
            let location = location_of(&listed.path);
            let bytes = self.home.store.read(&location, None, None).await?;
            Manifest::read(listed, bytes).map(Arc::new).map_err(|cause| damaged(&location, cause))
        };
        stream::iter(listed).map(read).buffered(CONCURRENT_REQUESTS).try_collect().await
    }

    async fn refresh(&self) -> Result<Option<Arc<Snapshot>>> {
        let Some(location) = self.home.current().await? else {
            self.forget();
            return Ok(None);
        };
        let cached = self.cached();
        let known = cached.as_ref().and_then(|cached| cached.iceberg.as_deref());
        let same_name = known.filter(|known| known.file.location == location);
        // A catalog's files have unique names. A folder's are the same in a table that was made anew.
        if same_name.is_some() && self.home.name.is_some() {
            return Ok(cached);
        }
        let bytes = self.home.store.read(&location, None, None).await?;
        if same_name.is_some_and(|known| known.file.hash == short_hash(&bytes)) {
            return Ok(cached);
        }

        let file = MetadataFile::parse(location, bytes)?;
        let mut manifests = Vec::new();
        if let Some(commit) = file.metadata.current() {
            manifests = self.manifests(self.list(commit).await?, known).await?;
            check_complete(commit, &manifests)?;
        }
        self.keep(file, manifests, cached.as_deref()).map(Some)
    }

    fn keep(
        &self,
        file: MetadataFile,
        manifests: Vec<Arc<Manifest>>,
        earlier: Option<&Snapshot>,
    ) -> Result<Arc<Snapshot>> {
        let root = &self.home.root;
        let snapshot = Header::new(file, manifests, root)?.into_snapshot(root, earlier);
        Ok(lock(&self.cache).insert(Arc::new(snapshot)).clone())
    }

    async fn header(&self) -> Result<Option<Arc<Header>>> {
        Ok(self.latest().await?.and_then(|table| table.iceberg.clone()))
    }
}

/// A list that is cut short after its header is sound Avro, and would make the table seem empty.
/// Other engines' totals are not relied on.
fn check_complete(commit: &Commit, manifests: &[Arc<Manifest>]) -> Result<()> {
    let live = manifests.iter().flat_map(|manifest| manifest.live());
    let count = live.filter(|entry| entry.file.content == Content::Data).count().to_string();
    match commit.says("total-data-files").filter(|_| commit.says("engine-name") == Some(ENGINE)) {
        Some(total) if total != count => {
            let cause = format!("it leads to {count} data files, and its snapshot counts {total}");
            Err(damaged(&commit.manifest_list, cause))
        }
        _ => Ok(()),
    }
}

#[async_trait(?Send)]
impl Table for Iceberg {
    async fn latest(&self) -> Result<Option<Arc<Snapshot>>> {
        for _ in 1..READ_ATTEMPTS {
            match self.refresh().await {
                Err(error) if error.is(ErrorKind::Missing) => {}
                other => return other,
            }
        }
        self.refresh().await.map_err(|error| match error.kind() {
            ErrorKind::Missing => Error::blocked(format!(
                "the Iceberg table lacks a file: {error}. Restore it from a backup"
            )),
            _ => error,
        })
    }

    fn cached(&self) -> Option<Arc<Snapshot>> {
        lock(&self.cache).clone()
    }

    fn forget(&self) {
        lock(&self.cache).take();
    }

    async fn fingerprints(&self, from: u64) -> Result<Vec<(u64, u64)>> {
        let Some(location) = self.home.current().await? else { return Ok(Vec::new()) };
        let metadata = self.home.read(location).await?.metadata;
        let later = metadata.ancestry().take_while(|commit| commit.sequence_number >= from);
        let mut versions: Vec<_> =
            later.map(|it| (it.sequence_number, it.snapshot_id.cast_unsigned())).collect();
        versions.reverse();
        Ok(versions)
    }

    fn changes(&self, first: u64, last: u64) -> LocalBoxStream<'_, Result<RowChange>> {
        let changes = async move {
            // The caller's own snapshot names the fields, if it reaches that far.
            let table = match self.cached().filter(|cached| cached.version >= last) {
                Some(cached) => cached.iceberg.clone(),
                None => self.header().await?,
            };
            let table = table.ok_or_else(|| Error::new(ErrorKind::Missing, "the table is gone"))?;
            let commits = stream::iter(self.commits(&table, first, last).await?);
            let names = Arc::new(table.names_of_history());
            let change = move |(commit, parent)| {
                let (table, names) = (table.clone(), names.clone());
                async move { self.row_change(&table, names, commit, parent).await }
            };
            Ok::<_, Error>(commits.map(change).buffered(CONCURRENT_REQUESTS))
        };
        stream::once(changes).try_flatten().boxed_local()
    }

    fn accepts(&self, base: Option<&Snapshot>, transaction: &Transaction<'_>) -> bool {
        let base = base.and_then(|base| base.iceberg.as_deref());
        change::next_schema(transaction, base, &self.options).is_some()
    }

    async fn commit(
        &self,
        base: Option<Arc<Snapshot>>,
        transaction: &Transaction<'_>,
    ) -> Result<Race> {
        let header = base.as_ref().and_then(|base| base.iceberg.as_deref());
        let metadata = match header {
            Some(header) => header.metadata().clone(),
            None => Metadata::new(transaction.table_id, self.home.new_location().await?),
        };
        let Change { metadata, nodes, manifests, files, unique } =
            Change::new(transaction, header, metadata, &self.options)?;
        let write =
            async |(location, bytes): (String, _)| self.home.store.put(&location, bytes).await;
        stream::iter(files)
            .map(write)
            .buffer_unordered(CONCURRENT_REQUESTS)
            .try_collect::<()>()
            .await?;

        // A lost race leaves its files to clean-up, since it may be this commit that has won.
        let columns = nodes.iter().filter_map(|node| node.field().ok()).collect();
        let earlier = header.map(|header| header.file.location.as_str());
        match self.home.replace(earlier, metadata, columns, &unique).await? {
            Some(file) => self.keep(file, manifests, base.as_deref()).map(|_| Race::Won),
            None => Ok(Race::Lost),
        }
    }

    async fn expose(&self, _: &[Edit<'_>]) -> Result<()> {
        self.home.write_hint().await
    }

    async fn removals_by_others(
        &self,
        locations: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, Time>> {
        match self.header().await? {
            Some(table) => self.removed_by_others(&table, locations).await,
            None => Ok(BTreeMap::new()),
        }
    }

    async fn before_erasure(&self, first: u64, _: &Compute) -> Result<Vec<String>> {
        match self.header().await?.filter(|_| !self.home.is_managed()) {
            Some(table) => self.older_than_erasure(&table, first).await,
            None => Ok(Vec::new()),
        }
    }

    async fn expired(&self, expiry: Time) -> Result<Vec<String>> {
        match self.header().await?.filter(|_| !self.home.is_managed()) {
            Some(table) => self.unneeded(&table, expiry).await,
            None => Ok(Vec::new()),
        }
    }
}
