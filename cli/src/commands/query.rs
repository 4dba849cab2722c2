//! `sql` and `quarantine`.

use std::io::{BufWriter, ErrorKind, Write};

use futures::TryStreamExt;
use lakemark_backends::{DataFusion, Project};
use lakemark_core::{
    Error, Job, Request, Result, Run,
    arrow::array::{Array, ArrayRef},
    config::Size,
    inspect::Column,
    ports::sql::Engine,
    query::{Answer, QUARANTINE, ask},
    render,
};

use super::{
    family::{Reach, Subject},
    look::cell,
    run::{run_here, verdict},
    well,
};
use crate::{
    args,
    context::Context,
    terminal::{self, count, table},
};

/// A table is laid out in memory, and nobody reads more.
const ROWS_IN_TABLE: usize = 1000;

pub(super) async fn sql(context: &Context, query: &str, output: args::Rows) -> Result<()> {
    answer(context, &context.project()?, query, output).await
}

/// For a family, lists only how many rows each rule has set aside.
pub(super) async fn quarantine(
    subject: &Subject<'_>,
    replay: bool,
    output: args::Rows,
) -> Result<bool> {
    let Subject { context, project, job } = subject;
    let has_rules = |job: &Job| job.settings().rule_names().next().is_some();
    if replay {
        let replay = async |table: &Job| {
            if job.settings().is_family() && !has_rules(table) {
                return Ok(true);
            }
            let request = Request { replays_quarantine: true, ..Request::default() };
            let run = run_here(context, table, request).await?;
            context.answer(&run, Run::summary)?;
            verdict(run)
        };
        return subject.each(Reach::Known, replay).await;
    }

    // A job's name has no double quote in it.
    let from = |job: &Job| format!("from \"{QUARANTINE}{}\"", job.name());
    let query = if job.settings().is_family() {
        let count = |job: &Job| {
            let name = job.name().replace('\'', "''");
            format!(
                "select '{name}' as job, _rule, count(*) as \"rows\" {} group by _rule",
                from(job)
            )
        };
        let counts: Vec<_> =
            job.members().await?.iter().filter(|it| has_rules(it)).map(count).collect();
        if counts.is_empty() {
            return Err(Error::config(format!(
                "no table of the family {:?} has rules",
                job.name()
            )));
        }
        format!("{} order by 1, 2", counts.join(" union all "))
    } else {
        let columns = "_rule, _source_file, * except (_rule, _source_file, _batch, _ingested_at)";
        format!("select {columns} {}", from(job))
    };
    well(answer(context, project, &query, output).await)
}

async fn answer(
    context: &Context,
    project: &Project,
    query: &str,
    output: args::Rows,
) -> Result<()> {
    let Size(memory) = output.memory;
    let query = DataFusion.query(query).map_err(|error| Error::config(error.to_string()))?;
    let answer = ask(&project.jobs, &project.ports, query.as_ref(), memory as usize).await?;
    match (context.global.json, output.csv) {
        (true, true) => Err(Error::config("give --json or --csv, not both")),
        (true, false) => stream(answer, &Json).await,
        (false, true) => stream(answer, &Csv).await,
        (false, false) => print_table(answer).await,
    }
}

fn json_of(values: &ArrayRef, row: usize) -> String {
    let mut json = String::new();
    render::json(values, row, &mut json);
    json
}

async fn print_table(mut answer: Answer) -> Result<()> {
    let mut rows = Vec::new();
    let mut is_cut = false;
    while !is_cut && let Some(batch) = answer.rows.try_next().await? {
        let room = ROWS_IN_TABLE - rows.len();
        is_cut = batch.num_rows() > room;
        let cells =
            |row| batch.columns().iter().map(|values| cell(&json_of(values, row))).collect();
        rows.extend((0..batch.num_rows().min(room)).map(cells));
    }
    let total = count(rows.len() as u64, "row");
    let total =
        if is_cut { format!("the first {total}; --csv and --json give all") } else { total };
    let names: Vec<_> = answer.columns.iter().map(|column| column.name.as_str()).collect();
    terminal::print(&format!("{}\n{total}", table(&names, rows)))
}

/// A form in which rows can be printed as they come.
trait Format {
    fn head(&self, columns: &[Column]) -> Result<String>;

    /// `earlier` is the number of rows before it.
    fn row(&self, columns: &[Column], values: &[ArrayRef], row: usize, earlier: u64) -> String;

    fn foot(&self, rows: u64) -> String;
}

struct Json;

impl Format for Json {
    fn head(&self, columns: &[Column]) -> Result<String> {
        Ok(format!("{{\"columns\":{},\"rows\":[", terminal::json(&columns)?))
    }

    fn row(&self, columns: &[Column], values: &[ArrayRef], row: usize, earlier: u64) -> String {
        let member = |(column, values): (&Column, _)| {
            format!("{}:{}", serde_json::Value::from(column.name.as_str()), json_of(values, row))
        };
        let members: Vec<_> = columns.iter().zip(values).map(member).collect();
        let comma = if earlier == 0 { "" } else { "," };
        terminal::safe_json(&format!("{comma}{{{}}}", members.join(",")))
    }

    fn foot(&self, rows: u64) -> String {
        format!("],\"count\":{rows}}}\n")
    }
}

/// Null is an empty cell, and empty text is `""`.
struct Csv;

impl Csv {
    fn line(cells: impl Iterator<Item = Option<String>>) -> String {
        let cell = |text: String| match text.is_empty() || text.contains([',', '"', '\n', '\r']) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text,
        };
        cells.map(|text| text.map(cell).unwrap_or_default()).collect::<Vec<_>>().join(",") + "\n"
    }
}

impl Format for Csv {
    fn head(&self, columns: &[Column]) -> Result<String> {
        Ok(Self::line(columns.iter().map(|column| Some(column.name.clone()))))
    }

    fn row(&self, _: &[Column], values: &[ArrayRef], row: usize, _: u64) -> String {
        let is_valid = |values: &ArrayRef| !values.data_type().is_null() && values.is_valid(row);
        Self::line(values.iter().map(|values| is_valid(values).then(|| render::text(values, row))))
    }

    fn foot(&self, _: u64) -> String {
        String::new()
    }
}

/// Prints nothing if the query fails before its first row.
async fn stream(Answer { columns, mut rows }: Answer, format: &dyn Format) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout());
    let mut next = rows.try_next().await?;
    let mut written = out.write_all(format.head(&columns)?.as_bytes());
    let mut total = 0;
    while written.is_ok()
        && let Some(batch) = next
    {
        written = (0..batch.num_rows()).try_for_each(|row| {
            total += 1;
            out.write_all(format.row(&columns, batch.columns(), row, total - 1).as_bytes())
        });
        next = rows.try_next().await?;
    }
    match written
        .and_then(|()| out.write_all(format.foot(total).as_bytes()))
        .and_then(|()| out.flush())
    {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(Error::blocked(format!("cannot write the result: {cause}")))
        }
        _ => Ok(()),
    }
}
