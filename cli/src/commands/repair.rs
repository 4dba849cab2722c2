//! The commands that change what is in a table, or what counts as loaded.

use lakemark_core::{
    Adopted, Comparison, Deadline, DifferingRange, Error, FileRows, Job, Marked, Repaired, Result,
    RewindRequest, RewindTo, Rewinding, SkipRequest, ports::Time,
};

use super::{
    consent::{Answer, Tense, with_consent},
    family::{Reach, Subject},
    well,
};
use crate::{
    args::{self, Consent},
    context::Context,
    terminal::{bytes, count, lines, with_progress},
};

pub(super) async fn compact(context: &Context, job: &Job, dry_run: bool) -> Result<bool> {
    let done = with_progress(job.progress(), job.compact(dry_run, context.start_writing())).await?;

    let tense = Tense::of(dry_run);
    let cleaned = &done.cleaned;
    let files = |number: usize| count(number as u64, "file");
    let words = format!(
        "{} {} ({}) into {}; {} {}, {}, {} of the log and {}",
        tense.verb("packed", "pack"),
        files(done.files_removed),
        bytes(done.bytes_rewritten),
        done.files_added,
        tense.verb("deleted", "delete"),
        count(cleaned.data_files as u64, "dead data file"),
        count(cleaned.work_files as u64, "work file"),
        files(cleaned.log_entries),
        count(cleaned.runs as u64, "old run")
    );
    well(context.answer(&Answer { dry_run, outcome: done }, |_| words))
}

pub(super) async fn rewind(context: &Context, mut to: RewindTo, how: args::Rewind) -> Result<bool> {
    let subject = Subject::named(context, how.job.job.clone()).await?;
    // To its members, a family's run is only a time.
    if let RewindTo::Run(id) = &to
        && subject.job.settings().is_family()
    {
        let not_ended = || {
            Error::config(format!("run {id} has not ended. Wait for it, or name an earlier one"))
        };
        to = RewindTo::Time(subject.job.find_run(id).await?.finished_at.ok_or_else(not_ended)?);
    }
    let rewind =
        async |job: &Job, consent| well(rewind_one(context, job, &to, &how, consent).await);
    subject.each_with(Reach::Known, how.consent, rewind).await
}

async fn rewind_one(
    context: &Context,
    job: &Job,
    to: &RewindTo,
    how: &args::Rewind,
    consent: Consent,
) -> Result<()> {
    let request = |dry_run| RewindRequest {
        to: to.clone(),
        keep_output: how.keep_output,
        force: how.force,
        include_skipped: how.include_skipped,
        include_adopted: how.include_adopted,
        dry_run,
    };
    let act = async |dry_run, deadline: &Deadline| {
        let done = with_progress(job.progress(), job.rewind(&request(dry_run), deadline)).await?;
        if how.force || consent.dry_run { Ok(done) } else { done.check(job.name()).map(|()| done) }
    };
    let describe = |done: &Rewinding, tense: Tense| {
        let runs = count(done.runs.len() as u64, "run");
        let files = count(done.files.len() as u64, "file");
        format!(
            "{} {runs} of job {}: {files} and {}",
            tense.verb("took back", "take back"),
            job.name(),
            count(done.rows, "row")
        )
    };
    let answer = with_consent(context, consent, act, describe).await?;

    let done = &answer.outcome;
    let mut words = Vec::new();
    if answer.dry_run {
        words
            .extend(done.files.iter().map(|FileRows { file, rows }| format!("{rows:>10}  {file}")));
    }
    words.extend(done.lost.iter().map(|lost| format!("cannot be loaded again: {lost}")));
    words.push(answer.words(describe));
    context.answer_about(job, &answer, |_| lines(words))?;

    if how.force { Ok(()) } else { done.check(job.name()) }
}

pub(super) async fn repair(
    context: &Context,
    job: &Job,
    force: bool,
    consent: Consent,
) -> Result<bool> {
    let act = async |dry_run, deadline: &Deadline| {
        let done = with_progress(job.progress(), job.repair(force, dry_run, deadline)).await?;
        if force || consent.dry_run { Ok(done) } else { done.check(job.name()).map(|()| done) }
    };
    let describe = |done: &Repaired, tense: Tense| {
        format!(
            "{} {}, leaving {} for `lakemark run {} --reconcile` to load again",
            tense.verb("took out", "take out"),
            count(done.data_files.len() as u64, "lost data file"),
            count(done.files.len() as u64, "source file"),
            job.name()
        )
    };
    let answer = with_consent(context, consent, act, describe).await?;

    let done = &answer.outcome;
    let mut words: Vec<_> =
        done.files.iter().map(|FileRows { file, rows }| format!("{rows:>10}  {file}")).collect();
    words.extend(done.lost.iter().map(|lost| format!("cannot be loaded again: {lost}")));
    let is_whole = done.data_files.is_empty();
    words.push(if is_whole { "no data file is lost".to_owned() } else { answer.words(describe) });
    context.answer_about(job, &answer, |_| lines(words))?;

    if force { Ok(true) } else { well(done.check(job.name())) }
}

fn names(marked: &Marked) -> Vec<String> {
    marked.files.iter().map(|marked| marked.file.clone()).collect()
}

pub(super) async fn unload(
    context: &Context,
    job: &str,
    key: &str,
    consent: Consent,
) -> Result<bool> {
    let (job, key) = &context.project()?.job(job).await?.with_file(key).await?;
    let describe = |done: &Marked, tense: Tense| {
        format!(
            "{} {} of {}",
            tense.verb("took out", "take out"),
            count(done.rows, "row"),
            names(done).join(", ")
        )
    };

    let act = async |dry_run, deadline: &Deadline| job.unload(key, dry_run, deadline).await;
    let answer = with_consent(context, consent, act, describe).await?;
    well(context.answer_about(job, &answer, |answer| lines([answer.words(describe)])))
}

pub(super) async fn skip(
    context: &Context,
    job: &Job,
    prefix: &str,
    until: Option<Time>,
    consent: Consent,
) -> Result<bool> {
    let describe = |done: &Marked, tense: Tense| {
        format!(
            "{} {} as loaded",
            tense.verb("marked", "mark"),
            count(done.files.len() as u64, "file")
        )
    };

    let act = async |dry_run, deadline: &Deadline| {
        job.skip(&SkipRequest { prefix: prefix.to_owned(), until, dry_run }, deadline).await
    };
    let answer = with_consent(context, consent, act, describe).await?;

    let mut words = if answer.dry_run { names(&answer.outcome) } else { Vec::new() };
    words.push(answer.words(describe));
    well(context.answer_about(job, &answer, |_| lines(words)))
}

pub(super) async fn adopt(context: &Context, job: &Job, consent: Consent) -> Result<bool> {
    let describe = |done: &Adopted, tense: Tense| {
        let files = count(done.data_files as u64, "file");
        let rows = count(done.rows, "row");
        format!(
            "{} {files} with {rows}, which compaction may rewrite and delete",
            tense.verb("adopted", "adopt")
        )
    };

    let act = async |dry_run, deadline: &Deadline| job.adopt(dry_run, deadline).await;
    let answer = with_consent(context, consent, act, describe).await?;
    well(context.answer_about(job, &answer, |answer| answer.words(describe)))
}

pub(super) async fn mend(context: &Context, job: &Job, consent: Consent) -> Result<bool> {
    let describe = |done: &Comparison, tense: Tense| {
        let sum = |of: fn(&DifferingRange) -> u64| done.ranges.iter().map(of).sum::<u64>();
        let [missing, unexpected, changed] =
            [sum(|it| it.missing), sum(|it| it.unexpected), sum(|it| it.changed)];
        format!(
            "{} {}: {missing} to add, {unexpected} to delete, {changed} to correct",
            tense.verb("mended", "mend"),
            count(missing + unexpected + changed, "row")
        )
    };
    let act = async |dry_run, deadline: &Deadline| {
        with_progress(job.progress(), job.mend(dry_run, deadline)).await
    };
    let answer = with_consent(context, consent, act, describe).await?;
    well(context.answer_about(job, &answer, |answer| answer.words(describe)))
}
