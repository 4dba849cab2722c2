//! What the owner of a replication slot knows of it, and of the tables that it serves.
//!
//! The slot is advanced only to `released`, and only after this item says so. `released` never
//! passes a table's hold. So a slot that is further on was moved by someone else.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{JobLedger, is_default};
use crate::{
    model::BatchId,
    ports::{Key, Lsn},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SlotState {
    pub(crate) name: String,
    /// New with each `recopy`. A table that was copied under another is copied again.
    pub(crate) generation: String,
    /// `None` until the slot is made.
    pub(crate) released: Option<Lsn>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_dropped: bool,
    /// By the name of each table's job.
    pub(crate) holds: BTreeMap<String, SlotHold>,
}

/// Says that a table has no changes between two positions, which spares an idle table a commit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SlotHold {
    /// The position that the table has committed with its rows.
    pub(crate) from: Lsn,
    pub(crate) through: Lsn,
    /// While the table has this checkpoint and the source a layout with this digest, the checkpoint
    /// need not be read.
    pub(crate) by: BatchId,
    pub(crate) layout: String,
}

impl SlotState {
    /// Enters `hold` unless a later one is there. `false` if the slot may already be past it.
    pub(crate) fn hold(&mut self, job: &str, hold: &SlotHold) -> bool {
        if self.holds.get(job).is_some_and(|known| known.through > hold.through) {
            return true;
        }
        let is_in_time = self.released <= Some(hold.through);
        if is_in_time {
            self.holds.insert(job.to_owned(), hold.clone());
        }
        is_in_time
    }

    /// Keeps all that the slot has for a table that is about to be copied.
    pub(crate) fn hold_for_copy(&mut self, job: &str) {
        let start = self.released.unwrap_or_default();
        let hold = SlotHold { from: start, through: start, ..SlotHold::default() };
        self.holds.entry(job.to_owned()).or_insert(hold);
    }

    /// Releases the log up to `end`, or as far as every hold allows.
    pub(crate) fn release(&mut self, end: Lsn) {
        let least = self.holds.values().map(|hold| hold.through).min();
        self.released = self.released.max(Some(least.unwrap_or(end)));
    }
}

impl JobLedger {
    pub(crate) fn slot_key(&self) -> Key {
        self.key("job", "slot")
    }
}
