//! Which quarantined rows still count. Like a table's rows, they go when their batch is rewound or
//! their file is replaced, so only the manifests can say.

use std::collections::BTreeMap;

use super::{BatchKind, Head, Manifests, State};
use crate::{Result, model::DataFile, ports::list_all};

/// Manifests are read this many at a time, which bounds memory.
const MANIFESTS_PER_READ: usize = 256;

/// The rows that rules have set aside, as of one head.
#[derive(Default)]
pub(crate) struct Quarantine {
    /// Oldest first. Some of their rows may not be [live](Self::is_live).
    pub(crate) files: Vec<DataFile>,
    /// The place in the head's order of each batch that wrote one of them.
    sequences: BTreeMap<String, u64>,
    /// By key: the place of the last batch that took out the file's earlier rows.
    replaced_at: BTreeMap<String, u64>,
}

impl Quarantine {
    pub(crate) fn is_live(&self, batch: &str, key: &str) -> bool {
        self.sequences.get(batch).is_some_and(|own| Some(own) >= self.replaced_at.get(key))
    }
}

impl Manifests {
    /// Reads the manifests from the first batch that quarantined a row.
    pub(crate) async fn quarantine(&self, head: &Head) -> Result<Quarantine> {
        let all = self.ledger.all_batches().await?;
        let mut batches: Vec<_> = all.iter().collect();
        batches.retain(|(_, batch)| {
            batch.value.state.was_published()
                && batch.value.sequence <= head.sequence
                && batch.value.kind != BatchKind::Compact
        });
        batches.sort_by_key(|(_, batch)| batch.value.sequence);
        let first = batches.iter().position(|(_, batch)| batch.value.quarantines);

        let mut quarantine = Quarantine::default();
        for some in batches[first.unwrap_or(batches.len())..].chunks(MANIFESTS_PER_READ) {
            let manifests = self.manifests(some.iter().copied()).await?;
            for (id, batch) in some {
                let (manifest, sequence) = (&manifests[*id], batch.value.sequence);
                // A rewind does not bring back the rows that a batch replaced.
                if manifest.replaces_all {
                    quarantine.files.clear();
                    quarantine.sequences.clear();
                }
                quarantine
                    .replaced_at
                    .extend(manifest.replaced_keys().into_iter().map(|key| (key, sequence)));
                if batch.value.state != State::Rewound {
                    quarantine.files.retain(|file| !manifest.replayed.contains(&file.path));
                    quarantine.files.extend(manifest.quarantined.iter().cloned());
                    quarantine.sequences.insert(id.to_string(), sequence);
                }
            }
        }
        // An erasure rewrites them where they are.
        if !head.erasures.is_empty() && !quarantine.files.is_empty() {
            let root = format!("{}quarantine/rows/", self.work_folder);
            let listed = list_all(self.store.as_ref(), &root, None).await?.into_iter();
            let sizes: BTreeMap<_, _> =
                listed.map(|object| (object.location, object.size)).collect();
            for file in &mut quarantine.files {
                file.size = sizes.get(&file.location(&root)).copied().unwrap_or(file.size);
            }
        }
        Ok(quarantine)
    }
}
