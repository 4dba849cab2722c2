//! Making the ledger's items from the published batches, as their commits made them.

use std::collections::{BTreeMap, BTreeSet};

use super::{published::Published, written::Written};
use crate::{
    ledger::{
        Batch, BatchKind, Bookmark, Entry, FileOutcome, Head, Holder, Rebuilt, Rewound, State,
    },
    model::BatchId,
};

struct Replay<'a> {
    all: &'a BTreeMap<BatchId, Written>,
    rebuilt: Rebuilt,
}

/// The statuses, the bookmarks and the content index. `head` gains what the batches leave in it.
pub(super) fn replay(
    all: &BTreeMap<BatchId, Written>,
    published: &Published,
    head: &mut Head,
) -> Rebuilt {
    let mut replay = Replay { all, rebuilt: Rebuilt::default() };
    let passed_over = passed_over_by_rewinds(all, &published.order);
    for id in &published.order {
        let Written { status, manifest } = &all[id];
        let follows_bookmarks = replay.follows_bookmarks(&all[id]);
        let is_idle = published.presumed.contains(id) && !status.writes_table;
        if is_idle && (passed_over.contains(id) || (has_bookmarks(status) && !follows_bookmarks)) {
            continue;
        }
        head.sequence += 1;
        let mut batch =
            Batch { state: State::Published, sequence: head.sequence, ..status.clone() };
        // A load beside the bookmark knew nothing of the versions that counted.
        if all[id].is_inferred() && batch.kind == BatchKind::Load && !follows_bookmarks {
            batch.kind = BatchKind::Replay;
        }
        head.is_adopting |= batch.kind == BatchKind::Adopt;
        if manifest.source_checkpoint.is_some() {
            head.checkpointed_by = id.clone();
        }
        if manifest.files.values().any(|record| record.rows > 0) {
            head.loaded_at = Some(batch.time);
        }
        head.count_rows(&batch, manifest, |id| Some(&all.get(id)?.status.options));
        replay.publish(id, batch);
    }
    for (id, written) in all {
        let void = || Batch { state: State::Void, ..written.status.clone() };
        replay.rebuilt.batches.entry(id.clone()).or_insert_with(void);
    }
    replay.rebuilt
}

fn has_bookmarks(batch: &Batch) -> bool {
    matches!(batch.kind, BatchKind::Load | BatchKind::Skip | BatchKind::Unload)
}

/// The loads that lie among those which a rewind took back, and that it does not name. It would
/// have if they had been published.
fn passed_over_by_rewinds<'a>(
    all: &BTreeMap<BatchId, Written>,
    order: &'a [BatchId],
) -> BTreeSet<&'a BatchId> {
    let (mut passed_over, mut undone) = (BTreeSet::new(), BTreeSet::<&BatchId>::new());
    for (index, id) in order.iter().enumerate() {
        let Some(rewound) = &all[id].manifest.rewound else { continue };
        let own: BTreeSet<_> = rewound.batches.iter().collect();
        undone.extend(&own);
        let since = order[..index].iter().skip_while(|id| !own.contains(id));
        passed_over.extend(since.filter(|id| all[*id].status.kind == BatchKind::Load));
    }
    passed_over.retain(|id| !undone.contains(id));
    passed_over
}

impl Replay<'_> {
    /// The batch whose entry counts for `key`.
    fn counted(&self, key: &str) -> Option<&BatchId> {
        let mut entry = self.rebuilt.bookmarks.get(key)?.entry.as_ref()?;
        while self.rebuilt.batches.get(&entry.batch)?.state != State::Published {
            let record =
                self.all[&entry.batch].manifest.files.get(key).filter(|it| !it.replaces)?;
            entry = record.superseded.as_ref()?;
        }
        Some(&entry.batch)
    }

    /// Whether each of its files took the place of the entry that counts now, or of none.
    fn follows_bookmarks(&self, written: &Written) -> bool {
        let mut records = written.manifest.files.iter();
        records.all(|(key, record)| {
            record.superseded.as_ref().map(|it| &it.batch) == self.counted(key)
        })
    }

    fn publish(&mut self, id: &BatchId, batch: Batch) {
        let Rebuilt { batches, bookmarks, holders, .. } = &mut self.rebuilt;
        let manifest = &self.all[id].manifest;
        if let Some(Rewound { batches: undone, keeps_rows }) = &manifest.rewound {
            for id in undone {
                let undone = batches.get_mut(id).filter(|batch| batch.state != State::Rewound);
                undone.into_iter().for_each(|it| {
                    it.state = if *keeps_rows { State::Unmarked } else { State::Rewound }
                });
            }
        }
        for (key, record) in manifest.files.iter().filter(|_| has_bookmarks(&batch)) {
            // Rows of a database or of another table are counted under a name too.
            if record.fingerprint.is_empty() && record.outcome == FileOutcome::Loaded {
                continue;
            }
            let entry = Entry {
                fingerprint: record.fingerprint.clone(),
                batch: id.clone(),
                held: None,
                deaths: 0,
            };
            let previous = record.superseded.clone().filter(|it| batches.contains_key(&it.batch));
            bookmarks.insert(key.clone(), Bookmark { entry: Some(entry), previous });
            if let Some(hash) = record.hash.as_ref().filter(|_| record.rows > 0) {
                holders.insert(hash.clone(), Holder { key: key.clone(), batch: id.clone() });
            }
        }
        batches.insert(id.clone(), batch);
    }
}
