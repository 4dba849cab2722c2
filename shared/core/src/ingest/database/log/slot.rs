//! The life of a replication slot: making it, making sure that it is still ours, advancing it and
//! dropping it.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Capture, standing::Tracked};
use crate::{
    Error, Result,
    ingest::Loader,
    ledger::SlotState,
    ports::{Lsn, Slot},
};

/// How a job's slot is doing.
#[derive(Clone, Debug, Serialize)]
pub struct SlotReport {
    pub name: String,
    pub exists: bool,
    /// The log that the database keeps for it.
    pub held_bytes: u64,
    /// The tables that keep it from advancing, if others are further on.
    pub held_by: Vec<String>,
    /// Why the job cannot go on from it, and what to do.
    pub problem: Option<String>,
}

impl Capture<'_> {
    /// The ledger is read after the slot, which therefore cannot be ahead of it unless someone
    /// else has moved it.
    async fn look(&self) -> Result<(Option<SlotState>, Option<Slot>)> {
        let state = async || self.ledger.get::<SlotState>(self.ledger.slot_key()).await;
        let name = state().await?.map(|state| state.value.name);
        let slot = self.log.slot(name.as_ref().unwrap_or(&self.options.new_slot)).await?;
        Ok((state().await?.map(|state| state.value), slot))
    }

    fn problem(&self, state: Option<&SlotState>, slot: Option<Slot>) -> Option<Error> {
        let released = state.and_then(|state| state.released);
        let fault = match slot {
            _ if state.is_some_and(|state| state.is_dropped) => "was dropped with `lakemark slot`",
            None if released.is_some() => "is gone, as after a fail-over or a restore",
            None => return None,
            Some(_) if state.is_none() => "exists, but this ledger has no record of it",
            Some(slot) if slot.is_foreign => "belongs to another database or program",
            Some(slot) if slot.is_lost => "has lost changes, as it fell too far behind",
            Some(slot) if released.is_some_and(|released| slot.confirmed > released) => {
                "was read, moved or made anew by someone else, or the ledger was restored"
            }
            Some(_) => return None,
        };
        Some(Error::blocked(format!(
            "the replication slot {} {fault}, so changes may be missing. Copy the tables again with \
             `lakemark recopy {}`",
            state.map_or(&self.options.new_slot, |state| &state.name),
            self.options.owner
        )))
    }

    /// The state of a slot that can be read.
    pub(super) async fn sound_state(&self) -> Result<SlotState> {
        let (state, slot) = self.look().await?;
        self.problem(state.as_ref(), slot).map_or(Ok(()), Err)?;
        state.filter(|state| state.released.is_some()).ok_or_else(|| self.ledger.never_ran())
    }

    /// As [`Self::sound_state`], but makes the slot on a first run. The ledger hears of it first,
    /// so that no crash leaves a slot that nobody knows of.
    pub(super) async fn claim_slot(&self, tables: &[&Loader]) -> Result<SlotState> {
        self.check_setup(tables).await?;
        let (state, slot) = self.look().await?;
        if let Some(problem) = self.problem(state.as_ref(), slot) {
            // The slot may have been made between the two reads.
            return self.sound_state().await.map_err(|_| problem);
        }
        let state = match state {
            Some(state) if state.released.is_some() => return Ok(state),
            Some(state) => state,
            None => {
                let first = self.new_state(&self.options.new_slot);
                let create = |found: Option<&SlotState>| found.is_none().then(|| first.clone());
                let stored = self.ledger.update(self.ledger.slot_key(), None, create).await?;
                stored.map_or(first, |stored| stored.value)
            }
        };

        if slot.is_none() {
            tracing::info!("making the slot {}, which waits for open transactions", state.name);
            self.log.create_slot(&state.name).await?;
        }
        let made = self.log.slot(&state.name).await?;
        let start =
            made.ok_or_else(|| Error::conflict("the slot was dropped meanwhile"))?.confirmed;
        self.change(&state, |state| state.released = state.released.or(Some(start))).await
    }

    fn new_state(&self, name: &str) -> SlotState {
        let generation = self.loader.runtime.new_id();
        SlotState { name: name.to_owned(), generation, ..SlotState::default() }
    }

    /// Applies `change` to the ledger's state, if that is still of the generation of `known`.
    async fn change(
        &self,
        known: &SlotState,
        mut change: impl FnMut(&mut SlotState),
    ) -> Result<SlotState> {
        let is_same = |found: &SlotState| found.generation == known.generation && !found.is_dropped;
        let changed = |found: Option<&SlotState>| {
            let found = found.filter(|found| is_same(found))?;
            let mut state = found.clone();
            change(&mut state);
            (state != *found).then_some(state)
        };
        let key = self.ledger.slot_key();
        let stored = self.ledger.update(key.clone(), self.ledger.get(key).await?, changed).await?;
        let state = stored.map(|stored| stored.value).filter(is_same);
        state.ok_or_else(|| Error::conflict("the slot was dropped or begun anew meanwhile"))
    }

    /// Keeps the log for these tables, and in a run of the slot's owner for no others. Of those that
    /// are `troubled`, a mirror lets go, since a copy makes up for any gap. A log of changes keeps
    /// what it has.
    pub(super) async fn hold(
        &self,
        state: &SlotState,
        following: &[Tracked<'_>],
        copies: &[Tracked<'_>],
        troubled: Vec<&Loader>,
    ) -> Result<()> {
        let waiting = troubled.iter().map(|loader| &loader.settings).filter(|it| !it.mirrors_log());
        let served = following.iter().chain(copies).map(Tracked::holder);
        let kept: BTreeSet<_> = served.chain(waiting.map(|it| it.ledger_name.as_str())).collect();
        let mut is_in_time = true;
        let change = |state: &mut SlotState| {
            state
                .holds
                .retain(|job, _| kept.contains(job.as_str()) || !self.loader.settings.has_slot());
            is_in_time = following.iter().all(|table| state.hold(table.holder(), &table.hold));
            copies.iter().for_each(|table| state.hold_for_copy(table.holder()));
        };
        self.change(state, change).await?;
        is_in_time.then_some(()).ok_or_else(overtaken)
    }

    /// Records how far `tables` have come, and gives up the log before `end` that no table needs.
    /// The job `unheld` needs none.
    pub(super) async fn release(
        &self,
        state: &SlotState,
        tables: &[Tracked<'_>],
        unheld: Option<&str>,
        end: Lsn,
    ) -> Result<()> {
        let change = |state: &mut SlotState| {
            for table in tables {
                // If it is too late, the next run finds the gap.
                state.hold(table.holder(), &table.hold);
            }
            state.holds.retain(|job, _| Some(job.as_str()) != unheld);
            state.release(end);
        };
        let released = self.change(state, change).await?.released;
        self.log.advance(&state.name, released.unwrap_or_default()).await
    }

    /// Call after a read. A slot only moves on, so if it is not past `from` now, it never was.
    pub(super) async fn check_not_past(&self, state: &SlotState, from: Lsn) -> Result<()> {
        let slot = self.log.slot(&state.name).await?;
        slot.is_some_and(|slot| slot.confirmed <= from).then_some(()).ok_or_else(overtaken)
    }

    pub(crate) async fn report(&self) -> Result<SlotReport> {
        let (state, slot) = self.look().await?;
        let problem = self.problem(state.as_ref(), slot).map(|error| error.to_string());
        let state = state.unwrap_or_else(|| self.new_state(&self.options.new_slot));
        let positions = || state.holds.values().map(|hold| hold.through);
        let least = positions().min().filter(|least| positions().any(|other| other > *least));
        let behind = state.holds.iter().filter(|(_, hold)| Some(hold.through) == least);
        Ok(SlotReport {
            held_by: behind.map(|(job, _)| job.clone()).collect(),
            name: state.name,
            exists: slot.is_some(),
            held_bytes: slot.map_or(0, |slot| slot.held_bytes),
            problem,
        })
    }

    /// The job stops until [`Self::begin_anew`], or its next run would make another slot.
    pub(crate) async fn drop_slot(&self) -> Result<()> {
        let (state, slot) = self.look().await?;
        let name = state.map_or(self.options.new_slot.clone(), |state| state.name);
        self.replace_state(SlotState { is_dropped: true, ..self.new_state(&name) }).await?;
        self.remove(&name, slot).await
    }

    /// Has the next run copy every table. A slot that is sound is kept, and any other made anew.
    pub(crate) async fn begin_anew(&self) -> Result<()> {
        let (state, slot) = self.look().await?;
        let is_sound = self.problem(state.as_ref(), slot).is_none();
        let released = state.as_ref().and_then(|state| state.released).filter(|_| is_sound);
        let name = state.map_or(self.options.new_slot.clone(), |state| state.name);
        if !is_sound {
            self.remove(&name, slot).await?;
        }
        self.replace_state(SlotState { released, ..self.new_state(&name) }).await
    }

    async fn remove(&self, name: &str, slot: Option<Slot>) -> Result<()> {
        match slot {
            Some(Slot { is_foreign: true, .. }) => Err(Error::blocked(format!(
                "the replication slot {name} belongs to another database or program. If nothing \
                 needs it, run SELECT pg_drop_replication_slot('{name}'), and then this command"
            ))),
            Some(_) => self.log.drop_slot(name).await,
            None => Ok(()),
        }
    }

    /// Other workers may have released more since `state` was made, which it must not take back.
    async fn replace_state(&self, state: SlotState) -> Result<()> {
        let replace = |found: Option<&SlotState>| {
            let theirs = found.and_then(|found| found.released);
            let released = state.released.map(|ours| ours.max(theirs.unwrap_or_default()));
            let is_done = found.is_some_and(|found| found.generation == state.generation);
            (!is_done).then(|| SlotState { released, ..state.clone() })
        };
        self.ledger.update(self.ledger.slot_key(), None, replace).await.map(drop)
    }
}

fn overtaken() -> Error {
    Error::conflict("another worker has advanced the slot")
}
