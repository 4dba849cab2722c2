//! A family's list of its members. It says which of them a tick must look at, so that one read
//! serves for all that are idle.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{JobLedger, Stored, is_default};
use crate::{
    Result,
    model::{TableName, Time, lock},
    ports::{Item, Key, Ledger, Span, Write, Written},
};

const KIND: &str = "member";
/// A member stays busy for at least half of this after each write, which allows for slow requests
/// and for clocks that differ.
const BUSY_FOR: Duration = Duration::from_secs(4 * 60);

/// One member. It stays when its table leaves the family, since another table that took over its
/// name would take over its bookmarks too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Enrolment {
    pub(crate) table: TableName,
    /// Its items may have changed since a tick last found it at rest, and may until this time.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) busy_until: Option<Time>,
    /// When its next trigger fires.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) due: Option<Time>,
    /// The digest of the config from which that follows.
    pub(crate) config: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) held: usize,
    /// When the last compaction began that finished.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) compacted: Option<Time>,
    /// The database no longer has the table.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_gone: bool,
}

impl JobLedger {
    /// Names that differ only in case have one key, so that the ledger refuses the second.
    pub(crate) fn enrolment_key(&self, member: &str) -> Key {
        self.key(
            KIND,
            member
                .strip_prefix(&self.job)
                .or(member.strip_prefix(&self.stored_name))
                .unwrap_or(member)
                .to_lowercase()
                .as_str(),
        )
    }

    pub(crate) async fn roster(&self) -> Result<Vec<(Key, Stored<Enrolment>)>> {
        let entries = self.range(&self.span(KIND)).await?.into_iter();
        Ok(entries.map(|(sort, entry)| (self.key(KIND, &sort), entry)).collect())
    }

    /// Writes nothing if there is no such entry, or if `change` leaves it as it is.
    pub(crate) async fn change_enrolment(
        &self,
        member: &str,
        change: impl Fn(&mut Enrolment),
    ) -> Result<()> {
        let key = self.enrolment_key(member);
        let changed = |found: Option<&Enrolment>| {
            let mut entry = found?.clone();
            change(&mut entry);
            (Some(&entry) != found).then_some(entry)
        };
        self.update(key.clone(), self.get(key).await?, changed).await.map(drop)
    }
}

/// The ledger as a member uses it: before anything is written, the roster says that it is busy.
/// So whatever a worker leaves unfinished, a tick finds.
pub(crate) struct MemberLedger {
    family: JobLedger,
    member: String,
    /// Until then, the roster is known to say so.
    marked_until: Mutex<Time>,
}

impl MemberLedger {
    pub(crate) fn port(family: &JobLedger, member: &str) -> Arc<dyn Ledger> {
        let (family, member) = (family.clone(), member.to_owned());
        Arc::new(Self { family, member, marked_until: Mutex::default() })
    }
}

#[async_trait]
impl Ledger for MemberLedger {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>> {
        self.family.port.get(keys).await
    }

    async fn range(&self, span: &Span) -> Result<Vec<(String, Item)>> {
        self.family.port.range(span).await
    }

    async fn purge(&self) -> Result<()> {
        self.family.port.purge().await
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>> {
        let now = self.family.runtime.now();
        if *lock(&self.marked_until) <= now {
            let mark = |entry: &mut Enrolment| {
                if entry.busy_until < Some(now + BUSY_FOR * 3 / 4) {
                    entry.busy_until = Some(now + BUSY_FOR);
                }
            };
            self.family.change_enrolment(&self.member, mark).await?;
            *lock(&self.marked_until) = now + BUSY_FOR / 4;
        }
        self.family.port.write(writes).await
    }
}
