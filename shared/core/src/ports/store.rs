//! Files, in S3 or in folders. A location is an `s3://` URL or an absolute path; a folder's ends in
//! `/`.

use std::ops::{Range, RangeInclusive};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};

use super::Time;
use crate::{Result, model::Creation};

/// One version of a file.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Object {
    pub location: String,
    pub size: u64,
    /// Opaque, and different whenever the bytes may be.
    pub fingerprint: String,
    pub modified: Time,
    /// Where the file really is, if a link leads there from `location`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub real_location: Option<String>,
}

/// Some of a listing, in the byte order of its locations.
#[derive(Clone, Debug, Default)]
pub struct Page {
    pub objects: Vec<Object>,
    /// Passed to [`Store::list`] for the next page, if there is one.
    pub next: Option<String>,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// The files at any depth whose location starts with `prefix` and sorts after `after`.
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page>;

    /// The locations of the files and folders directly in `folder`.
    async fn children(&self, folder: &str) -> Result<Vec<String>>;

    /// Fails if `folder` could not hold files: no listing tells an empty one from a misspelt one.
    async fn check(&self, folder: &str) -> Result<()>;

    async fn stat(&self, location: &str) -> Result<Option<Object>>;

    /// Whether the file at `location` may be the very one that was at `earlier`, and no copy of it:
    /// both paths lead to one file, or `earlier` leads nowhere now. An object has only one key.
    async fn may_be_same_file(&self, _location: &str, _earlier: &str) -> Result<bool> {
        Ok(false)
    }

    /// Fails as `Missing`, or as `Changed` if the file lacks the `pinned` fingerprint.
    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes>;

    /// Writes the file whole or not at all, over any other.
    async fn put(&self, location: &str, bytes: Bytes) -> Result<()>;

    /// As [`Self::put`] if there is no such file. `Existed` can also follow from an earlier
    /// attempt's own success.
    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation>;

    /// Starts a file under a name that nobody reads until it is finished.
    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>>;

    /// The copy appears whole or not at all.
    async fn copy(&self, from: &str, to: &str) -> Result<()>;

    /// Files that are not there count as deleted.
    async fn delete(&self, locations: &[String]) -> Result<()>;
}

/// A file being written.
#[async_trait]
pub trait Upload: Send {
    async fn write(&mut self, bytes: Bytes) -> Result<()>;

    /// Makes the file durable, or leaves no unfinished upload behind.
    async fn finish(self: Box<Self>) -> Result<()>;

    async fn abort(self: Box<Self>) -> Result<()>;
}

pub(crate) fn list_pages<'a>(
    store: &'a dyn Store,
    prefix: &'a str,
    after: Option<&'a str>,
) -> impl Stream<Item = Result<Vec<Object>>> + 'a {
    stream::try_unfold(Some(None), move |token: Option<Option<String>>| async move {
        let Some(token) = token else { return Ok(None) };
        let page = store.list(prefix, after, token.as_deref()).await?;
        Ok(Some((page.objects, page.next.map(Some))))
    })
}

/// As [`list_pages`], without the `skipped` locations, of which each range costs one page at most.
/// Each page comes with whether it is the last.
pub(crate) fn list_pages_without<'a>(
    store: &'a dyn Store,
    prefix: &'a str,
    after: Option<&str>,
    skipped: &'a [RangeInclusive<String>],
) -> impl Stream<Item = Result<(Vec<Object>, bool)>> + use<'a> {
    let start = Some((after.map(str::to_owned), None::<String>));
    stream::try_unfold(start, move |place| async move {
        let Some((after, token)) = place else { return Ok(None) };
        let Page { mut objects, next } =
            store.list(prefix, after.as_deref(), token.as_deref()).await?;
        let range_of =
            |object: &Object| skipped.iter().find(|range| range.contains(&object.location));
        let place = next.map(|token| match objects.last().and_then(range_of) {
            Some(range) => (Some(range.end().clone()), None),
            None => (after, Some(token)),
        });
        objects.retain(|object| range_of(object).is_none());
        Ok(Some(((objects, place.is_none()), place)))
    })
}

pub(crate) async fn list_all(
    store: &dyn Store,
    prefix: &str,
    after: Option<&str>,
) -> Result<Vec<Object>> {
    list_pages(store, prefix, after).try_concat().await
}
