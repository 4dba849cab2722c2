//! `show`, `preview`, `schema`, `explain` and `verify`.

use std::{collections::HashMap, path::Path};

use lakemark_backends::{OneJob, Project, Setup};
use lakemark_core::{
    Deadline, Job, Result,
    inspect::{self, Column, Preview, Shown},
};
use serde_json::{Value, value::RawValue};

use super::{
    family::{Reach, Subject},
    well,
};
use crate::{
    context::{Context, one_job},
    terminal::{self, count, lines, table},
};

/// `--json` has the whole value.
const CELL_CHARS: usize = 60;

/// A value as a table shows it: text without its quotes, null as nothing, and not too long.
pub(super) fn cell(json: &str) -> String {
    let text = match serde_json::from_str::<Option<String>>(json) {
        Ok(text) => text.unwrap_or_default(),
        Err(_) => json.to_owned(),
    };
    let end = text.char_indices().nth(CELL_CHARS).map(|(end, _)| end);
    match end {
        Some(end) => format!("{}…", &text[..end]),
        None => text,
    }
}

fn rows(columns: &[Column], rows: &[Box<RawValue>]) -> String {
    let row = |row: &RawValue| {
        let values: HashMap<String, &RawValue> =
            serde_json::from_str(row.get()).unwrap_or_default();
        columns
            .iter()
            .map(|column| cell(values.get(&column.name).map_or("", |value| value.get())))
            .collect()
    };
    table(
        &columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>(),
        rows.iter().map(|one| row(one)),
    )
}

fn columns(columns: &[Column]) -> String {
    table(
        &["column", "type"],
        columns.iter().map(|column| vec![column.name.clone(), column.ty.clone()]),
    )
}

pub(super) async fn show(context: &Context, name: Option<String>, limit: usize) -> Result<bool> {
    let is_job = |name: &str| context.project().is_ok_and(|project| project.owner(name).is_ok());
    let is_location =
        |name: &&str| name.contains('/') || (Path::new(name).is_dir() && !is_job(name));
    let print = |shown: Shown| {
        well(context.answer(&shown, |shown| {
            format!(
                "{}\n{} in {}, version {}",
                rows(&shown.columns, &shown.rows),
                count(shown.count, "row"),
                count(shown.data_files as u64, "file"),
                shown.version
            )
        }))
    };
    if let Some(location) = name.as_deref().filter(is_location) {
        // An empty config gives the stores, which is all that a table without a job needs.
        let ports = Project::from_text("", "", Path::new(""), &context.bare_setup())?.ports;
        return print(inspect::show(&ports, &Project::locate_folder(location), limit).await?);
    }
    let show = async |job: &Job| print(job.show(limit).await?);
    Subject::named(context, name).await?.each(Reach::Known, show).await
}

/// A job with no options for the files in `folder`. Nothing is ever written to its target.
pub(super) fn bare_project(context: &Context, folder: &str) -> Result<Project> {
    let job = OneJob {
        source: folder.to_owned(),
        target: "s3://unused/preview/".to_owned(),
        ..OneJob::default()
    };
    Project::of_one_job(
        &job,
        &Setup { state: Some("dynamodb://unused".to_owned()), ..context.bare_setup() },
    )
}

pub(super) async fn preview(
    context: &Context,
    file: &str,
    job: Option<&str>,
    limit: usize,
) -> Result<bool> {
    let location = Project::locate(file);
    let preview = match job {
        Some(job) => {
            let (job, _) = context.project()?.job(job).await?.with_file(&location).await?;
            job.preview(&location, limit).await?
        }
        None => {
            let project = bare_project(context, &location[..=location.rfind('/').unwrap_or(0)])?;
            one_job(&project, None).await?.preview_alone(&location, limit).await?
        }
    };

    for warning in preview.description.notes.iter().chain(&preview.warnings) {
        tracing::warn!("{warning}");
    }
    if let Some(reason) = &preview.held {
        tracing::error!("a run would hold {location}: {reason}");
    }
    let options =
        detected(&preview).into_iter().map(|(option, value)| vec![option.to_owned(), value]);
    context.answer(&preview, |preview| {
        format!(
            "{}\n\n{}\n\n{}\n{}",
            table(&[], options),
            columns(&preview.columns),
            rows(&preview.columns, &preview.rows),
            count(preview.count, "row")
        )
    })?;
    Ok(preview.held.is_none())
}

/// Each thing that was detected: the name of the option that overrides it, and its value.
pub(super) fn detected(preview: &Preview) -> Vec<(&'static str, String)> {
    let description = serde_json::to_value(&preview.description).unwrap_or_default();
    let own = ["format", "compression", "encoding", "header", "row_element"]
        .map(|name| (name, &description[name]));
    let of_dialect = ["delimiter", "quote", "escape", "newline"]
        .map(|name| (name, &description["dialect"][name]));
    let is_known =
        |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());

    own.into_iter()
        .chain(of_dialect)
        .filter(|(_, value)| is_known(value))
        .map(|(name, value)| (name, value.to_string()))
        .collect()
}

pub(super) async fn schema(context: &Context, job: &Job) -> Result<bool> {
    let schema = job.schema().await?;
    let history = schema
        .history
        .iter()
        .map(|step| format!("{}  {}", terminal::time(Some(step.at)), step.change));
    well(context.answer_about(job, &schema, |schema| {
        format!("{}\n\n{}", columns(&schema.columns), lines(history))
    }))
}

pub(super) async fn explain(context: &Context, job: &str, key: &str) -> Result<()> {
    let (job, key) = &context.project()?.job(job).await?.with_file(key).await?;
    let explanation = job.explain(key).await?;
    let version = |version: &inspect::Version| {
        // `rewind` takes the id of a command too, but `runs` has no record of one.
        let is_by_hand = matches!(version.outcome.as_str(), "skipped" | "unloaded");
        let agent = if is_by_hand { "command" } else { "run" };
        let rows =
            if is_by_hand { String::new() } else { format!(": {}", count(version.rows, "row")) };
        format!(
            "  {}  {} by {agent} {}{rows}",
            terminal::time(Some(version.at)),
            version.outcome,
            version.run_id
        )
    };

    let inspect::Explanation { file, state, reason, .. } = &explanation;
    let says_more = *reason != format!("it was {state}");
    let reason = if says_more { format!(": {reason}") } else { String::new() };
    let mut words = vec![format!("{file} is {state}{reason}")];
    words.extend(explanation.versions.iter().map(version));
    if !explanation.in_source && !explanation.versions.is_empty() {
        words.push("  it is no longer in the source".to_owned());
    }
    context.answer_about(job, &explanation, |_| lines(words))
}

pub(super) async fn verify(context: &Context, job: &Job, compare: bool) -> Result<bool> {
    let found = job.verify(compare, &Deadline::new(None)).await?;
    let differences = found.differences.iter().map(|difference| {
        format!("{}: {}: {}", difference.kind.replace('_', " "), difference.file, difference.reason)
    });
    let verdict = match (found.ok, found.source_not_compared) {
        (true, None) => match found.database.as_ref().map_or(0, |database| database.in_flight) {
            0 => "source, ledger and table agree".to_owned(),
            keys => format!(
                "source, ledger and table agree, but for {} that the next run loads",
                count(keys, "key")
            ),
        },
        (true, Some(omission)) => format!("ledger and table agree, but {omission}"),
        (false, _) => count(found.differences.len() as u64, "difference"),
    };

    context.answer_about(job, &found, |found| {
        lines(differences.chain([format!(
            "{verdict}: {} in {}",
            count(found.rows, "row"),
            count(found.data_files as u64, "data file")
        )]))
    })?;
    Ok(found.ok)
}
