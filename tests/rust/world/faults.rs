//! One worker's link to the world. Any call may be slow, fail before or after it takes effect, or
//! land late.

use std::{ops::Range, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use chrono::TimeDelta;
use lakemark_core::{
    Error, Result,
    ports::{
        Clock, Creation, Item, Key, Ledger, Object, Page, Queue, Random, Span, Store, Time, Upload,
        Write, Written,
    },
};
use tokio::time::sleep;

use super::{SOURCE, State, World};

#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    /// Of each kind of fault, per call.
    pub(crate) chance: f64,
    /// The longest that an ordinary call takes.
    pub(crate) latency: Duration,
    /// The longest stall, and the longest that a write is under way after it has failed.
    pub(crate) stall: Duration,
}

impl Faults {
    /// Few enough for work of thousands of calls to finish, and for most seeds none.
    pub(crate) fn rare(rng: &mut fastrand::Rng) -> Self {
        Self {
            chance: rng.choice([0.0, 0.0, 0.002]).unwrap(),
            latency: Duration::from_millis(rng.u64(1..6)),
            stall: Duration::from_secs(9),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) world: World,
    pub(crate) faults: Faults,
    pub(crate) skew: TimeDelta,
    /// What a listing of the source takes, by which a test makes a scan last.
    pub(crate) listing_time: Duration,
    /// The same for reading a source file, and so for a load that an event starts.
    pub(crate) reading_time: Duration,
    /// A read of a location that has this text is delayed so long before it takes effect.
    pub(crate) slow_read: Option<(&'static str, Duration)>,
}

impl Link {
    fn happens(&self) -> bool {
        self.world.with(|state| state.rng.f64()) < self.faults.chance
    }

    fn count_request(&self) {
        self.world.with(|state| state.store_requests += 1);
    }

    async fn pause(&self, longest: Duration) {
        if !longest.is_zero() {
            sleep(longest.mul_f64(self.world.with(|state| state.rng.f64()))).await;
        }
    }

    async fn travel(&self) {
        self.pause(if self.happens() { self.faults.stall } else { self.faults.latency }).await;
    }

    pub(super) async fn call<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut State, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let link = self.clone();
        let injected = || Err(Error::transient("an injected fault"));
        if self.faults.latency.is_zero() && self.faults.chance == 0.0 {
            return self.world.with(|state| effect(state, link.world.now()));
        }
        if self.happens() {
            return injected();
        }
        let is_late = self.happens();
        // A request that is under way arrives even if its sender dies.
        let request = tokio::spawn(async move {
            if is_late {
                link.pause(link.faults.stall).await
            } else {
                link.travel().await
            }
            link.world.with(|state| effect(state, link.world.now()))
        });
        if is_late {
            return injected();
        }
        let answer = request.await.unwrap();
        self.travel().await;
        if self.happens() { injected() } else { answer }
    }
}

impl Clock for Link {
    fn now(&self) -> Time {
        self.world.now() + self.skew
    }
}

impl Random for Link {
    fn next(&self) -> u64 {
        self.world.with(|state| state.rng.u64(..))
    }
}

#[async_trait]
impl Ledger for Link {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>> {
        // Nothing is atomic beyond one item, so a few keys are read each at its own moment.
        let reads = keys
            .chunks(if self.faults.chance > 0.0 { 1 } else { keys.len().max(1) })
            .map(<[Key]>::to_vec);
        Ok(futures::future::try_join_all(
            reads.map(|keys| self.call(move |state, _| Ok(state.get(&keys)))),
        )
        .await?
        .concat())
    }

    async fn range(&self, span: &Span) -> Result<Vec<(String, Item)>> {
        let span = span.clone();
        self.call(move |state, _| Ok(state.range(&span))).await
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>> {
        futures::future::try_join_all(
            writes.iter().cloned().map(|write| self.call(move |state, _| Ok(state.write(write)))),
        )
        .await
    }
}

#[async_trait]
impl Store for Link {
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page> {
        if prefix.starts_with(SOURCE) {
            sleep(self.listing_time).await;
        }
        let prefix = prefix.to_owned();
        let after = page.or(after).unwrap_or_default().to_owned();
        self.count_request();
        self.call(move |state, _| Ok(state.list(&prefix, &after))).await
    }

    async fn children(&self, folder: &str) -> Result<Vec<String>> {
        let (mut children, mut after) = (Vec::new(), None);
        while let Some(next) = self.list(folder, after.as_deref(), None).await?.objects.first() {
            let name = next.location[folder.len()..].split_inclusive('/').next().unwrap();
            let past = if name.ends_with('/') { "\u{10ffff}" } else { "" };
            after = Some(format!("{folder}{name}{past}"));
            children.push(format!("{folder}{name}"));
        }
        Ok(children)
    }

    async fn check(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        self.count_request();
        let location = location.to_owned();
        self.call(move |state, _| Ok(state.files.get(&location).map(|(object, _)| object.clone())))
            .await
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        self.count_request();
        if location.starts_with(SOURCE) && !self.reading_time.is_zero() {
            sleep(self.reading_time).await;
        }
        if let Some((_, delay)) = self.slow_read.filter(|(text, _)| location.contains(text)) {
            sleep(delay).await;
        }
        let location = location.to_owned();
        let pinned = pinned.map(str::to_owned);
        self.call(move |state, _| state.read(&location, pinned.as_deref(), range)).await
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        self.count_request();
        let location = location.to_owned();
        self.call(move |state, now| {
            state.put(&location, bytes, now);
            Ok(())
        })
        .await
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        self.count_request();
        let location = location.to_owned();
        self.call(move |state, now| Ok(state.create(&location, bytes, now))).await
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(Buffered {
            link: self.clone(),
            location: location.to_owned(),
            bytes: Vec::new(),
        }))
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        // The source is read when the copy begins, and may be gone by the time it lands.
        self.put(to, self.read(from, None, None).await?).await
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        self.count_request();
        let deletes = locations.iter().cloned().map(|location| {
            self.call(move |state, _| {
                state.delete(&location);
                Ok(())
            })
        });
        futures::future::try_join_all(deletes).await.map(drop)
    }
}

struct Buffered {
    link: Link,
    location: String,
    bytes: Vec<u8>,
}

#[async_trait]
impl Upload for Buffered {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.bytes.extend_from_slice(&bytes);
        self.link.call(|_, _| Ok(())).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.link.put(&self.location, self.bytes.into()).await
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Queue for Link {
    async fn send(&self, body: String, _: Duration) -> Result<()> {
        self.call(move |state, _| {
            state.see_form("message", body.as_bytes());
            state.messages.push(body);
            Ok(())
        })
        .await
    }
}
