//! Time and chance, which the simulation controls.

use std::sync::Arc;

use chrono::{DateTime, NaiveDateTime, Utc};

use super::WorkerId;

const ID_TIME: &str = "%Y%m%dT%H%M%S%3f";

/// An instant, by whichever machine's clock took it.
pub type Time = DateTime<Utc>;

/// The time of day. It decides when to take over or to fire, never who wins.
pub trait Clock: Send + Sync {
    fn now(&self) -> Time;
}

/// The source of ids and jitter.
pub trait Random: Send + Sync {
    fn next(&self) -> u64;
}

/// A clock and a source of chance, which nearly every part needs together.
#[derive(Clone)]
pub(crate) struct Runtime {
    clock: Arc<dyn Clock>,
    random: Arc<dyn Random>,
}

impl Runtime {
    pub(crate) fn new(clock: Arc<dyn Clock>, random: Arc<dyn Random>) -> Self {
        Self { clock, random }
    }

    pub(crate) fn now(&self) -> Time {
        self.clock.now()
    }

    pub(crate) fn random(&self) -> u64 {
        self.random.next()
    }

    /// A name for the owner of a batch.
    pub(crate) fn new_owner(&self) -> WorkerId {
        format!("{:012x}", self.random() >> 16).into()
    }

    /// A new id. Ids sort by the time at which they were made.
    pub(crate) fn new_id<Id: From<String>>(&self) -> Id {
        format!("{}-{:012x}", id_prefix(self.now()), self.random() >> 16).into()
    }
}

/// What the ids made at `time` start with.
pub(crate) fn id_prefix(time: Time) -> String {
    time.format(ID_TIME).to_string()
}

/// When `id` was made, or `None` if it is no id of Lakemark's.
pub(crate) fn time_of_id(id: &str) -> Option<Time> {
    Some(NaiveDateTime::parse_from_str(id.split_once('-')?.0, ID_TIME).ok()?.and_utc())
}
