//! A query that someone asks, over the tables of any jobs.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use futures::{StreamExt, stream::BoxStream};
use lakemark_formats::{Type, Tz, in_table_types};

use crate::{
    Error, Job, Result,
    config::job_named,
    model::{
        Column,
        sql::{Environment, Query},
    },
    ports::Ports,
};

/// What comes before a job's name, for the rows that its rules have set aside.
pub const QUARANTINE: &str = "quarantine.";

/// The result of a query, in the types that a table could hold.
pub struct Answer {
    /// No two have the same name.
    pub columns: Vec<Column>,
    pub rows: BoxStream<'static, Result<RecordBatch>>,
}

/// Runs `query` on the latest version of each table that it names.
pub async fn ask(
    jobs: &[Job],
    ports: &Ports,
    query: &dyn Query,
    memory_bytes: usize,
) -> Result<Answer> {
    let mut jobs = jobs.to_vec();
    for family in jobs.clone() {
        let prefix = format!("{}.", family.name().to_lowercase());
        if query.tables().iter().any(|name| name.to_lowercase().contains(&prefix)) {
            jobs.extend(family.members().await?);
        }
    }
    let named = |name: &str| {
        let name = job_named(name, jobs.iter().map(Job::name))?;
        jobs.iter().find(|job| job.name() == name).ok_or_else(String::new)
    };
    let (mut tables, mut zones) = (Vec::new(), Vec::new());
    for name in query.tables() {
        let (job, table) = match (named(name), name.strip_prefix(QUARANTINE)) {
            (Err(_), Some(job)) => {
                let job = named(job).map_err(Error::config)?;
                (job, job.quarantined(name).await?)
            }
            (job, _) => {
                let job = job.map_err(Error::config)?;
                (job, job.relation(query).await?)
            }
        };
        tables.push(table);
        zones.push(job.settings().read.time_zone);
    }

    zones.dedup();
    let zone = if let [only] = zones[..] { only } else { Tz::UTC };
    let environment = Environment {
        zone,
        now: ports.clock.now(),
        memory_bytes,
        threads: ports.compute.parallelism(),
    };
    let planned =
        query.for_tables(&tables, environment).map_err(|error| Error::config(error.to_string()))?;

    let empty = in_table_types(&RecordBatch::new_empty(planned.schema()))?;
    let mut taken = BTreeSet::new();
    let columns = empty.schema_ref().fields().iter().map(|field| {
        let suffixed = (2..).map(|number| format!("{}_{number}", field.name()));
        let name = [field.name().clone()]
            .into_iter()
            .chain(suffixed)
            .find(|name| taken.insert(name.clone()));
        Column { name: name.unwrap_or_default(), ty: Type::of_arrow(field.data_type()).to_string() }
    });
    // A reader's remedy is meant for a source file.
    let fit = |rows| in_table_types(&rows).map_err(|bad| Error::content(bad.cause()));
    let rows = planned.run().map(move |rows| fit(rows?)).boxed();
    Ok(Answer { columns: columns.collect(), rows })
}
