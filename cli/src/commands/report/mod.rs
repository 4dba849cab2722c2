//! `report`: one HTML page that needs nothing else, not even a script.

mod chart;
mod graph;

use std::{collections::BTreeMap, path::Path};

use chart::{bars, timeline};
use chrono::TimeDelta;
use lakemark_core::{
    Error, Job, Outcome, Result, Run,
    inspect::{HeldList, SchemaReport, Status},
    ports::Time,
};
use serde_json::json;

use super::{history::duration, overview::Overview};
use crate::{
    context::Context,
    terminal::{age, bytes, count, lines, name, printable, time},
};

const RUNS_CHARTED: usize = 2000;
const RUNS_LISTED: usize = 10;
const MAX_PERIODS: i64 = 72;
const DAY: i64 = 86_400;
/// The seconds that one bar may stand for.
const ROUND_PERIODS: [i64; 9] = [1, 10, 60, 300, 900, 3600, 6 * 3600, DAY, 7 * DAY];
const LONGEST_PERIOD: i64 = 30 * DAY;
/// The size that each class is below, and its label.
const SIZE_CLASSES: [(u64, &str); 6] = [
    (10_000, "< 10 kB"),
    (100_000, "< 100 kB"),
    (1_000_000, "< 1 MB"),
    (10_000_000, "< 10 MB"),
    (64_000_000, "< 64 MB"),
    (u64::MAX, "larger"),
];

/// What the page shows of one job.
struct Facts {
    status: Status,
    triggers: Vec<String>,
    /// The latest first.
    runs: Vec<Run>,
    /// Of the table's data files.
    sizes: Vec<u64>,
    schema: SchemaReport,
    /// For a family: the panel that lists its tables, as HTML.
    family: Option<String>,
    /// On its replication slot.
    notes: Vec<String>,
}

/// Text as HTML, in an element or in a quoted attribute.
fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

/// Each cell is text. With no rows, `otherwise` stands in the table's place.
fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    otherwise: &str,
) -> String {
    let rows: String = rows
        .into_iter()
        .map(|row| {
            format!("<tr>{}</tr>", row.map(|cell| format!("<td>{}</td>", escape(&cell))).concat())
        })
        .collect();
    if rows.is_empty() {
        format!("<p class=none>{otherwise}</p>")
    } else {
        format!(
            "<table><tr>{}</tr>{rows}</table>",
            header.map(|name| format!("<th>{name}</th>")).concat()
        )
    }
}

fn panel(class: &str, title: &str, html: &str) -> String {
    format!("<div class=\"panel {class}\"><h3>{title}</h3>{html}</div>")
}

pub(super) async fn report(context: &Context, job: Option<&str>, output: &Path) -> Result<()> {
    let project = context.project()?;
    let now = project.ports.clock.now();
    let (mut selected, mut jobs) = (Vec::new(), Vec::new());
    for job in project.select(job).await? {
        let overview = Overview::of(job, HeldList::All).await?;
        let own = Facts::gather(&overview.job, overview.total()).await?;
        jobs.push(Facts {
            family: family_panel(&overview, now),
            notes: overview.slot_notes(),
            ..own
        });
        selected.push(overview.job.clone());
        for (member, status) in overview.notable() {
            jobs.push(Facts::gather(member, status.clone()).await?);
            selected.push(member.clone());
        }
    }
    let settings: Vec<_> = selected.iter().map(Job::settings).collect();
    let page = page(&jobs, &graph::graph(&settings, &jobs, now), now);
    std::fs::write(output, page).map_err(|cause| {
        Error::blocked(format!(
            "cannot write {}: {cause}. Name another file with --output",
            output.display()
        ))
    })?;
    context.answer(&json!({"report": output}), |_| lines([format!("wrote {}", output.display())]))
}

fn page(jobs: &[Facts], graph: &str, now: Time) -> String {
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8>\
         <meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>Lakemark report</title><style>{}</style>\
         <header><h1>Lakemark report</h1><p>{}</p></header><nav>{}</nav>{graph}{}</html>\n",
        include_str!("style.css"),
        time(Some(now)),
        jobs.iter().map(|job| job.card(now)).collect::<String>(),
        jobs.iter().map(|job| job.section(now)).collect::<String>(),
    )
}

/// A line for each member. Those that need attention are first, and the rest are folded away.
fn family_panel(overview: &Overview, now: Time) -> Option<String> {
    let list = |members: &[(Job, Status)], otherwise| {
        let row = |(_, status): &(Job, Status)| {
            let health = health(status).1.to_owned();
            [status.job.clone(), health, age(status.loaded_at, now), status.held_count.to_string()]
        };
        table(["Table", "State", "Last rows", "Held files"], members.iter().map(row), otherwise)
    };
    let (notable, rest) = overview.members.split_at(overview.notable().len());
    let mut html = list(notable, "No table needs attention.");
    if !rest.is_empty() {
        let others = count(rest.len() as u64, "other table");
        html += &format!("<details><summary>{others}</summary>{}</details>", list(rest, ""));
    }
    let title = format!("Tables ({})", overview.members.len());
    overview.job.settings().is_family().then(|| panel("wide", &title, &html))
}

/// A class, and the words for it.
fn health(status: &Status) -> (&'static str, &'static str) {
    match status.last_run.as_ref() {
        _ if status.suspended => ("idle", "suspended"),
        Some(run) if run.error.is_some() || run.outcome == Outcome::TimedOut => ("bad", "failing"),
        _ if status.held_count > 0 => ("warn", "files held"),
        _ if status.stale => ("warn", "stale"),
        Some(_) => ("good", "healthy"),
        None => ("idle", "never ran"),
    }
}

fn run_row(run: &Run) -> [String; 7] {
    let problem = match (&run.error, run.tally.failures.first()) {
        (Some(error), _) => error.clone(),
        (None, Some(failure)) => format!("{} is held", failure.file),
        (None, None) => String::new(),
    };
    [
        time(run.started_at),
        name(&run.trigger),
        name(&run.outcome),
        duration(run),
        run.tally.files.ingested.to_string(),
        run.tally.rows.written.to_string(),
        problem,
    ]
}

impl Facts {
    async fn gather(job: &Job, status: Status) -> Result<Self> {
        let (runs, sizes, schema) =
            futures::try_join!(job.runs(RUNS_CHARTED), job.file_sizes(), job.schema())?;
        Ok(Self {
            status,
            triggers: job.triggers(),
            runs,
            sizes,
            schema,
            family: None,
            notes: Vec::new(),
        })
    }

    /// The job's summary at the top of the page, which links to its section.
    fn card(&self, now: Time) -> String {
        let (class, words) = health(&self.status);
        let job = escape(&self.status.job);
        let size = match self.family {
            Some(_) => "a family of tables".to_owned(),
            None => format!(
                "{} in {}",
                bytes(self.sizes.iter().sum()),
                count(self.sizes.len() as u64, "file")
            ),
        };
        format!(
            "<a class=card href=\"#{job}\"><b>{job}</b><span class=\"badge \
             {class}\">{words}</span><p>Last rows: {}</p><p>{size}</p></a>",
            age(self.status.loaded_at, now)
        )
    }

    fn section(&self, now: Time) -> String {
        let rows_written = self.over_time(|run| run.tally.rows.written);
        let bytes_read = self.over_time(|run| run.tally.bytes);
        let runs = panel("wide", &format!("Runs ({})", self.runs.len()), &timeline(&self.runs));
        let latest = panel("wide", "Latest runs", &self.latest_runs());
        let panels = match &self.family {
            Some(tables) => vec![tables.clone(), runs, latest],
            None => vec![
                runs,
                panel("", "Rows written", &bars(&rows_written, |rows| count(rows, "row"))),
                panel("", "Bytes read", &bars(&bytes_read, bytes)),
                panel(
                    "",
                    "Data files by size",
                    &bars(&self.by_size(), |files| count(files, "file")),
                ),
                panel("wide", "Held files", &self.held_files(now)),
                panel("", "Rescued values", &self.rescued_values()),
                panel("double", "Schema history", &self.schema_history()),
                self.rules(),
                latest,
            ],
        };

        let job = escape(&self.status.job);
        format!(
            "<section id=\"{job}\"><h2>{job}</h2><p>{}</p><div class=grid>{}</div></section>",
            escape(&self.about()),
            panels.concat()
        )
    }

    /// What starts the job, and what it is doing.
    fn about(&self) -> String {
        let status = &self.status;
        let mut parts = self.triggers.clone();
        if status.next_run.is_some() {
            parts.push(format!("next run {}", time(status.next_run)));
        }
        parts.push(format!("{} running, {} queued", status.running.len(), status.queued.len()));
        parts.extend(self.notes.clone());
        parts.join(" · ")
    }

    /// The label of each size class, and how many data files are in it.
    fn by_size(&self) -> Vec<(String, u64)> {
        let mut counts: Vec<(String, u64)> =
            SIZE_CLASSES.iter().map(|(_, label)| ((*label).to_owned(), 0)).collect();
        for size in &self.sizes {
            if let Some(class) = SIZE_CLASSES.iter().position(|(limit, _)| size < limit) {
                let (_, files) = &mut counts[class];
                *files += 1;
            }
        }
        counts
    }

    fn held_files(&self, now: Time) -> String {
        let rows = self
            .status
            .held
            .iter()
            .map(|held| [held.file.clone(), age(Some(held.since), now), held.reason.clone()]);
        table(["File", "Since", "Reason"], rows, "No file is held.")
    }

    fn rescued_values(&self) -> String {
        let mut by_column = BTreeMap::<&String, u64>::new();
        for (column, values) in self.runs.iter().flat_map(|run| &run.tally.rescued) {
            *by_column.entry(column).or_default() += values;
        }
        let rows =
            by_column.into_iter().map(|(column, values)| [column.clone(), values.to_string()]);
        table(["Column", "Values"], rows, "These runs rescued nothing.")
    }

    /// The rows that broke each rule in these runs.
    fn broken_rules(&self) -> BTreeMap<&String, u64> {
        let mut by_rule = BTreeMap::new();
        for (rule, rows) in self.runs.iter().flat_map(|run| &run.tally.expectations) {
            *by_rule.entry(rule).or_default() += rows;
        }
        by_rule
    }

    /// Nothing for a job that has none.
    fn rules(&self) -> String {
        let broken = self.broken_rules();
        let rows = broken.iter().map(|(rule, rows)| [(*rule).clone(), rows.to_string()]);
        let rules = table(["Rule", "Rows that broke it"], rows, "");
        if broken.is_empty() { String::new() } else { panel("wide", "Rules", &rules) }
    }

    fn schema_history(&self) -> String {
        let rows =
            self.schema.history.iter().rev().map(|step| [time(Some(step.at)), step.change.clone()]);
        table(["When", "Change"], rows, "There is no schema yet.")
    }

    fn latest_runs(&self) -> String {
        table(
            ["Started", "Trigger", "Outcome", "Took", "Files", "Rows", "Error"],
            self.runs.iter().take(RUNS_LISTED).map(run_row),
            "There are no runs yet.",
        )
    }

    /// Sums over equal periods from the first run to the last, each with its start.
    fn over_time(&self, value: impl Fn(&Run) -> u64) -> Vec<(String, u64)> {
        let (Some(latest), Some(earliest)) = (self.runs.first(), self.runs.last()) else {
            return Vec::new();
        };
        let first = earliest.requested_at;
        let last = latest.requested_at;

        let seconds = ROUND_PERIODS
            .into_iter()
            .find(|seconds| (last - first).num_seconds() / seconds < MAX_PERIODS)
            .unwrap_or(LONGEST_PERIOD);
        let period = TimeDelta::seconds(seconds);
        let first = Time::from_timestamp(first.timestamp() / seconds * seconds, 0).unwrap_or(first);

        let sum = |start: Time| {
            self.runs
                .iter()
                .filter(|run| (start..start + period).contains(&run.requested_at))
                .map(&value)
                .sum()
        };
        (0..)
            .map(|index| first + period * index)
            .take_while(|start| *start <= last)
            .map(|start| (chart::label(start), sum(start)))
            .collect()
    }
}
