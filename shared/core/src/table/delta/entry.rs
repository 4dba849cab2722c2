//! One commit of a Delta log as a file of JSON lines, and the signs that such a file is damaged.

use bytes::Bytes;
use serde_json::Value;

use super::action::Action;
use crate::{Error, Result, model::checksum::JsonChecksum};

/// Delta leaves the members of `commitInfo` to each engine.
const CHECKSUM: JsonChecksum = JsonChecksum { opening: r#"{"commitInfo":{"# };
/// What `engineInfo` starts with in Lakemark's commits.
pub(super) const ENGINE: &str = "lakemark/";
/// What Spark and delta-rs call the number of files that a commit adds.
const ADDED_FILES_METRICS: [&str; 5] = [
    "numFiles",
    "numAddedFiles",
    "numTargetFilesAdded",
    "num_added_files",
    "num_target_files_added",
];

/// The first of `actions` must be the `commitInfo`.
pub(super) fn write(actions: &[Action]) -> Result<Bytes> {
    let mut text = Vec::new();
    for action in actions {
        serde_json::to_writer(&mut text, action).map_err(Error::bug)?;
        text.push(b'\n');
    }
    Ok(CHECKSUM.add(&text).into())
}

/// Fails with the sign of damage. Text that is cut at a line's end still parses, so the actions
/// must also add up to a commit.
pub(super) fn read(bytes: &[u8]) -> Result<Vec<Action>, String> {
    CHECKSUM.verify(bytes)?;
    let mut actions: Vec<Action> = serde_json::Deserializer::from_slice(bytes)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|cause| cause.to_string())?;
    if actions.is_empty() {
        return Err("it is empty".into());
    }
    if actions.iter().any(Action::lacks_path) {
        return Err("it names a file without a path".into());
    }

    let info =
        actions.iter().find_map(|action| action.commit_info.as_ref()).unwrap_or(&Value::Null);
    let is_ours = info["engineInfo"].as_str().is_some_and(|engine| engine.starts_with(ENGINE));
    if is_ours && actions.iter().all(|action| action.txn.is_none()) {
        return Err("it is cut short".into());
    }
    if seems_to_lack_adds(&actions, info) {
        // Engines' metrics are too unreliable to stop a job for. But a removal without a time never
        // expires, so the files that may hold the only copy of the rows are kept.
        for remove in actions.iter_mut().filter_map(|action| action.remove.as_mut()) {
            remove.deletion_timestamp = None;
        }
    }
    Ok(actions)
}

/// Whether the commit adds fewer files than its metrics say, or moves rows to no file at all.
fn seems_to_lack_adds(actions: &[Action], info: &Value) -> bool {
    let count = |metric: &Value| metric.as_u64().or_else(|| metric.as_str()?.parse().ok());
    let claimed =
        ADDED_FILES_METRICS.iter().find_map(|name| count(&info["operationMetrics"][name]));
    let moves_rows =
        actions.iter().filter_map(|action| action.remove.as_ref()).any(|file| !file.data_change);
    let added = actions.iter().filter(|action| action.add.is_some()).count() as u64;
    added < claimed.unwrap_or(0).max(moves_rows.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const REMOVE: &str = r#"{"remove":{"path":"a","deletionTimestamp":5,"dataChange":true}}"#;

    #[test]
    fn a_commit_of_the_first_release_must_reach_its_txn() {
        let cut = format!("{}\n{REMOVE}\n", r#"{"commitInfo":{"engineInfo":"lakemark/0.1.0"}}"#);
        assert_eq!(read(cut.as_bytes()).unwrap_err(), "it is cut short");
        let whole = cut + r#"{"txn":{"appId":"lakemark/1","version":2}}"#;
        assert_eq!(read(whole.as_bytes()).unwrap().len(), 3);
    }

    #[test]
    fn removals_never_expire_if_another_engines_commit_lacks_the_files_that_it_counts() {
        let removed_at = |text: &str| {
            read(text.as_bytes()).unwrap()[1].remove.as_ref().unwrap().deletion_timestamp
        };
        let info = r#"{"commitInfo":{"operationMetrics":{"numAddedFiles":"1"}}}"#;
        let cut = format!("{info}\n{REMOVE}\n");
        assert_eq!(removed_at(&cut), None);
        assert_eq!(removed_at(&(cut + r#"{"add":{"path":"b"}}"#)), Some(5));
    }
}
