//! Where a table's current metadata file is found, and how the next takes its place.
//!
//! A catalog has a pointer to swap. In a folder, a commit creates `vN.metadata.json`, and
//! `version-hint.text` follows.

use std::{fmt::Display, sync::Arc};

use bytes::Bytes;
use lakemark_formats::{Field, without_gzip};

use super::metadata::Metadata;
use crate::{
    Error, Result,
    model::{CatalogName, Creation, Race, data_file::locate, digest::short_hash, error::optional},
    ports::{Catalog, NextMetadata, Object, Store, list_all},
};

const SUFFIX: &str = ".metadata.json";

#[derive(Clone, Debug)]
pub(super) struct MetadataFile {
    pub(super) location: String,
    /// Tells it from a file of that name in a table that was made anew.
    pub(super) hash: u64,
    pub(super) metadata: Metadata,
}

pub(super) struct Home {
    pub(super) store: Arc<dyn Store>,
    pub(super) catalog: Arc<dyn Catalog>,
    /// The table's folder, or its name in a catalog if it has no known folder.
    pub(super) root: String,
    pub(super) name: Option<CatalogName>,
}

/// The location of a path in a table's metadata. Iceberg does not escape those.
pub(super) fn location_of(path: &str) -> String {
    locate(&path.replace('%', "%25"), "")
}

/// The reverse of [`location_of`].
pub(super) fn path_of(location: &str) -> String {
    if location.starts_with('/') { format!("file://{location}") } else { location.to_owned() }
}

pub(super) fn damaged(location: &str, cause: impl Display) -> Error {
    Error::blocked(format!(
        "the Iceberg metadata file {location} is damaged ({cause}). Restore it from a backup"
    ))
}

/// The number in the name of a metadata file, which is `v7` or `00007-…`.
fn number_of(location: &str) -> Option<u64> {
    let name = location.rsplit('/').next()?.strip_suffix(SUFFIX)?;
    name.trim_start_matches('v').split(['-', '.']).next()?.parse().ok()
}

impl MetadataFile {
    pub(super) fn parse(location: String, bytes: Bytes) -> Result<Self> {
        let hash = short_hash(&bytes);
        let bytes = without_gzip(bytes).map_err(|cause| damaged(&location, cause))?;
        let metadata: Metadata =
            serde_json::from_slice(&bytes).map_err(|cause| damaged(&location, cause))?;
        let remedy = match metadata.format_version {
            0 => return Err(damaged(&location, "it has no format version")),
            // Older writers spell no commit as -1.
            2 if metadata.current_snapshot_id.is_some_and(|id| id >= 0)
                && metadata.current().is_none() =>
            {
                return Err(damaged(&location, "it lacks its current snapshot"));
            }
            2 => return Ok(Self { location, hash, metadata }),
            1 => "Set its property `format-version` to 2",
            _ => "Copy its rows to a table of version 2",
        };
        Err(Error::blocked(format!(
            "the Iceberg table at {} has format version {}, and Lakemark knows only 2. {remedy}",
            metadata.location, metadata.format_version
        )))
    }
}

impl Home {
    /// Its service compacts it, expires its snapshots and deletes its files.
    pub(super) fn is_managed(&self) -> bool {
        matches!(self.name, Some(CatalogName::S3Tables { .. }))
    }

    fn numbered(&self, number: u64) -> String {
        format!("{}metadata/v{number}{SUFFIX}", self.root)
    }

    fn hint_location(&self) -> String {
        format!("{}metadata/version-hint.text", self.root)
    }

    pub(super) async fn read(&self, location: String) -> Result<MetadataFile> {
        let bytes = self.store.read(&location, None, None).await?;
        MetadataFile::parse(location, bytes)
    }

    /// The location of the current metadata file. A table that is not in its catalog yet is looked
    /// for in its folder, and its next commit registers it.
    pub(super) async fn current(&self) -> Result<Option<String>> {
        if let Some(name) = &self.name
            && let Some(entry) = self.catalog.find(name).await?
        {
            return Ok(entry.metadata.as_deref().map(location_of));
        }
        match self.root.strip_suffix('/').filter(|file| file.ends_with(SUFFIX)) {
            Some(file) => Ok(Some(file.to_owned())),
            None if CatalogName::split(&self.root).is_some() => Ok(None),
            None => self.current_in_folder().await,
        }
    }

    async fn current_in_folder(&self) -> Result<Option<String>> {
        let hint = optional(self.store.read(&self.hint_location(), None, None).await)?;
        let hint = String::from_utf8_lossy(&hint.unwrap_or_default()).trim().to_owned();
        let exists =
            async |location: &str| Ok::<_, Error>(self.store.stat(location).await?.is_some());
        match hint.parse::<u64>() {
            Ok(mut number) => {
                let (own, next) = (self.numbered(number), self.numbered(number.saturating_add(1)));
                let (is_there, mut has_next) = futures::try_join!(exists(&own), exists(&next))?;
                if is_there {
                    while has_next {
                        number += 1;
                        has_next = exists(&self.numbered(number + 1)).await?;
                    }
                    return Ok(Some(self.numbered(number)));
                }
            }
            // pyiceberg also takes a file's name there.
            Err(_) if !hint.is_empty() && !hint.contains('/') => {
                let named =
                    format!("{}metadata/{}{SUFFIX}", self.root, hint.trim_end_matches(SUFFIX));
                if exists(&named).await? {
                    return Ok(Some(named));
                }
            }
            Err(_) => {}
        }

        let numbered =
            list_all(self.store.as_ref(), &format!("{}metadata/v", self.root), None).await?;
        let latest = numbered
            .into_iter()
            .filter_map(|file| Some((number_of(&file.location)?, file.location)))
            .max();
        match (latest, self.latest_of_a_catalog().await?) {
            (Some((_, location)), _) => Ok(Some(location)),
            // With a catalog, these are of a first commit that has not been made.
            (None, Some(_)) if self.name.is_none() => Err(Error::blocked(format!(
                "the Iceberg table at {} belongs to a catalog, which alone knows its current version. \
                 Name it with `glue_table`, read it as \"table:glue:DATABASE.TABLE\", or give the \
                 location of one metadata file",
                self.root
            ))),
            (None, _) => Ok(None),
        }
    }

    /// The last metadata file that is named as catalogs name them.
    async fn latest_of_a_catalog(&self) -> Result<Option<Object>> {
        let files =
            list_all(self.store.as_ref(), &format!("{}metadata/0", self.root), None).await?;
        Ok(files
            .into_iter()
            .filter(|file| file.location.ends_with(SUFFIX))
            .max_by_key(|file| file.modified))
    }

    /// Fails if the table has gone on from `current` in a catalog, as what was done there would be
    /// undone here.
    async fn check_not_forked(&self, current: &str) -> Result<()> {
        let (ours, theirs) =
            futures::try_join!(self.store.stat(current), self.latest_of_a_catalog())?;
        match ours.zip(theirs).filter(|(ours, theirs)| theirs.modified > ours.modified) {
            Some((_, theirs)) => Err(Error::blocked(format!(
                "{} was committed through a catalog, and this job keeps its table in a folder. If \
                 that is Glue, set `glue_table`. Otherwise copy that file to {} to go on from it, \
                 or delete it",
                theirs.location,
                self.numbered(number_of(current).unwrap_or(0) + 1)
            ))),
            None => Ok(()),
        }
    }

    /// The location that a new table's metadata is to name.
    pub(super) async fn new_location(&self) -> Result<String> {
        let location = match &self.name {
            Some(name) if self.is_managed() => Some(self.catalog.reserve(name).await?),
            _ => None,
        };
        Ok(path_of(location.as_deref().unwrap_or(&self.root).trim_end_matches('/')))
    }

    /// Makes `metadata` the current file in place of `base`. `unique` is a UUID.
    pub(super) async fn replace(
        &self,
        base: Option<&str>,
        metadata: Metadata,
        columns: Vec<Field>,
        unique: &str,
    ) -> Result<Option<MetadataFile>> {
        let bytes = Bytes::from(serde_json::to_vec(&metadata).map_err(Error::bug)?);
        let (hash, number) = (short_hash(&bytes), base.and_then(number_of).unwrap_or(0) + 1);
        let Some(name) = &self.name else {
            if let Some(base) = base {
                self.check_not_forked(base).await?;
            }
            let location = self.numbered(number);
            let is_won = self.store.create(&location, bytes).await? == Creation::Created;
            return Ok(is_won.then_some(MetadataFile { location, hash, metadata }));
        };

        let location =
            format!("{}/metadata/{number:05}-{unique}{SUFFIX}", location_of(&metadata.location));
        let ((), entry) =
            futures::try_join!(self.store.put(&location, bytes), self.catalog.find(name))?;
        if entry
            .as_ref()
            .is_some_and(|entry| entry.metadata.as_deref().map(location_of).as_deref() != base)
        {
            return Ok(None);
        }
        let next =
            NextMetadata { file: location.clone(), table: metadata.location.clone(), columns };
        if self.catalog.swap(name, entry.as_ref(), &next).await? == Race::Lost {
            return Ok(None);
        }
        if entry.is_none() && base.is_some() {
            // Readers of the folder would otherwise stay at the last version before the catalog.
            self.store.delete(&[self.hint_location()]).await?;
        }
        Ok(Some(MetadataFile { location, hash, metadata }))
    }

    /// Brings the hint up to date. Whoever writes it last looks again afterwards, so a slow writer
    /// does not leave an old one.
    pub(super) async fn write_hint(&self) -> Result<()> {
        let mut written = None;
        while self.name.is_none()
            && let Some(number) = self.current_in_folder().await?.as_deref().and_then(number_of)
            && Some(number) != written
        {
            self.store.put(&self.hint_location(), number.to_string().into()).await?;
            written = Some(number);
        }
        Ok(())
    }
}
