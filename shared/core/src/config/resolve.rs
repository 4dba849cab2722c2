//! A job's keys, gathered from where they may be written. From the weakest: `[defaults]`, its
//! preset, the job itself, and for a member of a family its entry in `overrides`.

use toml::{Table, Value};

use super::{JobFile, preset, relevance};

/// A log that nobody reads fills the database's disk, so a job that captures one always has a
/// trigger.
const LOG_SCHEDULE: &str = "every 5m";
pub(super) const TRIGGER_KEYS: [&str; 3] = ["schedule", "continuous", "on_update"];

pub(super) struct Resolved {
    /// With the defaults that apply to it, and without its preset's options.
    pub(super) keys: Table,
    pub(super) written: JobFile,
    /// With its preset's options too.
    pub(super) whole: JobFile,
}

/// `lower` with the keys of `upper`. Where both have a table, such as `columns`, it gets the
/// entries of both.
pub(super) fn layered(lower: &Table, upper: &Table) -> Table {
    let mut keys = upper.clone();
    for (key, value) in lower {
        match (keys.get_mut(key), value) {
            (Some(Value::Table(own)), Value::Table(entries)) => {
                *own = entries.clone().into_iter().chain(own.clone()).collect();
            }
            (Some(_), _) => {}
            (None, _) => drop(keys.insert(key.clone(), value.clone())),
        }
    }
    keys
}

impl Resolved {
    pub(super) fn of(defaults: &Table, own: &Table) -> Result<Self, toml::de::Error> {
        let mut defaults = defaults.clone();
        let names_rows = ["table", "tables", "query"].iter().any(|key| own.contains_key(*key));
        if own.contains_key("sql") && !names_rows {
            defaults.remove("source");
        }
        // Without one default, another may no longer apply.
        loop {
            let resolved = Self::of_keys(layered(&defaults, own), own)?;
            let count = defaults.len();
            for key in relevance::inapplicable(&resolved.whole) {
                defaults.remove(key);
            }
            if defaults.len() == count {
                return Ok(resolved);
            }
        }
    }

    fn of_keys(mut keys: Table, own: &Table) -> Result<Self, toml::de::Error> {
        let first: JobFile = keys.clone().try_into()?;
        if first.captures_log() {
            keys.entry("write_mode").or_insert("upsert".into());
            if first.schedule.is_none() && !first.continuous && first.on_update.is_none() {
                keys.insert("schedule".to_owned(), LOG_SCHEDULE.into());
            }
        }
        let options = first.preset.and_then(|preset| preset.options());
        let options: Option<Table> = options.map(str::parse).transpose()?;
        if let Some(options) = &options {
            keys.retain(|key, _| own.contains_key(key) || !preset::decides(options, key));
        }

        let written: JobFile = keys.clone().try_into()?;
        let whole = options.map_or(keys.clone(), |options| preset::apply(options, &keys, &written));
        Ok(Self { keys, written, whole: whole.try_into()? })
    }
}
