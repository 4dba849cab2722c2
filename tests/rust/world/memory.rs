//! The ledger and the store as maps.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;
use lakemark_core::{
    Error, ErrorKind, Message, Result,
    ports::{CatalogName, Creation, Item, Key, Object, Page, Span, Time, Write, Written},
};

use super::{
    DOWNSTREAM, FOREIGN_FILES, Forms, SOURCE, TARGET, UNWATCHED,
    database::Rows,
    log::LoggedDatabase,
    table::{Table, name},
};

const KEYS_PER_PAGE: usize = 1000;

/// What the protocol rests on. A world can lack one, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    StatusCondition,
    HeadCondition,
    BookmarkCondition,
    PinnedRead,
    CreateIfAbsent,
    CatalogCondition,
}

pub(crate) struct State {
    pub(crate) rng: fastrand::Rng,
    pub(crate) items: BTreeMap<Key, Item>,
    pub(crate) files: BTreeMap<String, (Object, Bytes)>,
    /// Each Iceberg table's current metadata file.
    pub(crate) catalog: BTreeMap<CatalogName, String>,
    pub(crate) table: Table,
    /// The table of the job that follows the first.
    pub(crate) downstream: Table,
    pub(crate) database: Rows,
    pub(crate) logged: LoggedDatabase,
    pub(crate) messages: Vec<String>,
    pub(crate) delivered: Vec<(Time, Message)>,
    /// The pause with which the next notification is refused.
    pub(crate) receiver_asks_for: Option<Duration>,
    pub(crate) lacks: Option<Guard>,
    /// An erasure deletes the log's recent entries, and other engines' dead files.
    pub(crate) is_erasing: bool,
    /// As DynamoDB would count them.
    pub(crate) ledger_requests: usize,
    pub(crate) store_requests: usize,
    /// Gathered only if a test sets it.
    pub(crate) forms: Option<Forms>,
    versions: u64,
}

impl State {
    pub(super) fn new(seed: u64) -> Self {
        let (items, files, table, messages, delivered) = Default::default();
        Self {
            rng: fastrand::Rng::with_seed(seed),
            items,
            files,
            table,
            downstream: Table::default(),
            catalog: BTreeMap::new(),
            database: Rows::default(),
            logged: LoggedDatabase::default(),
            messages,
            delivered,
            receiver_asks_for: None,
            lacks: None,
            is_erasing: false,
            ledger_requests: 0,
            store_requests: 0,
            forms: None,
            versions: 0,
        }
    }

    pub(super) fn see_form(&mut self, kind: &str, json: &[u8]) {
        self.forms.iter_mut().for_each(|forms| forms.see(kind, json));
    }

    pub(super) fn get(&mut self, keys: &[Key]) -> Vec<Option<Item>> {
        self.ledger_requests += keys.len().div_ceil(100);
        keys.iter().map(|key| self.items.get(key).cloned()).collect()
    }

    pub(super) fn range(&mut self, span: &Span) -> Vec<(String, Item)> {
        let (first, last) =
            span.between.clone().unwrap_or_else(|| (String::new(), char::MAX.into()));
        let key = |sort| Key { partition: span.partition.clone(), sort };
        let items = self.items.range(key(first)..=key(last));
        let items: Box<dyn Iterator<Item = _>> =
            if span.descending { Box::new(items.rev()) } else { Box::new(items) };
        let found: Vec<_> = items
            .take(span.limit.unwrap_or(usize::MAX))
            .map(|(key, item)| (key.sort.clone(), item.clone()))
            .collect();
        self.ledger_requests +=
            1 + found.iter().map(|(sort, item)| sort.len() + item.body.len() + 100).sum::<usize>()
                / (1 << 20);
        found
    }

    pub(super) fn write(&mut self, Write { key, expected, item }: Write) -> Written {
        self.ledger_requests += 1;
        let is_unguarded = match self.lacks {
            Some(Guard::StatusCondition) => key.partition.contains("#batch"),
            Some(Guard::HeadCondition) => key.sort == "head" && expected.is_some(),
            Some(Guard::BookmarkCondition) => key.partition.contains("#file"),
            _ => false,
        };
        let found = self.items.get(&key);
        if found.map(|found| found.revision) != expected && !is_unguarded {
            return Written::Refused(found.cloned());
        }
        if let Some(item) = &item {
            let kind = key.partition.split(['#', '@']).nth(1).unwrap();
            self.see_form(if kind == "job" { &key.sort } else { kind }, item.body.as_bytes());
        }
        match item {
            Some(item) => self.items.insert(key, item),
            None => self.items.remove(&key),
        };
        Written::Done
    }

    pub(super) fn list(&self, prefix: &str, after: &str) -> Page {
        let listed = self
            .files
            .range(prefix.max(after).to_owned()..)
            .skip_while(|(location, _)| *location == after);
        let objects: Vec<_> = listed
            .take_while(|(location, _)| location.starts_with(prefix))
            .take(KEYS_PER_PAGE)
            .map(|(_, (object, _))| object.clone())
            .collect();
        Page { next: objects.get(KEYS_PER_PAGE - 1).map(|last| last.location.clone()), objects }
    }

    pub(super) fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let (object, bytes) = self
            .files
            .get(location)
            .ok_or_else(|| Error::new(ErrorKind::Missing, format!("{location} does not exist")))?;
        if pinned.is_some_and(|pinned| pinned != object.fingerprint)
            && self.lacks != Some(Guard::PinnedRead)
        {
            return Err(Error::new(ErrorKind::Changed, format!("{location} changed")));
        }
        Ok(range.map_or_else(
            || bytes.clone(),
            |range| bytes.slice(range.start as usize..range.end as usize),
        ))
    }

    pub(crate) fn put(&mut self, location: &str, bytes: Bytes, now: Time) {
        self.versions += 1;
        for folder in ["manifests", "progress"] {
            if location.contains(&format!(".lakemark/{folder}/")) && bytes.ends_with(b"}") {
                self.see_form(folder, &bytes);
            }
        }
        let object = Object {
            location: location.to_owned(),
            size: bytes.len() as u64,
            fingerprint: self.versions.to_string(),
            modified: now,
            real_location: None,
        };
        self.files.insert(location.to_owned(), (object, bytes.clone()));
        if !location.starts_with(UNWATCHED) {
            self.table_at(location).see_written(location, &bytes);
        }
    }

    /// The table that has `location` in its target or work folder, or else the first.
    fn table_at(&mut self, location: &str) -> &mut Table {
        let is_downstream = location.starts_with(DOWNSTREAM.trim_end_matches('/'));
        if is_downstream { &mut self.downstream } else { &mut self.table }
    }

    pub(crate) fn create(&mut self, location: &str, bytes: Bytes, now: Time) -> Creation {
        let is_free =
            !self.files.contains_key(location) || self.lacks == Some(Guard::CreateIfAbsent);
        if !is_free {
            return Creation::Existed;
        }
        self.put(location, bytes, now);
        if location.starts_with(TARGET) && location.ends_with(".metadata.json") {
            self.see_iceberg_commit(location);
        }
        Creation::Created
    }

    pub(super) fn delete(&mut self, location: &str) {
        if self.files.remove(location).is_none() {
            return;
        }
        if location.starts_with(SOURCE)
            || (name(location).starts_with(FOREIGN_FILES) && !self.is_erasing)
        {
            self.table.violations.push(format!("{location}, which is not the job's, was deleted"));
        }
        let is_in_target = location.trim_start_matches("s3:/").starts_with(TARGET)
            || location.starts_with(DOWNSTREAM);
        self.table_at(location).see_deleted(location, is_in_target);
    }
}
