//! Telling which batches were published, without the ledger that said so.
//!
//! A batch is proved by its rows or files in the table, and so is every batch that a proved one has
//! seen. One that only took rows out, or left the table alone, has no such proof. It is presumed
//! published if the table's rows are exactly what they would then be.

use std::collections::{BTreeMap, BTreeSet};

use super::written::Written;
use crate::{
    ledger::{BatchKind, Counts, flat_counts},
    model::BatchId,
};

/// What the table shows.
#[derive(Default)]
pub(super) struct Evidence {
    pub(super) rows: Counts,
    /// The names of its data files.
    pub(super) live: BTreeSet<String>,
    /// The batches that are known to be published.
    pub(super) proved: BTreeSet<BatchId>,
    /// The locations of the target's other files.
    pub(super) unlisted: Vec<String>,
}

#[derive(Default)]
pub(super) struct Published {
    /// Each after those that it has seen.
    pub(super) order: Vec<BatchId>,
    /// Those of them that nothing proves and no other has seen.
    pub(super) presumed: BTreeSet<BatchId>,
    /// They are proved, and have no manifest.
    pub(super) missing: BTreeSet<BatchId>,
}

struct Inference<'a> {
    all: &'a BTreeMap<BatchId, Written>,
    evidence: &'a Evidence,
    published: BTreeSet<BatchId>,
    /// The rows that batches wrote, that the table lacks, and that no published batch took out.
    unexplained: Counts,
    /// The batches whose source checkpoint a published one continues.
    continued: BTreeSet<&'a BatchId>,
}

/// By batch: those that may have taken rows of it out, the latest first.
type Removers<'a> = BTreeMap<&'a str, Vec<&'a BatchId>>;

/// The rows that a batch adds, by origin.
fn added<'a>(
    id: &'a BatchId,
    written: &'a Written,
) -> impl Iterator<Item = ((String, String), i64)> {
    let name = if written.status.kind == BatchKind::Adopt { "" } else { id };
    written
        .manifest
        .files
        .iter()
        .map(move |(key, it)| ((name.to_owned(), key.clone()), it.rows.cast_signed()))
}

pub(super) fn infer(all: &BTreeMap<BatchId, Written>, evidence: &Evidence) -> Published {
    // Adopted files and rows name no batch, and only one adoption can have succeeded.
    let is_adoption = |written: &Written| written.status.kind == BatchKind::Adopt;
    let adoption = all.iter().rfind(|(_, it)| is_adoption(it));
    let adoption = adoption
        .map(|(id, _)| id)
        .filter(|_| !evidence.proved.is_empty() || !evidence.live.is_empty());

    let mut unexplained: Counts =
        evidence.rows.iter().map(|(origin, rows)| (origin.clone(), -rows)).collect();
    for (id, written) in all.iter().filter(|(id, it)| !is_adoption(it) || adoption == Some(id)) {
        added(id, written)
            .filter(|(_, rows)| *rows > 0)
            .for_each(|(origin, rows)| *unexplained.entry(origin).or_default() += rows);
    }
    let (published, continued) = Default::default();
    let mut inference = Inference { all, evidence, published, unexplained, continued };
    let (proved, missing) = inference.with_predecessors(evidence.proved.iter().chain(adoption));
    inference.accept(proved);

    // Of two that would explain the same, the later was made because the earlier had failed.
    let mut order: Vec<_> = all.keys().collect();
    order.sort_by_key(|id| (all[*id].status.sequence, all[*id].status.exclusive_at.is_some()));
    let candidates =
        order.iter().rev().filter(|id| !is_adoption(&all[**id]) && may_be_presumed(&all[**id]));
    let mut removers = Removers::new();
    for &id in candidates.clone() {
        for theirs in all[id].manifest.removed_rows.keys() {
            removers.entry(theirs).or_default().push(id);
        }
    }
    let mut presumed = BTreeSet::new();
    for &id in candidates {
        if inference.published.contains(id) {
            continue;
        }
        let Some(mut group) = inference.joined(&BTreeSet::new(), id, &missing) else { continue };
        if !inference.is_borne_out(&group) {
            group = inference.with_removers(group, &removers, &missing);
        }
        if inference.is_borne_out(&group) {
            presumed.insert(id.clone());
            inference.accept(group);
        }
    }
    order.retain(|id| inference.published.contains(*id));
    let order = after_predecessors(order, all);
    for seen in order.iter().flat_map(|id| all[id].predecessors(id)) {
        presumed.remove(&seen);
    }
    Published { order, presumed, missing }
}

fn may_be_presumed(written: &Written) -> bool {
    let manifest = &written.manifest;
    let moves_files = !(manifest.adds.is_empty() && manifest.removes.is_empty());
    // Nothing tells which checkpoint it continued, and reading its input again gives no rows.
    let has_unknown_base = written.is_inferred()
        && manifest.source_checkpoint.is_some()
        && !moves_files
        && manifest.rewound.is_none();
    !has_unknown_base && (!moves_files || !manifest.removed_rows.is_empty())
}

impl<'a> Inference<'a> {
    /// Those of `ids` and of all that they have seen which are not yet known to be published: the
    /// ones with a manifest, and the ones without.
    fn with_predecessors<'i>(
        &self,
        ids: impl IntoIterator<Item = &'i BatchId>,
    ) -> (BTreeSet<BatchId>, BTreeSet<BatchId>) {
        let mut pending: Vec<_> = ids.into_iter().cloned().collect();
        let (mut found, mut missing) = (BTreeSet::new(), BTreeSet::new());
        while let Some(id) = pending.pop() {
            match self.all.get(&id) {
                _ if self.published.contains(&id) || found.contains(&id) => {}
                Some(written) => {
                    pending.extend(written.predecessors(&id));
                    found.insert(id);
                }
                None => drop(missing.insert(id)),
            }
        }
        (found, missing)
    }

    /// `group` with the batch `id` and all that it has seen, unless the table rules that out.
    fn joined(
        &self,
        group: &BTreeSet<BatchId>,
        id: &BatchId,
        missing: &BTreeSet<BatchId>,
    ) -> Option<BTreeSet<BatchId>> {
        let (seen, unknown) = self.with_predecessors([id]);
        let joined = group | &seen;
        (unknown.is_subset(missing) && self.is_possible(&joined)).then_some(joined)
    }

    /// A load's rows may have left in several commits, such as an erasure and then an unload. None
    /// of those explains their absence alone.
    fn with_removers(
        &self,
        mut group: BTreeSet<BatchId>,
        removers: &Removers,
        missing: &BTreeSet<BatchId>,
    ) -> BTreeSet<BatchId> {
        let theirs: Vec<_> = group.iter().filter_map(|id| removers.get(&**id)).flatten().collect();
        for id in theirs {
            group = self.joined(&group, id, missing).unwrap_or(group);
        }
        group
    }

    fn lacking(&self, origin: &(String, String)) -> i64 {
        self.unexplained.get(origin).copied().unwrap_or(0)
    }

    fn removed_by(&self, group: &BTreeSet<BatchId>) -> Counts {
        let mut removed = Counts::new();
        for (origin, rows) in
            group.iter().flat_map(|id| flat_counts(&self.all[id].manifest.removed_rows))
        {
            *removed.entry(origin).or_default() += rows;
        }
        removed
    }

    /// Whether the table has the rows that a [possible](Self::is_possible) `group` would leave of its own.
    fn is_borne_out(&self, group: &BTreeSet<BatchId>) -> bool {
        let removed = self.removed_by(group);
        let mut own = group.iter().flat_map(|id| added(id, &self.all[id]));
        own.all(|(origin, _)| self.lacking(&origin) == removed.get(&origin).copied().unwrap_or(0))
    }

    /// Whether the table lacks all that `group` takes out.
    fn is_possible(&self, group: &BTreeSet<BatchId>) -> bool {
        let is_contradicted = |written: &Written| {
            let continues = written.status.follows.as_ref().filter(|_| !written.is_inferred());
            continues.is_some_and(|earlier| self.continued.contains(earlier))
                || written
                    .manifest
                    .removes
                    .iter()
                    .any(|file| self.evidence.live.contains(&*file.name()))
        };

        // Another engine's rows have no batch, and no manifest counts them.
        let is_counted = |(batch, _): &(String, String)| self.all.contains_key(batch.as_str());
        let is_lacking =
            |(origin, rows): (&_, &i64)| !is_counted(origin) || *rows <= self.lacking(origin);
        !group.iter().map(|id| &self.all[id]).any(is_contradicted)
            && self.removed_by(group).iter().all(is_lacking)
    }

    fn accept(&mut self, group: BTreeSet<BatchId>) {
        for written in group.iter().filter_map(|id| self.all.get(id)) {
            for (origin, rows) in flat_counts(&written.manifest.removed_rows) {
                *self.unexplained.entry(origin).or_default() -= rows;
            }
            self.continued
                .extend(written.status.follows.as_ref().filter(|_| !written.is_inferred()));
        }
        self.published.extend(group);
    }
}

/// `ids` in their order, but for a batch that must wait for one which it has seen.
fn after_predecessors(ids: Vec<&BatchId>, all: &BTreeMap<BatchId, Written>) -> Vec<BatchId> {
    let (mut order, mut met) = (Vec::new(), BTreeSet::new());
    let mut pending: Vec<_> = ids.into_iter().rev().map(|id| (id.clone(), false)).collect();
    while let Some((id, is_ready)) = pending.pop() {
        match all.get(&id) {
            _ if is_ready => order.push(id),
            Some(written) if met.insert(id.clone()) => {
                let earlier = written.predecessors(&id).into_iter().rev();
                pending.push((id, true));
                pending.extend(earlier.map(|id| (id, false)));
            }
            _ => {}
        }
    }
    order
}
