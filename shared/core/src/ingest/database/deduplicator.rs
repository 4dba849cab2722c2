//! Recognising, by their hashes, the rows that are read again.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::digest::short_hash;

/// The sorted hashes of some rows. They are stored in base 64.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Hashes(Vec<u64>);

impl Hashes {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl TryFrom<String> for Hashes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match BASE64_STANDARD.decode(text).as_deref().map(<[u8]>::as_chunks) {
            Ok((hashes, [])) => Ok(Self(hashes.iter().copied().map(u64::from_le_bytes).collect())),
            _ => Err("the hashes of its rows are damaged"),
        }
    }
}

impl From<Hashes> for String {
    fn from(Hashes(hashes): Hashes) -> Self {
        BASE64_STANDARD.encode(hashes.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }
}

/// Lets through the rows that are not loaded yet. Equal rows are counted, so that each is loaded
/// once.
pub(super) struct RowDeduplicator {
    /// The columns that are hashed.
    identity: Vec<usize>,
    /// How many loaded rows with each hash are yet to come by.
    loaded: HashMap<u64, u32>,
    /// The hashes of the rows that the next run will read again.
    tracked: Vec<u64>,
}

impl RowDeduplicator {
    /// `seen` is what [`Self::into_seen`] gave in the run before.
    pub(super) fn new(identity: Vec<usize>, seen: &Hashes) -> Self {
        let mut loaded = HashMap::<u64, u32>::new();
        for hash in &seen.0 {
            *loaded.entry(*hash).or_default() += 1;
        }
        Self { identity, loaded, tracked: Vec::new() }
    }

    /// `seen`, from which it was made, without the rows that have not come by.
    pub(super) fn still_there(mut self, mut seen: Hashes) -> Hashes {
        seen.0.retain(|hash| {
            let unmet = self.loaded.get_mut(hash).filter(|count| **count > 0);
            unmet.map(|count| *count -= 1).is_none()
        });
        seen
    }

    pub(super) fn into_seen(mut self) -> Hashes {
        self.tracked.sort_unstable();
        Hashes(self.tracked)
    }

    /// Those of `lines` that are not loaded yet. Each line is a row, with tabs between its cells.
    pub(super) fn new_rows(&mut self, lines: Bytes, is_tracked: bool) -> Bytes {
        if self.loaded.is_empty() && !is_tracked {
            return lines;
        }

        let mut kept = Vec::with_capacity(lines.len());
        let mut cells = Vec::new();
        let mut identity = Vec::new();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            cells.clear();
            cells.extend(line[..line.len() - 1].split(|&byte| byte == b'\t'));
            identity.clear();
            for cell in self.identity.iter().filter_map(|&index| cells.get(index)) {
                identity.extend_from_slice(cell);
                identity.push(b'\t');
            }

            let hash = short_hash(&identity);
            if is_tracked {
                self.tracked.push(hash);
            }
            match self.loaded.get_mut(&hash).filter(|count| **count > 0) {
                Some(count) => *count -= 1,
                None => kept.extend_from_slice(line),
            }
        }
        kept.into()
    }
}
