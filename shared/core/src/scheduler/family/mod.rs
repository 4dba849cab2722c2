//! A family's members: ordinary jobs, made when they are first needed.
//!
//! The family itself is a job without a table. Its runs find new tables, and read a log for all of
//! them.

mod discover;
mod run;
mod tick;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::Scheduler;
use crate::{
    Deadline, Error, Result, Worked,
    config::{Family, suggest},
    ingest::Loader,
    ledger::{Enrolment, MemberLedger, Stored},
    model::{TableName, lock},
    ports::{Key, Ports},
};

/// How many members are looked at together.
const CONCURRENT_MEMBERS: usize = 8;

pub(crate) struct Members {
    family: Arc<Family>,
    /// The family's own.
    loader: Loader,
    ports: Ports,
    /// By name: those that are known to be enrolled. A warm process keeps what they have read.
    enrolled: Mutex<BTreeMap<String, (TableName, Scheduler)>>,
}

impl Members {
    pub(super) fn of(loader: &Loader, ports: &Ports) -> Option<Self> {
        let family = loader.settings.as_family()?.clone();
        Some(Self {
            family,
            loader: loader.clone(),
            ports: ports.clone(),
            enrolled: Mutex::default(),
        })
    }

    fn build(&self, table: &TableName) -> Result<Scheduler> {
        let settings = self.family.member(table)?;
        let ledger = MemberLedger::port(&self.loader.ledger, &settings.name);
        Ok(Scheduler::new(settings, &Ports { ledger, ..self.ports.clone() }))
    }

    fn known(&self, table: &TableName) -> Option<Scheduler> {
        let enrolled = lock(&self.enrolled);
        let (owner, member) = enrolled.get(&self.family.member_name(table))?;
        (owner == table).then(|| member.clone())
    }

    /// `table` must be on the roster.
    fn member(&self, table: &TableName) -> Result<Scheduler> {
        if let Some(member) = self.known(table) {
            return Ok(member);
        }
        let member = self.build(table)?;
        lock(&self.enrolled).insert(member.settings.name.clone(), (table.clone(), member.clone()));
        Ok(member)
    }

    fn key_of(&self, table: &TableName) -> Key {
        self.loader.ledger.enrolment_key(&self.family.member_name(table))
    }

    /// Whether the config still has the table of this entry, and under the same name.
    fn is_current(&self, key: &Key, entry: &Enrolment) -> bool {
        self.family.admits(&entry.table) && self.key_of(&entry.table) == *key
    }

    async fn current(&self) -> Result<Vec<(Key, Stored<Enrolment>)>> {
        let mut roster = self.loader.ledger.roster().await?;
        roster.retain(|(key, entry)| self.is_current(key, &entry.value));
        Ok(roster)
    }

    /// The members that are on the roster. One that the config now refuses is left out with a
    /// warning, as the family's runs fail for it.
    pub(crate) async fn all(&self) -> Result<Vec<Scheduler>> {
        let tables = self.current().await?.into_iter().map(|(_, entry)| entry.value.table);
        let usable = |table: TableName| {
            self.member(&table).inspect_err(|error| tracing::warn!("table {table}: {error}")).ok()
        };
        Ok(tables.filter_map(usable).collect())
    }

    /// `None` unless `name`, in any case, is on the roster.
    pub(crate) async fn enrolled(&self, name: &str) -> Result<Option<Scheduler>> {
        if let Some((_, member)) = lock(&self.enrolled).get(name) {
            return Ok(Some(member.clone()));
        }
        let key = self.loader.ledger.enrolment_key(name);
        let entry = self.loader.ledger.get::<Enrolment>(key.clone()).await?;
        let entry = entry.filter(|entry| self.is_current(&key, &entry.value));
        entry.map(|entry| self.member(&entry.value.table)).transpose()
    }

    /// Looks in the source for a member that is not on the roster yet.
    pub(crate) async fn named(&self, name: &str) -> Result<Scheduler> {
        if let Some(member) = self.enrolled(name).await? {
            return Ok(member);
        }
        let tables = self.list_source().await?.0;
        match tables.iter().find(|table| self.family.member_name(table) == name) {
            Some(table) => self.admit(table, &tables).await,
            None => {
                let names: Vec<_> = tables.iter().map(|it| self.family.member_name(it)).collect();
                let hint = suggest(name, names.iter().map(String::as_str));
                Err(Error::config(format!(
                    "the family {:?} has no {name:?} in its source, or `tables` or \
                     `exclude_tables` leaves it out{hint}",
                    self.family.name
                )))
            }
        }
    }

    /// The table whose folder has `location`.
    fn table_at(&self, location: &str) -> Option<TableName> {
        self.family.folders()?.table_of(location).filter(|table| self.family.admits(table))
    }

    /// The member whose folder has the file that a user means by `written`, and that file's
    /// location.
    pub(crate) async fn with_file(&self, written: &str) -> Result<(Scheduler, String)> {
        let location = self.family.locate(written);
        let table = self.table_at(&location).ok_or_else(|| {
            Error::config(format!(
                "{written} is in the folder of no table of the family {0:?}. Give its path with \
                 that folder, or name the member, as {0}.TABLE",
                self.family.name
            ))
        })?;
        Ok((self.admit(&table, &[]).await?, location))
    }

    /// The name of the member that an event for `location` concerns. A table that is refused has
    /// one too, so that its event fails and is kept.
    pub(super) fn addressee(&self, location: &str) -> Option<String> {
        let table = self.table_at(location)?;
        let member = self.known(&table).map_or_else(|| self.build(&table), Ok);
        let awaits = member.map_or(true, |member| member.awaits(location));
        awaits.then(|| self.family.member_name(&table))
    }

    /// No member's fault keeps another from its files. The first is the error.
    pub(super) async fn arrive(
        &self,
        family: &Scheduler,
        locations: Vec<String>,
        deadline: &Deadline,
    ) -> Result<Worked> {
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for location in locations.into_iter().filter(|it| self.addressee(it).is_some()) {
            by_table.entry(self.table_at(&location)).or_default().push(location);
        }
        let (mut all, mut outcome) = (Worked::default(), Ok(()));
        for (table, locations) in by_table {
            let Some(table) = table else { continue };
            let arrive = async {
                if self.known(&table).is_none() && family.control().await?.suspended {
                    return Ok(Worked::default());
                }
                self.admit(&table, &[]).await?.load_arrivals(locations, 0, deadline).await
            };
            match arrive.await {
                Ok(worked) => all.add(worked),
                Err(error) => {
                    outcome = outcome.and(Err(error.about(format_args!("table {table}"))))
                }
            }
        }
        outcome.map(|()| all)
    }
}
