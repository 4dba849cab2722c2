//! Taking text out of the messages that the ledger keeps.

use serde_json::Value;

use super::JobLedger;
use crate::Result;

/// The kinds of item that quote what files hold.
const KINDS: [&str; 3] = ["run", "held", "outbox"];
/// Their members that have a message, or several.
const MESSAGES: [&str; 4] = ["reason", "warnings", "error", "details"];
const ITEMS_PER_PAGE: usize = 1000;

/// Changes a message. It is also given the source file that the message is about, if that is known.
pub(crate) type Redact<'a> = &'a dyn Fn(&mut String, Option<&str>) -> Result<()>;

fn redact_within(
    value: &mut Value,
    is_message: bool,
    file: Option<&str>,
    redact: Redact,
) -> Result<()> {
    match value {
        Value::String(text) if is_message => redact(text, file),
        Value::Array(items) => {
            items.iter_mut().try_for_each(|it| redact_within(it, is_message, file, redact))
        }
        Value::Object(members) => {
            let file = members.get("file").and_then(Value::as_str).map(str::to_owned);
            members.iter_mut().try_for_each(|(name, member)| {
                redact_within(member, MESSAGES.contains(&name.as_str()), file.as_deref(), redact)
            })
        }
        _ => Ok(()),
    }
}

impl JobLedger {
    /// Puts every message through `redact`, and has the storage destroy what they were.
    pub(crate) async fn redact_messages(&self, redact: Redact<'_>) -> Result<()> {
        for kind in KINDS {
            let mut after = Some(None);
            while let Some(start) = after {
                let (items, next) = self.page::<Value>(kind, start, ITEMS_PER_PAGE).await?;
                after = next.map(Some);
                for (name, item) in items {
                    let mut outcome = Ok(());
                    let change = |found: Option<&Value>| {
                        let mut value = found?.clone();
                        outcome = redact_within(&mut value, false, None, redact);
                        (Some(&value) != found).then_some(value)
                    };
                    self.update(self.key(kind, &name), Some(item), change).await?;
                    outcome?;
                }
            }
        }
        self.port.purge().await
    }
}
