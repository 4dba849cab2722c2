//! The commands by which a table outlives its first design, and its ledger.

use std::collections::BTreeMap;

use lakemark_core::{
    Alteration, Altered, ChangedColumn, ColumnChange, Deadline, Erased, ErasedTable, Error,
    FileRows, Job, Recovered, ReloadRequest, Reloaded, Repartitioned, Result, Run,
};

use super::{
    consent::{Tense, with_consent},
    family::{Reach, Subject},
    run::{run_here, verdict},
    well,
};
use crate::{
    args::{self, Consent},
    context::Context,
    terminal::{count, lines, with_progress},
};

pub(super) fn parse_changes(written: &args::ColumnChanges) -> Result<Vec<ColumnChange>> {
    let misspelt = |form: &str| Error::config(format!("write {form}"));
    let retypes = written.retype.iter().map(|text| {
        let (path, ty) = text
            .rsplit_once('=')
            .ok_or_else(|| misspelt("--retype as COLUMN=TYPE, such as cost=double"))?;
        Ok(ColumnChange::retype(path, ty.parse().map_err(Error::config)?))
    });
    let renames = written.rename.iter().map(|text| {
        let (path, name) = text
            .rsplit_once('=')
            .ok_or_else(|| misspelt("--rename as COLUMN=NAME, such as mail=email"))?;
        Ok(ColumnChange { path: path.to_owned(), alteration: Alteration::Rename(name.to_owned()) })
    });
    let drops = written
        .drop
        .iter()
        .map(|path| Ok(ColumnChange { path: path.clone(), alteration: Alteration::Drop }));
    retypes.chain(renames).chain(drops).collect()
}

/// A job that reads the table knows its columns by their names so far.
pub(super) fn warn_of_readers(subject: &Subject<'_>, changes: &[ColumnChange]) {
    if changes.iter().all(|change| matches!(change.alteration, Alteration::Retype(_))) {
        return;
    }
    for reader in
        subject.project.jobs.iter().filter(|it| it.settings().reads(subject.job.settings()))
    {
        tracing::warn!(
            "job {0:?} reads this table, and may stop until you change its `rename` or its query, or \
             make the same change with `lakemark schema {0}`",
            reader.name()
        );
    }
}

pub(super) async fn alter(
    context: &Context,
    job: &Job,
    changes: &[ColumnChange],
    consent: Consent,
) -> Result<bool> {
    let act = async |dry_run, deadline: &Deadline| {
        with_progress(job.progress(), job.alter(changes, dry_run, deadline)).await
    };
    let answer = with_consent(context, consent, act, describe_changes).await?;
    let retry =
        if answer.dry_run { None } else { retry_held(context, job, &answer.outcome.held).await? };
    let words =
        lines([answer.words(describe_changes)].into_iter().chain(retry.iter().map(Run::summary)));
    let mut value = serde_json::to_value(&answer).map_err(Error::bug)?;
    value["retry"] = serde_json::to_value(&retry).map_err(Error::bug)?;
    context.answer_about(job, &value, |_| words)?;
    retry.map_or(Ok(true), verdict)
}

fn describe_changes(done: &Altered, tense: Tense) -> String {
    let changes =
        done.changes.iter().map(|ChangedColumn { column, change, from, to }| match *change {
            "rename" => format!("{} {column} to {to}", tense.verb("renamed", "rename")),
            "drop" => format!("{} {column}", tense.verb("dropped", "drop")),
            _ => format!("{} {column} from {from} to {to}", tense.verb("changed", "change")),
        });
    format!(
        "{} in {}: {} back from _rescued, {} into it, {} to retry",
        changes.collect::<Vec<_>>().join(", "),
        count(done.rows, "row"),
        count(done.restored, "value"),
        done.rescued,
        count(done.held.len() as u64, "held file")
    )
}

/// Loads the files that were held for a column as it was. `None` if there are none.
async fn retry_held(context: &Context, job: &Job, held: &[String]) -> Result<Option<Run>> {
    // Given no keys, `release` would take every held file.
    if held.is_empty() {
        return Ok(None);
    }
    let Some(request) = job.release(held).await? else { return Ok(None) };
    run_here(context, job, request).await.map(Some)
}

pub(super) async fn repartition(context: &Context, job: &Job, consent: Consent) -> Result<bool> {
    let describe = |done: &Repartitioned, tense: Tense| match done.rewrites {
        false => format!(
            "{} the table as it is, partitioned by {:?}",
            tense.verb("left", "leave"),
            done.to
        ),
        true => format!(
            "{} {} from `partition_by = {:?}` to `partition_by = {:?}`, which makes {}",
            tense.verb("moved", "move"),
            count(done.rows, "row"),
            done.from,
            done.to,
            count(done.partitions as u64, "partition")
        ),
    };
    let act = async |dry_run, deadline: &Deadline| {
        let done = with_progress(job.progress(), job.repartition(dry_run, deadline)).await?;
        if done.rescued > 0 {
            tracing::warn!(
                "in {}, a value can name no folder, so it is null and kept in _rescued",
                count(done.rescued, "row")
            );
        }
        for column in &done.unfilled {
            tracing::warn!(
                "if {column:?} was a part of a date, new rows have null there. Drop it with \
                 `lakemark schema {} --drop {column}`",
                job.name()
            );
        }
        Ok(done)
    };
    let answer = with_consent(context, consent, act, describe).await?;
    well(context.answer_about(job, &answer, |answer| lines([answer.words(describe)])))
}

pub(super) async fn reload(context: &Context, args: args::Reload) -> Result<bool> {
    let subject = Subject::named(context, args.job.job).await?;
    let mut by_job = BTreeMap::<_, Vec<_>>::new();
    for key in &args.keys {
        let (job, key) = subject.job.with_file(key).await?;
        by_job.entry(job.name().to_owned()).or_default().push(key);
    }
    let (since, until) = (args.since.map(|time| time.0), args.until.map(|time| time.0));
    let reload = async |job: &Job, consent| {
        let keys = by_job.get(job.name()).cloned().unwrap_or_default();
        if keys.is_empty() && !args.keys.is_empty() {
            return Ok(true);
        }
        let request = ReloadRequest {
            keys,
            prefix: args.prefix.clone(),
            since,
            until,
            outdated: args.outdated,
        };
        reload_one(context, job, &request, consent).await
    };
    subject.each_with(Reach::Known, args.consent, reload).await
}

async fn reload_one(
    context: &Context,
    job: &Job,
    request: &ReloadRequest,
    consent: Consent,
) -> Result<bool> {
    let describe = |done: &Reloaded, tense: Tense| {
        let before = count(done.files.iter().map(|file| file.rows).sum(), "row");
        let after =
            done.rows.map(|rows| format!(" with {}", count(rows, "row"))).unwrap_or_default();
        let files = count(done.files.len() as u64, "file");
        format!("{} {before} of {files}{after}", tense.verb("replaced", "replace"))
    };
    let act = async |dry_run, deadline: &Deadline| {
        with_progress(job.progress(), job.reload(request, dry_run, deadline)).await
    };
    let answer = with_consent(context, consent, act, describe).await?;
    let done = &answer.outcome;
    let files = done.files.iter().filter(|_| answer.dry_run);
    let files = files.map(|FileRows { file, rows }| format!("{rows:>10}  {file}"));
    let kept = done.kept.iter().map(|kept| format!("keeps its old rows: {kept}"));
    context
        .answer_about(job, &answer, |_| lines(files.chain(kept).chain([answer.words(describe)])))?;
    Ok(answer.dry_run || done.kept.is_empty())
}

pub(super) async fn erase(
    subject: &Subject<'_>,
    written: &[String],
    consent: Consent,
) -> Result<bool> {
    let Subject { context, project, job } = subject;
    if job.settings().is_family() {
        return Err(Error::config(format!(
            "a column may mean something else in each table of a family. Name one, as {}.TABLE",
            job.name()
        )));
    }
    // The error must not repeat what may be the value.
    let pair = |text: &String| match text.split_once('=') {
        Some((column, value)) if !value.trim().is_empty() => {
            Ok((column.to_owned(), value.to_owned()))
        }
        _ => Err(Error::config("write each as COLUMN=VALUE, such as email=someone@example.com")),
    };
    let values = written.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let describe = |done: &Erased, tense: Tense| {
        let of_table = |table: &ErasedTable| {
            let quarantined = match table.quarantined_rows {
                0 => String::new(),
                rows => format!(" and {rows} of its quarantine"),
            };
            let rows = match table.is_counted {
                true => count(table.rows, "row"),
                false => "the resulting rows".to_owned(),
            };
            format!("{rows} of {}{quarantined}", table.job)
        };
        let tables: Vec<_> = done.tables.iter().map(of_table).collect();
        format!(
            "{} {} for good, with every earlier version of {}",
            tense.verb("erased", "erase"),
            tables.join(", "),
            if tables.len() == 1 { "that table" } else { "those tables" }
        )
    };
    let act = async |dry_run, deadline: &Deadline| {
        with_progress(
            job.progress(),
            lakemark_core::erase(job, &project.jobs, &values, dry_run, deadline),
        )
        .await
    };
    let answer = with_consent(context, consent, act, describe).await?;

    let (done, mut words) = (&answer.outcome, Vec::new());
    for ErasedTable { job, sources, out_of_reach, .. } in &done.tables {
        words.extend(
            sources
                .iter()
                .map(|it| format!("still in the source: {} ({})", it.file, count(it.rows, "row"))),
        );
        words.extend(out_of_reach.iter().map(|limit| format!("out of reach in {job}: {limit}")));
    }
    words.push(
        "out of reach: backups, logs, notifications that were sent, and tables made with `run \
         --target`"
            .to_owned(),
    );
    words.extend(
        done.not_erased.iter().map(|it| format!("not erased in {}: {}", it.job, it.reason)),
    );
    words.push(answer.words(describe));
    if !done.not_erased.is_empty() {
        words.push("the erasure is not complete. Mend those jobs, and then erase again".to_owned());
    }
    context.answer_about(job, &answer, |_| lines(words))?;
    Ok(answer.dry_run || done.not_erased.is_empty())
}

pub(super) async fn recover(
    context: &Context,
    job: &Job,
    force: bool,
    consent: Consent,
) -> Result<bool> {
    let describe = |done: &Recovered, tense: Tense| match done.rebuilds {
        false => format!(
            "{} the ledger as it is, since it agrees with the table",
            tense.verb("left", "leave")
        ),
        true => format!(
            "{} the ledger for a table of {}, with {} from {}",
            tense.verb("rebuilt", "rebuild"),
            count(done.rows, "row"),
            count(done.bookmarks as u64, "bookmark"),
            count(done.batches as u64, "commit")
        ),
    };
    let act = async |dry_run, deadline: &Deadline| {
        with_progress(job.progress(), job.recover(force, dry_run, deadline)).await
    };
    let answer = with_consent(context, consent, act, describe).await?;
    let unknown = answer
        .outcome
        .unknown
        .iter()
        .map(|unknown| format!("note: a recovery cannot know {unknown}"));
    well(context.answer_about(job, &answer, |_| lines(unknown.chain([answer.words(describe)]))))
}
