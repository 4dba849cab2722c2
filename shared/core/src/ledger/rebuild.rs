//! Replacing what a job's ledger says of its table, whatever state that is in.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use lakemark_formats::Schema;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Batch, Bookmark, FORMAT, Head, Holder, JobLedger, SHARDS, Scope, StoredSchema, shard_kind,
};
use crate::{
    Deadline, Error, Result,
    model::BatchId,
    ports::{Item, Key, Write, Written},
};

const WRITES_AT_ONCE: usize = 2000;

/// The items that a recovery replaces, as they are.
pub(crate) struct Found {
    items: BTreeMap<Key, Item>,
    /// Those that can be read.
    pub(crate) batches: BTreeMap<BatchId, Batch>,
    /// An item cannot be read, or names a batch that the ledger lacks.
    pub(crate) is_damaged: bool,
}

/// What they are to be.
#[derive(Default)]
pub(crate) struct Rebuilt {
    pub(crate) batches: BTreeMap<BatchId, Batch>,
    pub(crate) bookmarks: BTreeMap<String, Bookmark>,
    /// By hash.
    pub(crate) holders: BTreeMap<String, Holder>,
    pub(crate) schema: StoredSchema,
    pub(crate) source_schema: Option<Schema>,
}

impl JobLedger {
    /// `None` if it is damaged. One that a newer version wrote is still refused.
    pub(crate) fn decode_if_sound<T: DeserializeOwned>(&self, item: &Item) -> Result<Option<T>> {
        match self.decode(item.clone()) {
            Err(_) if item.format <= FORMAT => Ok(None),
            decoded => decoded.map(|stored| Some(stored.value)),
        }
    }

    async fn items_of(&self, kinds: Vec<String>) -> Result<Vec<(Key, Item)>> {
        let of_kind = async |kind: &String| {
            let span = self.span(kind);
            let key = |sort| Key { partition: span.partition.clone(), sort };
            Ok::<Vec<_>, Error>(
                self.range_raw(&span)
                    .await?
                    .into_iter()
                    .map(|(sort, it)| (key(sort), it))
                    .collect(),
            )
        };
        Ok(try_join_all(kinds.iter().map(of_kind)).await?.concat())
    }

    pub(crate) async fn find_rebuildable(&self) -> Result<Found> {
        let shards = |kind: &str| (0..SHARDS).map(|shard| shard_kind(kind, shard)).collect();
        let bookmarks = self.items_of(shards("file")).await?;
        let holders = self.items_of(shards("content")).await?;
        let pending = self.items_of(vec!["pending".to_owned()]).await?;
        let keys =
            [self.schema_key(), self.source_schema_key(), self.upkeep_key(), self.catalog_key()];
        let singles = keys.clone().into_iter().zip(self.get_raw(keys).await?);
        let singles: Vec<_> = singles.filter_map(|(key, item)| Some((key, item?))).collect();
        // Last, since a batch has its status before anything names it.
        let statuses = self.items_of(shards("batch")).await?;

        let (mut named, mut batches, mut is_damaged) = (BTreeSet::new(), BTreeMap::new(), false);
        named.extend(pending.iter().map(|(key, _)| BatchId::from(key.sort.as_str())));
        for (_, item) in &bookmarks {
            let bookmark = self.decode_if_sound::<Bookmark>(item)?;
            is_damaged |= bookmark.is_none();
            named.extend(
                bookmark
                    .into_iter()
                    .flat_map(|it| [it.entry, it.previous])
                    .flatten()
                    .map(|it| it.batch),
            );
        }
        for (_, item) in &holders {
            let holder = self.decode_if_sound::<Holder>(item)?;
            is_damaged |= holder.is_none();
            named.extend(holder.map(|holder| holder.batch));
        }
        for (key, item) in &statuses {
            named.insert(key.sort.as_str().into());
            batches.extend(self.decode_if_sound(item)?.map(|it| (key.sort.as_str().into(), it)));
        }
        for (_, item) in singles.iter().filter(|(key, _)| *key == self.schema_key()) {
            is_damaged |= self.decode_if_sound::<StoredSchema>(item)?.is_none();
        }
        is_damaged |= named.iter().any(|id| !batches.contains_key(id));
        let items =
            [bookmarks, holders, pending, singles, statuses].into_iter().flatten().collect();
        Ok(Found { items, batches, is_damaged })
    }

    /// Puts `rebuilt` in the place of what was `found`, and then `head` in the place of none. Fails
    /// as `Conflict` if another has written meanwhile. A repetition writes only what is left.
    pub(crate) async fn rebuild(
        &self,
        found: Found,
        rebuilt: &Rebuilt,
        head: &Head,
        deadline: &Deadline,
    ) -> Result<()> {
        let Rebuilt { batches, bookmarks, holders, schema, source_schema } = rebuilt;
        let mut found = found.items;
        let mut writes = Vec::new();
        for (id, batch) in batches {
            writes.extend(self.replacement(&mut found, self.batch_key(id), batch)?);
        }
        for (key, bookmark) in bookmarks {
            writes.extend(self.replacement(
                &mut found,
                self.bookmark_key(&Scope::Job, key),
                bookmark,
            )?);
        }
        for (hash, holder) in holders {
            writes.extend(self.replacement(&mut found, self.content_key(hash), holder)?);
        }
        writes.extend(self.replacement(&mut found, self.schema_key(), schema)?);
        if let Some(schema) = source_schema {
            writes.extend(self.replacement(&mut found, self.source_schema_key(), schema)?);
        }
        writes.extend(found.into_iter().map(|(key, it)| Write {
            key,
            expected: Some(it.revision),
            item: None,
        }));

        let head = Vec::from_iter(self.replacement(&mut BTreeMap::new(), self.head_key(), head)?);
        for some in writes.chunks(WRITES_AT_ONCE).chain([&head[..]]) {
            if self.write(some).await?.iter().any(|outcome| *outcome != Written::Done) {
                return Err(Error::conflict("another worker wrote to the ledger meanwhile"));
            }
            deadline.check_cancelled()?;
        }
        Ok(())
    }

    /// The write that gives `key` this `value`, unless it has that. It takes the key out of `found`.
    ///
    /// A worker from before the loss may still name an old revision, so the new one is far from any.
    fn replacement(
        &self,
        found: &mut BTreeMap<Key, Item>,
        key: Key,
        value: &impl Serialize,
    ) -> Result<Option<Write>> {
        let earlier = found.remove(&key);
        let mut write = self.put(key, earlier.as_ref().map(|item| item.revision), value)?;
        let Some(item) = &mut write.item else { return Ok(None) };
        item.revision = item.revision.max(self.runtime.now().timestamp_micros().unsigned_abs());
        Ok(earlier.is_none_or(|earlier| earlier.body != item.body).then_some(write))
    }

    pub(crate) fn catalog_key(&self) -> Key {
        self.key("job", "catalog")
    }
}
