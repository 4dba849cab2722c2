//! What `status` and `report` know of a job, and of a family's members.

use futures::{StreamExt, TryStreamExt, stream};
use lakemark_core::{
    Deadline, Job, Result, SlotReport,
    inspect::{HeldList, Status},
};
use serde_json::{Value, json};

/// More members than this are listed only if they need attention.
const MEMBERS_SHOWN: usize = 20;
const CONCURRENT_MEMBERS: usize = 16;

/// How a job is doing, with its members and its slot if it has any.
pub(super) struct Overview {
    pub(super) job: Job,
    pub(super) status: Status,
    /// Those that need attention first.
    pub(super) members: Vec<(Job, Status)>,
    pub(super) slot: Option<Result<SlotReport>>,
}

pub(super) fn needs_attention(status: &Status) -> bool {
    let has_failed = status.last_run.as_ref().is_some_and(|run| run.error.is_some());
    has_failed || status.held_count > 0 || status.stale
}

impl Overview {
    pub(super) async fn of(job: Job, list: HeldList) -> Result<Self> {
        let with_status = async |job: Job| job.status(list).await.map(|status| (job, status));
        let members = stream::iter(job.members().await?).map(with_status);
        let mut members: Vec<_> = members.buffered(CONCURRENT_MEMBERS).try_collect().await?;
        members.sort_by_key(|(_, status)| !needs_attention(status));
        let slot = match job.settings().has_slot() {
            true => Some(job.slot(&Deadline::default()).await),
            false => None,
        };
        Ok(Self { status: job.status(list).await?, job, members, slot })
    }

    /// All members of a small family, and of a large one the first that need attention.
    pub(super) fn notable(&self) -> &[(Job, Status)] {
        let troubled = self.members.partition_point(|(_, status)| needs_attention(status));
        let is_small = self.members.len() <= MEMBERS_SHOWN;
        &self.members[..if is_small { self.members.len() } else { troubled.min(MEMBERS_SHOWN) }]
    }

    /// Its own status, with the sums of its members'.
    pub(super) fn total(&self) -> Status {
        let mut total = self.status.clone();
        for (_, member) in &self.members {
            total.loaded_at = total.loaded_at.max(member.loaded_at);
            total.stale |= member.stale;
            total.held_count += member.held_count;
            total.running.extend(member.running.clone());
            total.queued.extend(member.queued.clone());
        }
        total
    }

    pub(super) fn slot_notes(&self) -> Vec<String> {
        match &self.slot {
            Some(Ok(slot)) => super::slot::describe(&self.job, slot),
            Some(Err(error)) => {
                vec![format!("{}: its slot cannot be seen: {error}", self.job.name())]
            }
            None => Vec::new(),
        }
    }

    /// Its own entry in `jobs`, and then its members'.
    pub(super) fn json(&self) -> Vec<Value> {
        let mut own = json!(self.status);
        match &self.slot {
            Some(Ok(slot)) => own["slot"] = json!(slot),
            Some(Err(error)) => own["slot"] = json!({"problem": error.to_string()}),
            None => {}
        }
        if self.job.settings().is_family() {
            own["members"] = self.members.iter().map(|(job, _)| job.name()).collect();
        }
        [own].into_iter().chain(self.members.iter().map(|(_, status)| json!(status))).collect()
    }
}
