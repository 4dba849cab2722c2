//! Presets that are data: each is a job's options in `presets/`, which the job's own override.

use lakemark_formats::same_name;
use toml::{Table, Value};

use super::{JobFile, file::Preset};

/// Not an option: see [`known_presets`].
const KNOWN_BY: &str = "known_by";

const ALL: [(Preset, &str, &str); 7] = [
    (Preset::Cloudtrail, "cloudtrail", include_str!("presets/cloudtrail.toml")),
    (Preset::CloudwatchLogs, "cloudwatch_logs", include_str!("presets/cloudwatch_logs.toml")),
    (Preset::VpcFlow, "vpc_flow", include_str!("presets/vpc_flow.toml")),
    (Preset::Alb, "alb", include_str!("presets/alb.toml")),
    (Preset::Cloudfront, "cloudfront", include_str!("presets/cloudfront.toml")),
    (Preset::S3Access, "s3_access", include_str!("presets/s3_access.toml")),
    (Preset::CostAndUsage, "cost_and_usage", include_str!("presets/cost_and_usage.toml")),
];

/// Each preset's name, and some columns. Its files have a value in one of those, and others do not.
pub fn known_presets() -> impl Iterator<Item = (&'static str, Vec<String>)> {
    ALL.into_iter().filter_map(|(_, name, text)| {
        Some((name, text.parse::<Table>().ok()?.remove(KNOWN_BY)?.try_into().ok()?))
    })
}

impl Preset {
    /// `None` for the two that need code.
    pub(super) fn options(self) -> Option<&'static str> {
        ALL.iter().find(|(preset, ..)| *preset == self).map(|(.., text)| *text)
    }
}

/// Whether a preset with these `options` has a value for `key` that a job's would replace, and not
/// add to.
pub(super) fn decides(options: &Table, key: &str) -> bool {
    options.contains_key(key) && !["columns", "exclude", "filter"].contains(&key)
}

/// A job's `keys`, which read as `written`, on top of its preset's options.
pub(super) fn apply(mut job: Table, keys: &Table, written: &JobFile) -> Table {
    job.remove(KNOWN_BY);
    if let Some(Value::Table(columns)) = job.get_mut("columns") {
        columns.retain(|column, _| is_left_to_preset(column, written));
    }
    // The preset's partitions go with its column of dates.
    match written.path_date.as_deref() {
        Some("") => drop(job.remove("partition_by")),
        Some(column) => drop(job.insert("partition_by".to_owned(), vec![column].into())),
        None => {}
    }

    for (key, own) in keys {
        match (key.as_str(), job.get_mut(key), own.clone()) {
            ("columns", Some(Value::Table(all)), Value::Table(own)) => all.extend(own),
            ("exclude", Some(Value::Array(all)), Value::Array(own)) if !own.is_empty() => {
                all.extend(own)
            }
            ("filter", Some(Value::String(both)), Value::String(own)) => {
                *both = format!("({both}) and ({own}\n)")
            }
            (.., own) => drop(job.insert(key.clone(), own)),
        }
    }
    job
}

/// A declared column is kept whatever `select` says, so the preset declares only what is wanted.
fn is_left_to_preset(column: &str, job: &JobFile) -> bool {
    let new_name = job.rename.iter().find(|(old, _)| same_name(old, column)).map(|(_, new)| new);
    let is_it =
        |name: &String| same_name(name, column) || new_name.is_some_and(|new| same_name(new, name));
    let has_it = |name: &String| is_it(name) || lakemark_formats::is_at_or_below(column, name);
    (job.select.is_empty() || job.select.iter().any(has_it))
        && !job.drop.iter().any(has_it)
        && !job.columns.keys().chain(&job.hash).any(is_it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_preset_is_a_job_that_can_be_recognised() {
        for (preset, name, options) in ALL {
            let keys = Table::from_iter([("preset".to_owned(), name.into())]);
            let job = apply(options.parse().unwrap(), &keys, &JobFile::default());
            let job: JobFile = job.try_into().unwrap();
            assert_eq!(job.preset, Some(preset));
        }
        assert_eq!(known_presets().count(), ALL.len());
    }
}
