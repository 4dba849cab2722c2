//! The index from a content hash to the file that was loaded with it. It is a hint, which bookmarks
//! confirm.

use std::collections::BTreeMap;

use crate::{
    Result,
    commit::OpenBatch,
    ledger::{FileOutcome, FileRecord, Holder, Scope, Stored},
    ports::{Write, Written},
};

/// A file whose hash was in the index already, under another key.
struct Clash<'a> {
    key: &'a str,
    hash: &'a str,
    holder: Stored<Holder>,
}

/// Another file with the same bytes.
pub(super) enum Twin {
    Loaded(String),
    /// Another worker is loading it now.
    Loading(String),
}

impl Twin {
    pub(super) fn key(&self) -> &String {
        let (Self::Loaded(key) | Self::Loading(key)) = self;
        key
    }
}

pub(super) fn is_loaded(record: &FileRecord) -> bool {
    record.outcome == FileOutcome::Loaded
}

/// Of pairs of a key and a hash, those whose hash an earlier one has, with that one's key.
pub(super) fn twins_among(files: &[(&str, &str)]) -> BTreeMap<String, Twin> {
    let mut twins = BTreeMap::new();
    let mut firsts = BTreeMap::new();
    for &(key, hash) in files {
        let first = *firsts.entry(hash).or_insert(key);
        if first != key {
            twins.insert(key.to_owned(), Twin::Loaded(first.to_owned()));
        }
    }
    twins
}

/// Enters each key under its hash, and returns by key the twins that were there first.
pub(super) async fn enter(
    batch: &OpenBatch<'_>,
    files: &[(&str, &str)],
) -> Result<BTreeMap<String, Twin>> {
    let committer = batch.committer;
    let mut twins = twins_among(files);
    let firsts: BTreeMap<_, _> = files
        .iter()
        .filter(|(key, _)| !twins.contains_key(*key))
        .map(|&(key, hash)| (hash, key))
        .collect();
    let writes =
        firsts.iter().map(|(hash, key)| put(batch, key, hash, None)).collect::<Result<Vec<_>>>()?;
    let mut clashes = Vec::new();
    for ((hash, key), outcome) in firsts.into_iter().zip(committer.ledger.write(&writes).await?) {
        if let Written::Refused(Some(item)) = outcome {
            let holder = committer.ledger.decode::<Holder>(item)?;
            if holder.value.key != key {
                clashes.push(Clash { key, hash, holder });
            }
        }
    }

    twins.extend(confirm(batch, &clashes).await?);
    Ok(twins)
}

fn put(batch: &OpenBatch<'_>, key: &str, hash: &str, expected: Option<u64>) -> Result<Write> {
    let holder = Holder { key: key.to_owned(), batch: batch.id.clone() };
    batch.committer.ledger.put(batch.committer.ledger.content_key(hash), expected, &holder)
}

/// The holders that bookmarks or a live batch bear out, by the key that met them. The others are
/// stale, and are replaced.
async fn confirm(batch: &OpenBatch<'_>, clashes: &[Clash<'_>]) -> Result<BTreeMap<String, Twin>> {
    let committer = batch.committer;
    let holders: Vec<_> = clashes.iter().map(|clash| clash.holder.value.key.as_str()).collect();
    let bookmark_states = committer.look_up(&Scope::Job, &holders).await?;
    let counted: Vec<_> = holders
        .iter()
        .zip(&bookmark_states)
        .filter_map(|(key, bookmark_state)| Some((*key, bookmark_state.counted.as_ref()?)))
        .collect();
    let records = committer.records(&counted).await?;
    let batches =
        committer.ledger.batches(clashes.iter().map(|clash| &clash.holder.value.batch)).await?;

    let mut twins = BTreeMap::new();
    let mut stale = Vec::new();
    for Clash { key, hash, holder } in clashes {
        let other = holder.value.key.clone();
        let status = &batches[&holder.value.batch].value;
        let has_rows = |record: &FileRecord| {
            record.hash.as_deref() == Some(*hash)
                && matches!(record.outcome, FileOutcome::Loaded | FileOutcome::Unchanged)
        };
        if holder.value.batch == batch.id
            || records.get(&other).is_some_and(|counted| has_rows(&counted.record))
        {
            twins.insert((*key).to_owned(), Twin::Loaded(other));
        } else if !status.state.is_settled() && status.time > committer.runtime.now() {
            twins.insert((*key).to_owned(), Twin::Loading(other));
        } else {
            stale.push(put(batch, key, hash, Some(holder.revision))?);
        }
    }
    committer.ledger.write(&stale).await?;
    Ok(twins)
}
