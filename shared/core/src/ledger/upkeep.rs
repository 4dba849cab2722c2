//! What compaction, clean-up and scans remember, so as not to repeat long reads.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::JobLedger;
use crate::{
    Result,
    model::{BatchId, Time},
    ports::Key,
};

/// A stale value costs only repeated work, or an outdated metric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Upkeep {
    /// The job's data files that the log removed before this time have been deleted.
    pub(crate) cleaned_until: Time,
    /// The data files that are known to tell Spark the calendar of their old dates.
    pub(crate) calendars_checked: Checked,
    /// The number of held files after the last scan, if they are too many for a tick to count.
    pub(crate) held_files: usize,
    /// The last of them that a scan has looked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) holds_checked: Option<String>,
    pub(crate) sweep: Sweep,
}

/// Where clean-up goes on from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Sweep {
    /// For each kind of work file that is kept: the path up to which none is left to delete.
    pub(crate) settled_through: BTreeMap<String, String>,
    /// When that was last forgotten.
    pub(crate) began_anew: Time,
    /// The batches that adopted files, whose names do not say so.
    pub(crate) adoptions: BTreeSet<BatchId>,
    /// The path in the target at which a deadline stopped it, and the expiry that it went by.
    pub(crate) target: Option<(String, Time)>,
    /// Before that path is a file that the table has lost track of.
    pub(crate) has_unexplained: bool,
}

/// How far a pass over the data files, in the order of their paths, has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Checked {
    #[default]
    None,
    Through(String),
    All,
}

impl JobLedger {
    pub(super) fn upkeep_key(&self) -> Key {
        self.key("job", "upkeep")
    }

    pub(crate) async fn upkeep(&self) -> Result<Upkeep> {
        Ok(self.get(self.upkeep_key()).await?.map(|stored| stored.value).unwrap_or_default())
    }

    /// Writes nothing if `change` leaves the item as it is.
    pub(crate) async fn change_upkeep(&self, change: impl Fn(&mut Upkeep)) -> Result<()> {
        let known = self.get(self.upkeep_key()).await?;
        let changed = |found: Option<&Upkeep>| {
            let found = found.cloned().unwrap_or_default();
            let mut upkeep = found.clone();
            change(&mut upkeep);
            (upkeep != found).then_some(upkeep)
        };
        self.update(self.upkeep_key(), known, changed).await.map(drop)
    }
}
