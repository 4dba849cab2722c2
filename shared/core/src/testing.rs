//! Ports in memory for the tests that stand beside the code. They have no faults but those that a
//! test asks for; races and random faults are the simulation's job.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use lakemark_formats::ReadOptions;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    Deadline, Error, ErrorKind, Job, Message, Request, Result, Run,
    commit::Committer,
    config::{Config, DatabaseSource, Destination, SecretRef, Settings, Surroundings},
    ingest::Loader,
    model::lock,
    ports::{
        Catalog, CatalogName, CatalogTable, ChangeLog, Clock, Compute, Creation, Database, Item,
        Key, Ledger, NextMetadata, Notifier, Object, Page, Pointer, Ports, Race, Random, Secrets,
        Session, Span, Store, TableName, Time, Tuning, Undelivered, Upload, Write, Written,
        sql::{Condition, Engine, Query},
    },
};

pub(crate) const TARGET: &str = "/lake/";
const SOURCE: &str = "/landing/";

/// One ledger and one store, with a clock that follows Tokio's.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) items: Arc<Mutex<BTreeMap<Key, Item>>>,
    files: Arc<Mutex<BTreeMap<String, (Object, Bytes)>>>,
    /// The next ledger write lands, and then reports a failure.
    pub(crate) loses_next_answer: Arc<AtomicBool>,
    counter: Arc<AtomicU64>,
    began: Instant,
}

impl Memory {
    pub(crate) fn new() -> Self {
        let (items, files, loses_next_answer, counter) = Default::default();
        Self { items, files, loses_next_answer, counter, began: Instant::now() }
    }

    /// A process of its own for the job `t` with these `options`.
    pub(crate) fn committer(&self, options: &str) -> Committer {
        Committer::new(settings(options), &self.ports())
    }

    pub(crate) fn job(&self, options: &str) -> Job {
        Job::new(settings(options), self.ports())
    }

    pub(crate) fn loader(&self, options: &str) -> Loader {
        Loader::new(self.committer(options), Arc::new(Absent), Arc::new(Absent))
    }

    /// Uploads `files` below the source, and runs the job `t` in a process of its own.
    pub(crate) async fn load(&self, options: &str, files: &[(&str, &str)]) -> Run {
        for &(key, text) in files {
            self.insert(&format!("{SOURCE}{key}"), text.to_owned().into());
        }
        let job = self.job(options);
        Box::pin(job.run(Request::default(), &Deadline::default())).await.unwrap()
    }

    /// The values of `column` in the table, as sorted JSON.
    pub(crate) async fn column(&self, options: &str, column: &str) -> Vec<String> {
        let shown = self.job(options).show(usize::MAX).await.unwrap();
        let rows = shown.rows.iter().map(|row| serde_json::from_str::<Value>(row.get()).unwrap());
        let mut values: Vec<_> = rows.map(|row| row[column].to_string()).collect();
        values.sort();
        values
    }

    /// The locations that start with `prefix`.
    pub(crate) fn locations(&self, prefix: &str) -> Vec<String> {
        lock(&self.files).keys().filter(|location| location.starts_with(prefix)).cloned().collect()
    }

    pub(crate) fn insert(&self, location: &str, bytes: Bytes) {
        let object = Object {
            location: location.to_owned(),
            size: bytes.len() as u64,
            fingerprint: self.next().to_string(),
            modified: self.now(),
            real_location: None,
        };
        lock(&self.files).insert(location.to_owned(), (object, bytes));
    }

    fn ports(&self) -> Ports {
        let memory = Arc::new(self.clone());
        Ports {
            ledger: memory.clone(),
            store: memory.clone(),
            clock: memory.clone(),
            random: memory,
            queue: None,
            notifier: Arc::new(Absent),
            catalog: Arc::new(Absent),
            secrets: Arc::new(Absent),
            database: Arc::new(Absent),
            compute: Compute::inline(),
            tuning: Tuning::default(),
            progress: Arc::default(),
        }
    }
}

fn settings(options: &str) -> Settings {
    let around = Surroundings::bare("test", "/state", Absent);
    let config = format!("[jobs.t]\nsource = {SOURCE:?}\ntarget = {TARGET:?}\n{options}");
    Config::parse(&config, around).unwrap().jobs.remove(0)
}

impl Clock for Memory {
    fn now(&self) -> Time {
        "2026-10-17T00:00:00Z".parse::<Time>().unwrap() + self.began.elapsed()
    }
}

impl Random for Memory {
    /// An odd factor spreads the counter over all the bits, and never repeats a value.
    fn next(&self) -> u64 {
        (self.counter.fetch_add(1, Relaxed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

#[async_trait]
impl Ledger for Memory {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>> {
        Ok(keys.iter().map(|key| lock(&self.items).get(key).cloned()).collect())
    }

    async fn range(&self, span: &Span) -> Result<Vec<(String, Item)>> {
        let is_within = |key: &Key| {
            key.partition == span.partition
                && span
                    .between
                    .as_ref()
                    .is_none_or(|(first, last)| (first..=last).contains(&&key.sort))
        };
        let items = lock(&self.items);
        let found = items.iter().filter(|(key, _)| is_within(key));
        let mut found: Vec<_> = found.map(|(key, item)| (key.sort.clone(), item.clone())).collect();
        if span.descending {
            found.reverse();
        }
        found.truncate(span.limit.unwrap_or(usize::MAX));
        Ok(found)
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>> {
        let mut items = lock(&self.items);
        let write = |Write { key, expected, item }: Write| {
            if items.get(&key).map(|found| found.revision) != expected {
                return Written::Refused(items.get(&key).cloned());
            }
            match item {
                Some(item) => items.insert(key, item),
                None => items.remove(&key),
            };
            Written::Done
        };
        let outcomes = writes.iter().cloned().map(write).collect();
        if self.loses_next_answer.swap(false, Relaxed) {
            return Err(Error::transient("the answer was lost"));
        }
        Ok(outcomes)
    }
}

#[async_trait]
impl Store for Memory {
    async fn list(&self, prefix: &str, after: Option<&str>, _: Option<&str>) -> Result<Page> {
        let later = self.locations(prefix).into_iter().filter(|location| Some(&**location) > after);
        let objects = later.map(|location| lock(&self.files)[&location].0.clone()).collect();
        Ok(Page { objects, next: None })
    }

    async fn children(&self, _: &str) -> Result<Vec<String>> {
        Err(Error::config("there are no families"))
    }

    async fn check(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        Ok(lock(&self.files).get(location).map(|(object, _)| object.clone()))
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let found = lock(&self.files).get(location).cloned();
        let (object, bytes) = found.ok_or_else(|| Error::new(ErrorKind::Missing, location))?;
        if pinned.is_some_and(|pinned| pinned != object.fingerprint) {
            return Err(Error::new(ErrorKind::Changed, location));
        }
        let range = range.unwrap_or(0..object.size);
        Ok(bytes.slice(range.start as usize..range.end as usize))
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        self.insert(location, bytes);
        Ok(())
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        if lock(&self.files).contains_key(location) {
            return Ok(Creation::Existed);
        }
        self.insert(location, bytes);
        Ok(Creation::Created)
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(Uploading {
            to: self.clone(),
            location: location.to_owned(),
            bytes: Vec::new(),
        }))
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        self.put(to, self.read(from, None, None).await?).await
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        lock(&self.files).retain(|location, _| !locations.contains(location));
        Ok(())
    }
}

struct Uploading {
    to: Memory,
    location: String,
    bytes: Vec<u8>,
}

#[async_trait]
impl Upload for Uploading {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.bytes.extend(bytes);
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.to.put(&self.location, self.bytes.into()).await
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// The services that no such test has.
struct Absent;

#[async_trait]
impl Notifier for Absent {
    async fn send(&self, _: &Destination, _: &Message) -> Result<(), Undelivered> {
        Err(Error::config("there is no notifier").into())
    }
}

#[async_trait]
impl Catalog for Absent {
    async fn find(&self, _: &CatalogName) -> Result<Option<Pointer>> {
        Err(Error::config("there is no catalog"))
    }

    async fn reserve(&self, _: &CatalogName) -> Result<String> {
        Err(Error::config("there is no catalog"))
    }

    async fn swap(&self, _: &CatalogName, _: Option<&Pointer>, _: &NextMetadata) -> Result<Race> {
        Err(Error::config("there is no catalog"))
    }

    async fn register(&self, _: &CatalogTable) -> Result<Creation> {
        Err(Error::config("there is no catalog"))
    }
}

impl Engine for Absent {
    fn query(&self, _: &str) -> Result<Arc<dyn Query>> {
        Err(Error::config("there is no SQL"))
    }

    fn condition(&self, _: &str) -> Result<Arc<dyn Condition>> {
        Err(Error::config("there is no SQL"))
    }
}

#[async_trait]
impl Secrets for Absent {
    async fn reveal(&self, _: &SecretRef) -> Result<String> {
        Err(Error::config("there are no secrets"))
    }
}

#[async_trait]
impl Database for Absent {
    async fn open(
        &self,
        _: &DatabaseSource,
        _: Option<String>,
        _: &ReadOptions,
    ) -> Result<Box<dyn Session>> {
        Err(Error::config("there is no database"))
    }

    async fn tables(&self, _: &DatabaseSource, _: Option<String>) -> Result<Vec<TableName>> {
        Err(Error::config("there is no database"))
    }

    async fn log(&self, _: &DatabaseSource, _: Option<String>) -> Result<Box<dyn ChangeLog>> {
        Err(Error::config("there is no database"))
    }
}
