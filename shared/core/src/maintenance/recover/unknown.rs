//! Saying what a recovery cannot know.

use std::collections::{BTreeMap, BTreeSet};

use lakemark_formats::{Field, Schema};

use super::written::Written;
use crate::{
    config::Settings,
    ledger::{Rebuilt, State},
    model::{
        BatchId,
        error::{shell_word, some_of},
    },
};

/// The columns that are named as the second of two namesakes would be, such as `id_2`.
fn numbered_columns(schema: &Schema) -> Vec<&str> {
    let is_numbered = |column: &&Field| {
        let Some((stem, number)) = column.name.rsplit_once('_') else { return false };
        column.name == column.source
            && number.parse::<u8>().is_ok()
            && schema.column(stem).is_some()
    };
    schema.columns.iter().filter(is_numbered).map(|column| column.name.as_str()).collect()
}

/// `missing` are the published batches that have no manifest.
pub(super) fn sentences(
    settings: &Settings,
    all: &BTreeMap<BatchId, Written>,
    rebuilt: &Rebuilt,
    missing: &BTreeSet<BatchId>,
) -> Vec<String> {
    let job = shell_word(&settings.name);
    let mut unknown = vec![
        "which files were held, which runs there were, and whether the job was suspended, unless \
         the ledger still says so. A held file is tried again"
            .to_owned(),
    ];
    if all.values().any(Written::is_inferred) {
        unknown.push(
            "to which runs the first release's commits belong, and which of them left the \
             bookmark alone. A file that only such a run loaded now counts as loaded"
                .to_owned(),
        );
        let numbered = numbered_columns(&rebuilt.schema.schema);
        unknown.extend((!numbered.is_empty()).then(|| {
            format!(
                "whether files call {} by those names. If one was the second of two namesakes, \
                 name it with `rename`",
                some_of(numbered)
            )
        }));
    }
    let void = all.iter().filter(|(id, _)| rebuilt.batches[*id].state == State::Void);
    let written = void.flat_map(|(_, it)| &it.manifest.files).filter(|(_, record)| record.rows > 0);
    let unloaded: BTreeSet<_> =
        written.map(|(key, _)| key).filter(|key| !rebuilt.bookmarks.contains_key(*key)).collect();
    unknown.extend((!unloaded.is_empty() && settings.files().is_some()).then(|| {
        format!(
            "whether {} never reached the table, or another engine has deleted every row of \
             theirs. The next run loads them",
            some_of(unloaded)
        )
    }));
    unknown.extend((!missing.is_empty()).then(|| {
        format!(
            "which files {} batch(es) without a manifest loaded. `lakemark verify {job}` names \
             them. The next run would load them again, so first take all rows out with `lakemark \
             reset {job} --force`, or keep the rows and `skip` those files",
            missing.len()
        )
    }));
    if let Some((source, key)) = settings.files().zip(rebuilt.bookmarks.keys().next())
        && !rebuilt.bookmarks.keys().any(|key| key.starts_with(&source.label))
    {
        unknown.push(format!(
            "whether the files in {} are those that were loaded under names such as {key}. If \
             so, set `moved_from` before the next run",
            source.root
        ));
    }
    unknown.extend(settings.log().map(|log| {
        format!(
            "how far the replication slot was read. `lakemark recopy {}` begins anew. If the \
             ledger has moved, drop the old one's slot",
            shell_word(&log.owner)
        )
    }));
    unknown
}
