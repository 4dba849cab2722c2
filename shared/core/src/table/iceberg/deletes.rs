//! Which position delete files may apply to which data files.

use std::collections::{BTreeMap, HashMap};

use super::manifest::{Content, DELETED_PATH_ID, Described, Entry};

/// A commit's position delete files.
#[derive(Default)]
pub(super) struct DeleteIndex<'a> {
    /// Those that name only one data file, by its path.
    by_path: HashMap<&'a [u8], Vec<&'a Entry>>,
    by_partition: BTreeMap<String, Vec<&'a Entry>>,
}

/// The least and the greatest path that a delete file may name, where they are known.
fn paths(deletes: &Described) -> [Option<&[u8]>; 2] {
    let bounds = deletes.metrics.get(&DELETED_PATH_ID);
    bounds.map_or([None; 2], |bounds| [bounds.least.as_deref(), bounds.greatest.as_deref()])
}

fn partition(file: &Described) -> String {
    format!("{} {:?}", file.spec_id, file.partition)
}

impl<'a> DeleteIndex<'a> {
    pub(super) fn of(entries: impl Iterator<Item = &'a Entry>) -> Self {
        let mut index = Self::default();
        for entry in entries.filter(|entry| entry.file.content == Content::PositionDeletes) {
            match paths(&entry.file) {
                [Some(least), Some(greatest)] if least == greatest => {
                    index.by_path.entry(least).or_default().push(entry)
                }
                _ => index.by_partition.entry(partition(&entry.file)).or_default().push(entry),
            }
        }
        index
    }

    /// In the order of their paths.
    pub(super) fn applying_to(&self, data: &Entry) -> Vec<&'a Described> {
        let path = data.file.path.as_bytes();
        let of_partition =
            (!self.by_partition.is_empty()).then(|| self.by_partition.get(&partition(&data.file)));
        let near = self.by_path.get(path).into_iter().chain(of_partition.flatten()).flatten();
        let applies = |deletes: &&&Entry| {
            let [least, greatest] = paths(&deletes.file);
            deletes.sequence >= data.sequence
                && least.is_none_or(|least| least <= path)
                && greatest.is_none_or(|greatest| path <= greatest)
        };
        let mut files: Vec<_> = near.filter(applies).map(|deletes| &*deletes.file).collect();
        files.sort_by_key(|file| &file.path);
        files
    }
}
