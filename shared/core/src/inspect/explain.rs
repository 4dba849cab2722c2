//! Why a file was or was not loaded.

use serde::Serialize;

use super::Inspector;
use crate::{
    Deadline, Result,
    commit::{Counted, FileStatus},
    config::WriteMode,
    ingest::{FileGroup, Load},
    ledger::{Entry, FileOutcome, Scope},
    model::{RunId, Time, error::shell_word},
    ports::{Object, list_all},
};

/// Where one file stands, and how it got there.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub file: String,
    /// `loaded`, `skipped`, `unloaded`, `held`, `loading`, `waiting`, `new`, `changed`, `ignored`
    /// or `unknown`.
    pub state: &'static str,
    pub reason: String,
    pub in_source: bool,
    /// The latest first.
    pub versions: Vec<Version>,
}

/// What became of one version of a file.
#[derive(Clone, Debug, Serialize)]
pub struct Version {
    /// `loaded`, `unchanged`, `duplicate`, `ignored`, `skipped`, `unloaded` or `marker`.
    pub outcome: String,
    pub at: Time,
    pub run_id: String,
    pub batch: String,
    pub size: u64,
    pub rows: u64,
}

/// The state and the reason for a file whose latest version had this outcome.
fn words(outcome: FileOutcome) -> (&'static str, &'static str) {
    match outcome {
        FileOutcome::Loaded => ("loaded", "it was loaded"),
        FileOutcome::Unchanged => {
            ("loaded", "it was written again with the bytes that were loaded")
        }
        FileOutcome::Duplicate => ("skipped", "its content was loaded under another name"),
        FileOutcome::Ignored => ("skipped", "it was overwritten, and `on_overwrite` is \"ignore\""),
        FileOutcome::Skipped => ("skipped", "`lakemark skip` marked it as loaded"),
        FileOutcome::Unloaded => ("unloaded", "`lakemark unload` took its rows out"),
        FileOutcome::Marker => ("loaded", "it marks a delivery that was loaded"),
    }
}

/// What the source and the ledger say of a file that is not held.
struct Evidence {
    /// `None` if it is not in the source.
    file_status: Option<FileStatus>,
    /// That of its latest version that counts.
    outcome: Option<FileOutcome>,
    /// Why the job leaves such a file alone.
    objection: Option<&'static str>,
    is_announced: bool,
}

impl Evidence {
    /// The file's state, and the reason.
    fn words(self) -> (&'static str, &'static str) {
        if self.outcome.is_none()
            && let Some(objection) = self.objection
        {
            return ("ignored", objection);
        }
        match (self.file_status, self.outcome) {
            (None | Some(FileStatus::Loaded), Some(outcome)) => words(outcome),
            (None, None) => ("unknown", "it is neither in the source nor in the ledger"),
            (Some(FileStatus::Loaded), None) => {
                ("skipped", "it was last modified before `start_after`")
            }
            (Some(FileStatus::Busy | FileStatus::Resume(_)), _) => {
                ("loading", "a worker has claimed it; if that one is dead, the next run takes over")
            }
            _ if !self.is_announced => ("waiting", "no marker or manifest announces it yet"),
            (_, Some(_)) => (
                "changed",
                "it has changed since it was loaded, and the next run looks at it again",
            ),
            (_, None) => {
                ("new", "no run has loaded it, or a rewind took it back; the next run loads it")
            }
        }
    }
}

impl Inspector {
    /// `written` is a key, a location, or a path below the source.
    pub(crate) async fn explain(&self, written: &str) -> Result<Explanation> {
        let source = self.settings.file_source()?;
        let key = self.settings.key_of(written)?;
        let location = source.location(&key).unwrap_or_else(|| key.clone());
        let object = if location.starts_with(&source.root) {
            self.loader.look_at(&location).await?
        } else {
            None
        };

        let mut bookmark_states = self.committer.look_up(&Scope::Job, &[&key]).await?;
        let (versions, outcome) =
            self.file_versions(&key, bookmark_states[0].counted.clone()).await?;
        let file_status =
            Load::new(&self.loader, &RunId::default(), &Deadline::new(Some(Time::MAX_UTC)))
                .file_statuses(object.as_slice(), &mut bookmark_states)
                .await?
                .pop();
        let held = self.ledger.held_among(std::slice::from_ref(&key)).await?.pop();
        let is_announced = source.delivery.is_none()
            || file_status.is_none()
            || self.is_announced(&location).await?;

        let objection =
            object.as_ref().map_or(source.objection(&location), |file| source.objection_to(file));
        let evidence = Evidence { file_status, outcome, objection, is_announced };
        let (state, reason) = evidence.words();
        let mut explanation = Explanation {
            file: key,
            state,
            reason: reason.to_owned(),
            in_source: object.is_some(),
            versions,
        };

        if let Some(own) = &held {
            explanation.state = "held";
            explanation.reason.clone_from(&own.reason);
        } else if matches!(state, "new" | "changed")
            && let Some(other) = self.held_companion(&location).await?
        {
            explanation.state = "waiting";
            explanation.reason = format!("it must load together with {other}, which is held");
        } else if matches!(state, "new" | "changed")
            && self.settings.write_mode.overwrites()
            && object.is_some_and(|object| object.size == 0)
        {
            explanation.state = "waiting";
            explanation.reason =
                "it has 0 bytes, so it replaces nothing until a file with more comes".to_owned();
        } else if matches!(state, "new" | "changed") && self.is_before_look_back(&location)? {
            explanation.reason = format!(
                "its folder is older than `look_back`, so it waits for the reconciling scan. \
                 `lakemark run {} --reconcile` looks at it now",
                shell_word(&self.settings.name)
            );
        } else if state == "loaded" {
            // The rest of the answer is needed most when the table is damaged.
            match self.has_lost_rows(&explanation).await {
                Ok(true) => explanation.reason += self.cause_of_loss(),
                Ok(false) => {}
                Err(error) => tracing::warn!("could not look for its rows in the table: {error}"),
            }
        }
        Ok(explanation)
    }

    fn is_before_look_back(&self, location: &str) -> Result<bool> {
        let source = self.settings.file_source()?;
        let recent = source.recent_prefixes(self.runtime.now(), self.settings.read.time_zone);
        let path = location.strip_prefix(&source.root).unwrap_or(location);
        Ok(recent.is_some_and(|recent| !recent.iter().any(|prefix| path.starts_with(prefix))))
    }

    /// A held file that is in the same delivery as the file at `location`.
    async fn held_companion(&self, location: &str) -> Result<Option<String>> {
        let source = self.settings.file_source()?;
        if source.delivery.is_none() || self.ledger.first_held().await?.1 == 0 {
            return Ok(None);
        }
        let (deliveries, _) = self.all_deliveries().await?;
        let own = deliveries
            .into_iter()
            .find(|file_group| file_group.files.iter().any(|file| file.location == location));
        let objects =
            own.into_iter().flat_map(|file_group| [file_group.markers, file_group.files]).flatten();
        let keys: Vec<_> = objects.map(|object| source.key(&object.location)).collect();
        Ok(self.ledger.held_among(&keys).await?.into_iter().next().map(|held| held.file))
    }

    fn cause_of_loss(&self) -> &'static str {
        if self.settings.write_mode == WriteMode::Upsert {
            ", but none of its rows is left: they were deletes, or other versions outrank them"
        } else {
            ", but none of its rows is left: a later overwrite took their place"
        }
    }

    async fn has_lost_rows(&self, file: &Explanation) -> Result<bool> {
        if file.versions.iter().all(|version| version.rows == 0) {
            return Ok(false);
        }
        let Some(table) = self.table.latest().await? else { return Ok(false) };
        Ok(self.maintenance.count_rows_of(&file.file, &table).await? == 0)
    }

    /// The versions from `entry` back to the first, and the outcome of the latest.
    async fn file_versions(
        &self,
        key: &str,
        mut entry: Option<Entry>,
    ) -> Result<(Vec<Version>, Option<FileOutcome>)> {
        let mut versions = Vec::new();
        let mut latest = None;
        while let Some(current) = entry.take()
            && let Some(Counted { batch, record }) =
                self.committer.records(&[(key, &current)]).await?.remove(key)
        {
            let outcome = serde_json::to_value(record.outcome)
                .ok()
                .and_then(|name| Some(name.as_str()?.to_owned()))
                .unwrap_or_default();
            versions.push(Version {
                outcome,
                at: batch.time,
                run_id: batch.run.to_string(),
                batch: current.batch.to_string(),
                size: record.size,
                rows: record.rows,
            });
            latest = latest.or(Some(record.outcome));
            entry = record.superseded;
        }
        Ok((versions, latest))
    }

    async fn is_announced(&self, location: &str) -> Result<bool> {
        let (_, unannounced) = self.all_deliveries().await?;
        Ok(unannounced.iter().all(|object| object.location != location))
    }

    /// The source's deliveries, and the files that are in none.
    async fn all_deliveries(&self) -> Result<(Vec<FileGroup>, Vec<Object>)> {
        let source = self.settings.file_source()?;
        let objects = list_all(self.io.store.as_ref(), &source.root, None).await?;
        let (markers, files) =
            objects.into_iter().partition(|object| source.is_marker(&object.location));
        self.loader.deliveries(markers, files).await
    }
}
