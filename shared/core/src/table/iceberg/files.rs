//! The manifests of a commit: those that it keeps, and those that it writes.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use lakemark_formats::Type;

use super::{
    ENGINE, Header,
    change::{Change, adds},
    deletes::DeleteIndex,
    home::location_of,
    manifest::{Content, Described, Entry, Layout, Listed, Manifest, Status},
    metadata::Commit,
    metrics,
};
use crate::{
    Error, Result,
    model::DataFile,
    table::{Operation, Transaction},
};

/// Manifests with less than half as many entries are merged, once there are [`MAX_SMALL_MANIFESTS`].
/// So a commit writes a bounded number of entries besides its own, and a reader opens few files.
const ENTRIES_PER_MANIFEST: usize = 1000;
const MAX_SMALL_MANIFESTS: usize = 16;

impl Change {
    /// Those of the values of a spec, if Lakemark can write them.
    pub(super) fn types(&self, spec_id: i32) -> Option<Vec<Type>> {
        self.metadata
            .spec(spec_id)?
            .fields
            .iter()
            .map(|field| field.stored_type(&self.nodes))
            .collect()
    }

    fn added(&self, file: &DataFile, commit: &Commit) -> Result<Entry> {
        let spec_id = self.metadata.default_spec_id;
        let spec = self
            .metadata
            .spec(spec_id)
            .ok_or_else(|| Error::bug("a table has no partition spec"))?;
        let described = Described {
            content: Content::Data,
            path: format!("{}/{}", self.metadata.location, file.name()),
            format: "PARQUET".to_owned(),
            spec_id,
            partition: spec.tuple(file, &self.nodes)?,
            rows: file.stats().num_records.unwrap_or(0),
            size: file.size,
            metrics: metrics::of_file(file)?,
        };
        let sequence = commit.sequence_number;
        Ok(Entry {
            status: Status::Added,
            commit: commit.snapshot_id,
            sequence,
            file_sequence: sequence,
            file: described.into(),
        })
    }

    /// Keeps the manifests that stay as they are, and writes the entries of the others anew.
    pub(super) fn set_files(
        &mut self,
        transaction: &Transaction,
        base: Option<&Header>,
        commit: &Commit,
    ) -> Result<()> {
        let going = base.map(|base| going(transaction, base)).unwrap_or_default();
        let earlier =
            base.iter().flat_map(|base| &base.manifests).filter(|it| it.live().next().is_some());
        let is_small = |it: &Manifest| it.entries.len() < ENTRIES_PER_MANIFEST / 2;
        let merges = earlier.clone().filter(|it| is_small(it)).count() >= MAX_SMALL_MANIFESTS;

        let mut entries = Vec::new();
        for manifest in earlier {
            let goes = |entry: &Entry| going.contains(entry.file.path.as_str());
            let is_merged =
                merges && is_small(manifest) && self.types(manifest.listed.spec_id).is_some();
            // The entry of a file that has gone still has its bounds.
            let has_traces =
                transaction.erasure.is_some() && manifest.entries.iter().any(|it| !it.is_live());
            if !is_merged && !has_traces && (going.is_empty() || !manifest.live().any(goes)) {
                self.manifests.push(manifest.clone());
                continue;
            }
            entries.extend(manifest.live().map(|entry| match goes(entry) {
                true => {
                    let mut entry = Entry {
                        status: Status::Deleted,
                        commit: commit.snapshot_id,
                        ..entry.clone()
                    };
                    if transaction.erasure.is_some() {
                        Arc::make_mut(&mut entry.file).metrics = Default::default();
                    }
                    entry
                }
                false => Entry { status: Status::Existing, ..entry.clone() },
            }));
        }
        for file in adds(transaction) {
            entries.push(self.added(file, commit)?);
        }

        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            by_kind
                .entry((entry.file.spec_id, entry.file.content != Content::Data))
                .or_default()
                .push(entry);
        }
        by_kind
            .into_iter()
            .try_for_each(|(kind, entries)| self.write_manifests(kind, &entries, commit))
    }

    fn write_manifests(
        &mut self,
        (spec_id, has_deletes): (i32, bool),
        entries: &[Entry],
        commit: &Commit,
    ) -> Result<()> {
        let metadata = &self.metadata;
        let layout = metadata
            .schema_json(metadata.current_schema_id)
            .zip(metadata.spec(spec_id))
            .zip(self.types(spec_id));
        let Some(((schema, spec), types)) = layout else {
            return match entries.iter().find(|entry| entry.is_live()) {
                Some(entry) => Err(Error::blocked(format!(
                    "{} is in a partition that Lakemark cannot write. Have another engine rewrite it",
                    entry.file.path
                ))),
                None => Ok(()),
            };
        };
        let layout = Layout { schema, spec, types };
        for some in entries.chunks(ENTRIES_PER_MANIFEST) {
            let path = format!(
                "{}/metadata/m{}-{}.avro",
                metadata.location,
                self.files.len(),
                self.unique
            );
            let location = location_of(&path);
            let listed = Listed {
                path,
                length: 0,
                spec_id,
                has_deletes,
                sequence: commit.sequence_number,
                commit: commit.snapshot_id,
            };
            let (manifest, bytes) = Manifest::write(listed, some.to_vec(), &layout);
            self.manifests.push(Arc::new(manifest));
            self.files.push((location, bytes));
        }
        Ok(())
    }

    /// What engines show in a table's history, and plan with.
    pub(super) fn summary(&self, transaction: &Transaction, id: i64) -> Vec<(String, String)> {
        let edits = transaction.edits;
        let operation =
            match (adds(transaction).count(), edits.iter().map(|edit| edit.removes.len()).sum()) {
                (_, 0usize) => "append",
                _ if edits.iter().all(|edit| edit.operation == Operation::Optimize) => "replace",
                (0, _) => "delete",
                _ => "overwrite",
            };
        let mut counts = BTreeMap::from(
            [
                "total-data-files",
                "total-records",
                "total-files-size",
                "total-delete-files",
                "total-position-deletes",
                "total-equality-deletes",
            ]
            .map(|key| (key, 0)),
        );
        for Entry { status, commit, file, .. } in self.manifests.iter().flat_map(|it| &it.entries) {
            let mut count = |[files, rows]: [&'static str; 2]| {
                *counts.entry(files).or_default() += 1;
                *counts.entry(rows).or_default() += file.rows;
            };
            match (file.content, status) {
                (Content::Data, Status::Added) if *commit == id => {
                    count(["added-data-files", "added-records"])
                }
                (Content::Data, Status::Deleted) if *commit == id => {
                    count(["deleted-data-files", "deleted-records"])
                }
                _ => {}
            }
            match file.content {
                _ if *status == Status::Deleted => continue,
                Content::Data => count(["total-data-files", "total-records"]),
                _ => count(["total-delete-files", "total-position-deletes"]),
            }
            *counts.entry("total-files-size").or_default() += file.size;
        }
        let runs: BTreeSet<_> = edits.iter().map(|edit| edit.run).collect();
        let words = [
            ("operation", operation.to_owned()),
            ("engine-name", ENGINE.to_owned()),
            ("lakemark.runs", Vec::from_iter(runs).join(",")),
        ];
        let counts = counts.into_iter().map(|(key, count)| (key, count.to_string()));
        words.into_iter().chain(counts).map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

/// The paths of the data files that `transaction` removes, and of the delete files that then apply
/// to none.
fn going<'a>(transaction: &Transaction, base: &'a Header) -> HashSet<&'a str> {
    let removes = transaction.edits.iter().flat_map(|edit| edit.removes);
    let removed: HashSet<_> = removes.map(|file| &file.path).collect();
    if removed.is_empty() {
        return HashSet::new();
    }
    let live = base.entries().filter(|entry| entry.is_live());
    let index = DeleteIndex::of(live.clone());
    let mut going: HashSet<_> = live.clone().map(|entry| entry.file.path.as_str()).collect();
    for entry in live.filter(|it| {
        it.file.content == Content::Data && !removed.contains(&base.path_of(&it.file.path))
    }) {
        for file in index.applying_to(entry).into_iter().chain([&*entry.file]) {
            going.remove(file.path.as_str());
        }
    }
    going
}
