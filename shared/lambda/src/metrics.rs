//! CloudWatch metrics, as one line of the embedded metric format per invocation.

use std::{cell::RefCell, collections::BTreeMap, io::Write};

use lakemark_backends::variable;
use lakemark_core::{Outcome, Worked, ports::Time};
use serde_json::json;

/// The log that a database keeps for a replication slot.
pub(crate) const WAL_HELD: &str = "WalHeldBytes";

#[derive(Default)]
pub(crate) struct Metrics(RefCell<BTreeMap<&'static str, u64>>);

impl Metrics {
    pub(crate) fn add(&self, name: &'static str, count: u64) {
        *self.0.borrow_mut().entry(name).or_default() += count;
    }

    /// For a metric that is the greatest of its values.
    pub(crate) fn raise(&self, name: &'static str, value: u64) {
        let mut values = self.0.borrow_mut();
        let greatest = values.entry(name).or_default();
        *greatest = value.max(*greatest);
    }

    /// Each metric that has a value is billed by the hour, so zeros are left out.
    fn add_some(&self, name: &'static str, count: u64) {
        if count > 0 {
            self.add(name, count);
        }
    }

    pub(crate) fn count_failures(&self, count: u64) {
        self.add_some("Failures", count);
    }

    pub(crate) fn count(&self, worked: &Worked) {
        self.add_some("FilesLoaded", worked.tally.files.ingested);
        self.add_some("RowsWritten", worked.tally.rows.written);
        self.add_some("RowsRescued", worked.tally.rows.rescued);
        self.add_some("RowsQuarantined", worked.tally.quarantined);
        self.add_some("RulesBroken", worked.tally.expectations.values().sum());
        let outcome = worked.run.as_ref().map(|run| run.outcome);
        let has_failed = matches!(outcome, Some(Outcome::Failed | Outcome::TimedOut));
        self.count_failures(u64::from(has_failed) + worked.dead_runs);
    }

    pub(crate) fn emit(&self, now: Time) {
        let values = self.0.take();
        let Some(stack) = variable("LAKEMARK_STACK") else { return };
        if values.is_empty() {
            return;
        }

        let unit = |name| if name == WAL_HELD { "Bytes" } else { "Count" };
        let metrics: Vec<_> =
            values.keys().map(|name| json!({"Name": name, "Unit": unit(*name)})).collect();
        let directive =
            json!({"Namespace": "Lakemark", "Dimensions": [["Stack"]], "Metrics": metrics});
        let mut line = json!({
            "_aws": {"Timestamp": now.timestamp_millis(), "CloudWatchMetrics": [directive]},
            "Stack": stack,
        });
        for (name, value) in values {
            line[name] = value.into();
        }
        // CloudWatch takes only a bare line, which the logger would wrap.
        if let Err(error) = writeln!(std::io::stdout(), "{line}") {
            tracing::warn!("metrics could not be written: {error}");
        }
    }
}
