//! One store over S3 and folders, some of which stand in for buckets.

use std::{collections::BTreeMap, ops::Range};

use async_trait::async_trait;
use bytes::Bytes;
use lakemark_core::{
    Error, Result,
    ports::{Creation, Object, Page, Store, Upload},
};

use crate::{FolderStore, S3Store};

pub(crate) struct Router {
    pub(crate) s3: S3Store,
    pub(crate) folders: FolderStore,
    /// Folders by bucket name.
    pub(crate) local_buckets: BTreeMap<String, String>,
}

impl Router {
    /// The store that has `location`, and its name there.
    fn route(&self, location: &str) -> Result<(&dyn Store, String)> {
        let Some(rest) = location.strip_prefix("s3://") else {
            return Ok((&self.folders, location.to_owned()));
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        match self.local_buckets.get(bucket) {
            None => Ok((&self.s3, location.to_owned())),
            Some(_) if key.split('/').any(|step| step == "..") => Err(Error::blocked(format!(
                "{location} leads out of the folder that stands in for its bucket"
            ))),
            Some(folder) => Ok((&self.folders, format!("{folder}/{key}"))),
        }
    }

    /// `object`, which a folder has listed, as the file at `location` in the bucket that the folder
    /// stands in for.
    fn in_bucket(&self, object: Object, location: String) -> Object {
        let in_any_bucket = |real: String| {
            let mut buckets = self.local_buckets.iter();
            let found = buckets.find_map(|(bucket, folder)| {
                Some(format!("s3://{bucket}/{}", real.strip_prefix(folder)?.strip_prefix('/')?))
            });
            found.unwrap_or(real)
        };
        Object { location, real_location: object.real_location.map(in_any_bucket), ..object }
    }
}

#[async_trait]
impl Store for Router {
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page> {
        let (store, routed) = self.route(prefix)?;
        let after = after.map(|after| self.route(after)).transpose()?;
        let mut page =
            store.list(&routed, after.as_ref().map(|(_, after)| after.as_str()), page).await?;

        if routed != prefix {
            let relocate = |object: Object| {
                let location = format!("{prefix}{}", &object.location[routed.len()..]);
                self.in_bucket(object, location)
            };
            page.objects = page.objects.into_iter().map(relocate).collect();
        }
        Ok(page)
    }

    async fn children(&self, folder: &str) -> Result<Vec<String>> {
        let (store, routed) = self.route(folder)?;
        let children = store.children(&routed).await?.into_iter();
        Ok(children.map(|child| format!("{folder}{}", &child[routed.len()..])).collect())
    }

    async fn check(&self, folder: &str) -> Result<()> {
        let (store, routed) = self.route(folder)?;
        store.check(&routed).await
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        let (store, routed) = self.route(location)?;
        let object = store.stat(&routed).await?;
        if routed == location {
            return Ok(object);
        }
        Ok(object.map(|object| self.in_bucket(object, location.to_owned())))
    }

    async fn may_be_same_file(&self, location: &str, earlier: &str) -> Result<bool> {
        // A folder that stands in for a bucket follows S3's rule.
        let are_folders = !location.starts_with("s3://") && !earlier.starts_with("s3://");
        Ok(are_folders && self.folders.may_be_same_file(location, earlier).await?)
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let (store, routed) = self.route(location)?;
        store.read(&routed, pinned, range).await
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        let (store, routed) = self.route(location)?;
        store.put(&routed, bytes).await
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        let (store, routed) = self.route(location)?;
        store.create(&routed, bytes).await
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        let (store, routed) = self.route(location)?;
        store.upload(&routed).await
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let (store, from) = self.route(from)?;
        let (_, to) = self.route(to)?;
        if from.starts_with("s3://") != to.starts_with("s3://") {
            return Err(Error::config(format!(
                "{from} and {to} must both be in S3, or both be folders"
            )));
        }
        store.copy(&from, &to).await
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        let routed = locations
            .iter()
            .map(|location| self.route(location).map(|(_, routed)| routed))
            .collect::<Result<Vec<_>>>()?;
        let (in_s3, in_folders): (Vec<_>, Vec<_>) =
            routed.into_iter().partition(|location| location.starts_with("s3://"));
        futures::try_join!(self.s3.delete(&in_s3), self.folders.delete(&in_folders)).map(drop)
    }
}
