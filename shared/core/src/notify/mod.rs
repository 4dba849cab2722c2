//! Notifications. A load only leaves a notice in the ledger; ticks gather notices into messages
//! and deliver those.

mod deliver;
mod gather;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Result,
    config::{Destination, Settings, Subscription},
    ledger::{JobLedger, Stored},
    model::{EventKind, Message, Runtime, Time, digest::digest, error::warn_on_error},
    ports::{Key, Notifier},
};

const MAX_LINES: usize = 20;
const LINE_CHARS: usize = 600;

/// An item of the outbox.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Notice(Message),
    Gathered(Gathered),
    Outgoing(Outgoing),
}

/// The last gathering of one kind of event. It is written first, so a crash after it gathers the
/// same again.
#[derive(Clone, Serialize, Deserialize)]
struct Gathered {
    at: Time,
    /// Their ids.
    notices: Vec<String>,
}

/// A message on its way to one destination.
#[derive(Clone, Serialize, Deserialize)]
struct Outgoing {
    message: Message,
    /// As [`name_of`] gives it.
    destination: String,
    attempts: u32,
    due: Time,
}

/// The entries, each with its name.
type Entries = [(String, Stored<Entry>)];

/// A name that gives nothing of the destination away.
fn name_of(destination: &Destination) -> String {
    digest(format!("{destination:?}").as_bytes())[..12].to_owned()
}

/// One job's notifications that are yet to be delivered.
#[derive(Clone)]
pub(crate) struct Outbox {
    pub(crate) settings: Arc<Settings>,
    pub(crate) runtime: Runtime,
    pub(crate) ledger: JobLedger,
    pub(crate) notifier: Arc<dyn Notifier>,
}

impl Outbox {
    fn outbox_key(&self, name: &str) -> Key {
        self.ledger.key("outbox", name)
    }

    fn subscriptions(&self, event_kind: EventKind) -> impl Iterator<Item = &Subscription> {
        self.settings
            .notify
            .iter()
            .filter(move |subscription| subscription.on.contains(&event_kind))
    }

    /// Never fails: a load does not depend on who hears of it. The same `id` twice makes one
    /// notice.
    pub(crate) async fn notice(
        &self,
        event_kind: EventKind,
        id: &str,
        run: &str,
        lines: impl IntoIterator<Item = String>,
    ) {
        if self.subscriptions(event_kind).next().is_none() {
            return;
        }
        let lines: Vec<_> = lines.into_iter().collect();
        let shortened = |line: &String| line.chars().take(LINE_CHARS).collect();
        let notice = Message {
            id: digest(format!("{}{event_kind:?}{id}", self.settings.name).as_bytes()),
            job: self.settings.name.clone(),
            event_kind,
            at: self.runtime.now(),
            subject: format!("Lakemark job {}: {}", self.settings.name, event_kind.headline()),
            run_ids: if run.is_empty() { Vec::new() } else { vec![run.to_owned()] },
            details: lines.iter().take(MAX_LINES).map(shortened).collect(),
            count: lines.len(),
        };
        let key = self.outbox_key(&notice.id);
        warn_on_error("leave a notice", self.ledger.swap(key, None, &Entry::Notice(notice)).await);
    }

    pub(crate) async fn has_undelivered(&self) -> Result<bool> {
        if self.settings.notify.is_empty() {
            return Ok(false);
        }
        let outbox = self.ledger.range::<Entry>(&self.ledger.span("outbox")).await?;
        Ok(outbox.iter().any(|(_, entry)| !matches!(entry.value, Entry::Gathered(_))))
    }

    /// Sends what is due. A destination that fails is tried again later, and is no error here.
    pub(crate) async fn deliver_notifications(&self) -> Result<()> {
        if self.settings.notify.is_empty() {
            return Ok(());
        }
        let mut outbox = self.ledger.range(&self.ledger.span("outbox")).await?;
        if self.gather(&outbox).await? {
            outbox = self.ledger.range(&self.ledger.span("outbox")).await?;
        }
        self.deliver(&outbox).await
    }
}
