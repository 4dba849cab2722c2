//! What a job keeps in the ledger, as typed items. `docs/architecture.md` describes the layout.

mod batch;
mod bookmark;
mod counts;
mod head;
mod held;
mod manifest;
mod quarantine;
mod rebuild;
mod redact;
mod roster;
mod run;
mod schema;
mod schema_copy;
mod slot;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use batch::{Batch, BatchKind, State, is_default};
pub(crate) use bookmark::{Bookmark, Entry, Hold, Holder, Scope};
pub(crate) use counts::{Counts, flat_counts};
use futures::future::try_join_all;
pub(crate) use head::{Head, Lease, Plan};
pub use held::HeldFile;
pub(crate) use held::MAX_COUNTED;
pub(crate) use manifest::{
    Erasure, FileOutcome, FileRecord, Manifest, Manifests, Partitioning, Rewound, SourceCheckpoint,
};
pub(crate) use quarantine::Quarantine;
pub(crate) use rebuild::{Found, Rebuilt};
pub(crate) use roster::{Enrolment, MemberLedger};
pub use schema::SchemaChange;
pub(crate) use schema::StoredSchema;
pub(crate) use schema_copy::SchemaOf;
use serde::{Serialize, de::DeserializeOwned};
pub(crate) use slot::{SlotHold, SlotState};
pub(crate) use upkeep::{Checked, Sweep, Upkeep};

use crate::{
    Error, ErrorKind, Result,
    model::{
        Race, Runtime,
        deadline::Backoff,
        digest::{digest, short_hash},
        error::shell_word,
    },
    ports::{Item, Key, Ledger, Span, Write, Written},
};

/// The version of everything stored in the ledger and the work folder.
///
/// Format 2 only adds fields and kinds of item, so format 1 is read as it is. A reader of format 1
/// would skip those fields, and so publish a batch without its new schema, or forget an erasure.
pub(crate) const FORMAT: u32 = 2;
/// Fixed for ever: stored keys depend on it.
const SHARDS: u64 = 16;
const WRITE_ATTEMPTS: u32 = 4;
/// DynamoDB's sort keys hold 1,024 bytes, which an S3 key alone can fill.
const SORT_KEY_BYTES: usize = 900;
/// Up to this many keys, asking for each takes no more requests than reading every shard by range.
const FEW_KEYS: usize = 100 * SHARDS as usize;

/// A range is read for at most this many items for each that is wanted. DynamoDB gives some 3,000
/// to a request for a range, and 100 to one for keys.
const ITEMS_PER_WANTED: usize = 8;

/// A value as it was read, with the revision that a write must name to replace it.
#[derive(Clone, Debug)]
pub(crate) struct Stored<T> {
    pub(crate) revision: u64,
    pub(crate) value: T,
}

impl<T> Stored<T> {
    pub(crate) fn revision_of(stored: &Option<Self>) -> Option<u64> {
        stored.as_ref().map(|stored| stored.revision)
    }
}

/// A sort key that keeps the order of all but very long names.
fn sort_key(name: &str) -> String {
    if name.len() <= SORT_KEY_BYTES {
        return name.to_owned();
    }
    format!("{}#{}", &name[..name.floor_char_boundary(SORT_KEY_BYTES)], digest(name.as_bytes()))
}

/// The kind under which one shard of `kind` is stored.
fn shard_kind(kind: &str, shard: u64) -> String {
    format!("{kind}#{shard:x}")
}

/// One job's items in the ledger.
#[derive(Clone)]
pub(crate) struct JobLedger {
    /// For messages.
    job: String,
    /// What its keys start with.
    stored_name: String,
    port: Arc<dyn Ledger>,
    runtime: Runtime,
}

impl JobLedger {
    pub(crate) fn new(job: &str, port: Arc<dyn Ledger>, runtime: Runtime) -> Self {
        Self { job: job.to_owned(), stored_name: job.to_owned(), port, runtime }
    }

    /// The items of another job in the same ledger, which has them under `stored_name`.
    pub(crate) fn for_job(&self, job: &str, stored_name: &str) -> Self {
        Self { job: job.to_owned(), stored_name: stored_name.to_owned(), ..self.clone() }
    }

    /// The key of this job's item `name`, of a kind that has one partition.
    pub(crate) fn key(&self, kind: &str, name: &str) -> Key {
        Key { partition: format!("{}#{kind}", self.stored_name), sort: sort_key(name) }
    }

    /// For kinds of item that every worker writes.
    pub(crate) fn sharded_key(&self, kind: &str, name: &str) -> Key {
        self.key(&shard_kind(kind, short_hash(name.as_bytes()) % SHARDS), name)
    }

    /// Every item of `kind`.
    pub(crate) fn span(&self, kind: &str) -> Span {
        Span { partition: self.key(kind, "").partition, ..Span::default() }
    }

    /// Refuses an item that a newer version wrote, rather than misread it.
    pub(crate) fn decode<T: DeserializeOwned>(&self, item: Item) -> Result<Stored<T>> {
        if item.format > FORMAT {
            return Err(Error::blocked(format!(
                "job {:?} has a ledger in format {}, written by a newer Lakemark; \
                 this one ({}) knows format {FORMAT}. Upgrade Lakemark",
                self.job,
                item.format,
                env!("CARGO_PKG_VERSION"),
            )));
        }
        let damaged = |cause| {
            Error::blocked(format!(
                "job {:?} has a damaged ledger item ({cause}). Restore the ledger from a backup, \
                 or rebuild it with `lakemark recover {}`",
                self.job,
                shell_word(&self.job)
            ))
        };
        Ok(Stored {
            revision: item.revision,
            value: serde_json::from_str(&item.body).map_err(damaged)?,
        })
    }

    pub(crate) fn decode_some<T: DeserializeOwned>(
        &self,
        item: Option<Item>,
    ) -> Result<Option<Stored<T>>> {
        item.map(|item| self.decode(item)).transpose()
    }

    /// Items of different types, in one request.
    pub(crate) async fn get_raw<const N: usize>(
        &self,
        keys: [Key; N],
    ) -> Result<[Option<Item>; N]> {
        self.port
            .get(&keys)
            .await?
            .try_into()
            .map_err(|_| Error::bug("the ledger gave the wrong number of items"))
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, key: Key) -> Result<Option<Stored<T>>> {
        let [item] = self.get_raw([key]).await?;
        self.decode_some(item)
    }

    pub(crate) async fn get_each<T: DeserializeOwned>(
        &self,
        keys: &[Key],
    ) -> Result<Vec<Option<Stored<T>>>> {
        let items = if keys.is_empty() { Vec::new() } else { self.port.get(keys).await? };
        items.into_iter().map(|item| self.decode_some(item)).collect()
    }

    /// The items of `span`, with their bodies unparsed.
    pub(crate) async fn range_raw(&self, span: &Span) -> Result<Vec<(String, Item)>> {
        self.port.range(span).await
    }

    pub(crate) async fn range<T: DeserializeOwned>(
        &self,
        span: &Span,
    ) -> Result<Vec<(String, Stored<T>)>> {
        self.port
            .range(span)
            .await?
            .into_iter()
            .map(|(sort, item)| Ok((sort, self.decode(item)?)))
            .collect()
    }

    /// Up to `limit` items of `kind` that come `after` a sort key, and the key to go on after if
    /// there may be more.
    pub(crate) async fn page<T: DeserializeOwned>(
        &self,
        kind: &str,
        after: Option<String>,
        limit: usize,
    ) -> Result<(Vec<(String, Stored<T>)>, Option<String>)> {
        let between = after.map(|after| (after + "\0", char::MAX.to_string().repeat(2)));
        let found = self.range(&Span { between, limit: Some(limit), ..self.span(kind) }).await?;
        let next = found.get(limit.saturating_sub(1)).map(|(last, _)| last.clone());
        Ok((found, next))
    }

    /// The items of a sharded kind, by sort key.
    pub(crate) async fn range_sharded<T: DeserializeOwned>(
        &self,
        kind: &str,
    ) -> Result<BTreeMap<String, Stored<T>>> {
        let spans: Vec<_> = (0..SHARDS).map(|shard| self.span(&shard_kind(kind, shard))).collect();
        let shards = try_join_all(spans.iter().map(|span| self.range::<T>(span))).await?;
        Ok(shards.into_iter().flatten().collect())
    }

    /// The items of a sharded kind with these names, in as few requests as their number allows.
    pub(crate) async fn get_sharded<T: DeserializeOwned>(
        &self,
        kind: &str,
        names: &[&str],
    ) -> Result<Vec<Option<Stored<T>>>> {
        let keys: Vec<_> = names.iter().map(|name| self.sharded_key(kind, name)).collect();
        if keys.len() <= FEW_KEYS {
            return self.get_each(&keys).await;
        }

        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (index, key) in keys.iter().enumerate() {
            shards.entry(&key.partition).or_default().push((index, key));
        }
        let mut items = vec![None; keys.len()];
        for (index, item) in try_join_all(shards.into_values().map(|wanted| self.get_near(wanted)))
            .await?
            .into_iter()
            .flatten()
        {
            items[index] = item;
        }
        items.into_iter().map(|item| self.decode_some(item)).collect()
    }

    /// Some items of one partition, each with the number that it was given. They are read by range
    /// as far as they lie close together.
    async fn get_near(&self, mut wanted: Vec<(usize, &Key)>) -> Result<Vec<(usize, Option<Item>)>> {
        wanted.sort_unstable_by_key(|(_, key)| &key.sort);
        let (Some((_, first)), Some((_, last))) = (wanted.first(), wanted.last()) else {
            return Ok(Vec::new());
        };
        let limit = wanted.len() * ITEMS_PER_WANTED;
        let span = Span {
            partition: first.partition.clone(),
            between: Some((first.sort.clone(), last.sort.clone())),
            descending: false,
            limit: Some(limit),
        };
        let found = self.port.range(&span).await?;
        let end = found.get(limit - 1).map_or(&last.sort, |(sort, _)| sort);
        let (near, far) = wanted.split_at(wanted.partition_point(|(_, key)| key.sort <= *end));

        let look_up = |(_, key): &(usize, &Key)| {
            let place = found.binary_search_by_key(&&key.sort, |(sort, _)| sort);
            place.ok().map(|place| found[place].1.clone())
        };
        let mut items: Vec<_> = near.iter().map(look_up).collect();
        if !far.is_empty() {
            let keys: Vec<_> = far.iter().map(|&(_, key)| key.clone()).collect();
            items.extend(self.port.get(&keys).await?);
        }
        Ok(wanted.iter().map(|(index, _)| *index).zip(items).collect())
    }

    /// A put that happens only if the item is still at `expected`.
    pub(crate) fn put<T: Serialize>(
        &self,
        key: Key,
        expected: Option<u64>,
        value: &T,
    ) -> Result<Write> {
        let item = Item {
            revision: expected.unwrap_or(0) + 1,
            writer: format!("{:016x}", self.runtime.random()),
            format: FORMAT,
            body: serde_json::to_string(value).map_err(Error::bug)?,
        };
        Ok(Write { key, expected, item: Some(item) })
    }

    /// Repeats writes whose outcome is unknown. One may still have landed, and been overwritten, if
    /// it is refused.
    pub(crate) async fn write(&self, writes: &[Write]) -> Result<Vec<Written>> {
        if writes.is_empty() {
            return Ok(Vec::new());
        }

        let mut backoff = Backoff::new();
        let mut attempt = 1;
        let outcomes = loop {
            match self.port.write(writes).await {
                Err(error) if error.is(ErrorKind::Transient) && attempt < WRITE_ATTEMPTS => {
                    backoff.wait(&self.runtime).await
                }
                other => break other?,
            }
            attempt += 1;
        };

        // An attempt that seemed to fail may have landed, and then refused its own repetition.
        let recognise = |(outcome, write): (Written, &Write)| match outcome {
            Written::Refused(found) if found == write.item => Written::Done,
            other => other,
        };
        Ok(outcomes.into_iter().zip(writes).map(recognise).collect())
    }

    /// Puts `value` in the place of the item at the revision `expected`, or of none.
    pub(crate) async fn swap<T: Serialize>(
        &self,
        key: Key,
        expected: Option<u64>,
        value: &T,
    ) -> Result<Race> {
        let outcomes = self.write(&[self.put(key, expected, value)?]).await?;
        Ok(if outcomes == [Written::Done] { Race::Won } else { Race::Lost })
    }

    /// Deletes the items that still have these revisions.
    pub(crate) async fn delete(&self, items: impl IntoIterator<Item = (Key, u64)>) -> Result<()> {
        let writes: Vec<_> = items
            .into_iter()
            .map(|(key, revision)| Write { key, expected: Some(revision), item: None })
            .collect();
        self.write(&writes).await.map(drop)
    }

    /// Applies `change`, starting from what is `known`, until a write wins or `change` gives
    /// `None`. `change` may meet its own result, so doing it twice must equal doing it once.
    pub(crate) async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: Key,
        mut known: Option<Stored<T>>,
        mut change: impl FnMut(Option<&T>) -> Option<T>,
    ) -> Result<Option<Stored<T>>> {
        while let Some(value) = change(known.as_ref().map(|stored| &stored.value)) {
            let expected = Stored::revision_of(&known);
            match self.write(&[self.put(key.clone(), expected, &value)?]).await?.pop() {
                Some(Written::Refused(found)) => known = self.decode_some(found)?,
                _ => return Ok(Some(Stored { revision: expected.unwrap_or(0) + 1, value })),
            }
        }
        Ok(known)
    }
}
