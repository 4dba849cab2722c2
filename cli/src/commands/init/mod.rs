//! `init`: a first config, from what the files show.

mod formats;
mod preset;

use std::{
    fs::File,
    io::{ErrorKind, Write as _},
    path::Path,
};

use lakemark_backends::Project;
use lakemark_core::{Error, Job, Result, inspect::Preview, ports::Object};
use serde_json::{Value, json};

use super::look::{bare_project, detected};
use crate::{
    args::{Global, REPORT_FILE},
    context::{Context, one_job},
    terminal::{count, lines, printable},
};

const FILES_LISTED: usize = 1000;
const COLUMNS_SHOWN: usize = 12;
const ROWS_SEEN: usize = 200;
const MARKER: &str = "_SUCCESS";
/// A smaller file is unlikely to have more than a header.
const TELLING_BYTES: u64 = 64;
const OPTIONS_SHOWN: [&str; 5] = ["format", "encoding", "delimiter", "header", "row_element"];

const DATED_LAYOUT: &str = r#"
# The folders are dates. These make them columns, and divide the table by them.
path_pattern = "{year}/{month}/{day}/**"
partition_by = ["year", "month", "day"]
"#;

const CHOICES: &str = r#"
# "delta" shows readers each commit whole. "parquet" is a plain folder that any glob can read.
table_format = "delta"

# When a loaded file is written again with new content:
#   "append"  loads it beside its earlier rows
#   "replace" takes the earlier rows out, as suits corrected files
#   "ignore"  keeps the earlier rows only
on_overwrite = "append"

# A column grows when a file needs it, as from 100 to 99.5. No value changes, and the table is rewritten.
widen = true

# A value that does not fit its column is kept in _rescued. Above this share of a file's rows, the file is held.
max_rescued = 0.05

# The zone of times that name none, and of the schedule.
time_zone = "UTC"

# With no schedule, files are loaded as they arrive, by `lakemark watch` or the deployed stack.
# schedule = "every 15m"
"#;

const FOLLOWING: &str = r#"
# A row that is corrected, unloaded or rewound upstream is corrected here too.
on_upstream_removal = "follow"

# A column grows when the upstream one does.
widen = true

# The rows to store, made from one upstream row at a time.
sql = "select * from source"

# Rules for those rows. The action is "warn", "drop", "quarantine" or "hold".
# expect.has_id = { check = "id is not null", action = "quarantine" }
"#;

/// A TOML string.
fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// The files that have anything in them, smallest first, but those likely to have rows before others.
fn samples<'a>(files: impl Iterator<Item = &'a Object>) -> Vec<&'a Object> {
    let mut files: Vec<_> = files.filter(|file| file.size > 0).collect();
    files.sort_by_key(|file| (file.size < TELLING_BYTES, file.size));
    files
}

/// The values of `column` in the rows of `preview`, without the nulls.
fn values(preview: &Preview, column: &str) -> Vec<Value> {
    let rows = preview.rows.iter().filter_map(|row| serde_json::from_str::<Value>(row.get()).ok());
    rows.map(|row| row[column].clone()).filter(|value| !value.is_null()).collect()
}

pub(super) async fn init(context: &Context, source: &str) -> Result<()> {
    let path = Project::config_path(context.global.config.as_deref());
    if let Some(upstream) = source.strip_prefix("table:") {
        return follower(context, &path, upstream).await;
    }
    let page = if source.contains("{table}") {
        Some("families")
    } else {
        (source.contains("://") && !source.starts_with("s3://")).then_some("sources")
    };
    if let Some(page) = page {
        return Err(Error::config(format!(
            "`init` takes one folder, an s3:// prefix or table:JOB. For a database or for many \
             folders, copy the config from docs/{page}.md"
        )));
    }
    let root = Project::locate_folder(source);
    let project = bare_project(context, &root)?;
    let job = &one_job(&project, None).await?;
    let name = Project::name_after(context.global.target.as_deref().unwrap_or(source));

    project.ports.store.check(&root).await?;
    let listed = job.sample_files(FILES_LISTED).await?;
    let files: Vec<_> = listed.iter().filter(|file| job.admits(&file.location)).collect();

    let home = Project::locate_folder(&path.parent().unwrap_or(Path::new("")).to_string_lossy());
    let mut text = places(&context.global, &name, &root, &home);
    if home.starts_with(&root) {
        text += &own_files(&path);
    }
    let preset = preset::recognise(context, &root, &listed).await?;
    if let Some(preset) = preset {
        text += &format!(
            "\n# The files are from AWS. This sets their format, types and partitions, and any \
             option overrides it.\npreset = \"{preset}\"\n"
        );
    } else {
        text += &findings(job, &files).await;
        text += &layout(&root, &listed, &files);
    }
    text += CHOICES;
    text += &format!(
        "\n# `lakemark init table:{name}` adds a job that cleans this table's rows with SQL, and \
         follows its\n# corrections.\n"
    );

    // A config that would not load is not written.
    Project::from_text(&text, "the new config", Path::new(&home), &context.bare_setup())?;
    let created = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
    created.map_err(|cause| {
        let fault = match cause.kind() {
            ErrorKind::AlreadyExists => "it exists already, and is left as it is".to_owned(),
            _ => cause.to_string(),
        };
        Error::config(format!(
            "cannot write {}: {fault}. Name another file with --config",
            path.display()
        ))
    })?;

    let words = format!(
        "wrote {} after a look at {}. Read it, and then: lakemark run {name}",
        path.display(),
        count(files.len() as u64, "file")
    );
    context.answer(&json!({"config": path, "job": name, "files_seen": files.len()}), |_| {
        lines([words])
    })
}

/// Adds a job that follows the table `upstream` to the config at `path`, or starts one with it.
async fn follower(context: &Context, path: &Path, upstream: &str) -> Result<()> {
    let failure =
        |verb: &str, cause| Error::config(format!("cannot {verb} {}: {cause}", path.display()));
    let earlier = match std::fs::read_to_string(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => String::new(),
        read => read.map_err(|cause| failure("read", cause))?,
    };
    let home = Project::locate_folder(&path.parent().unwrap_or(Path::new("")).to_string_lossy());
    let written = |location: &str| {
        let location = Project::locate_folder(location);
        location.strip_prefix(&home).unwrap_or(&location).to_owned()
    };
    let (name, target) = match &context.global.target {
        Some(target) => (Project::name_after(target), written(target)),
        None => {
            let theirs = match upstream.contains('/') {
                true => upstream.to_owned(),
                false => {
                    let job = context.project()?.job(upstream).await?;
                    job.settings().target().unwrap_or(upstream).to_owned()
                }
            };
            let beside = format!("{}_clean/", written(&theirs).trim_end_matches('/'));
            (format!("{}_clean", Project::name_after(upstream)), beside)
        }
    };
    let source = format!(
        "table:{}",
        if upstream.contains('/') { written(upstream) } else { upstream.to_owned() }
    );
    let key = if name.contains('.') { quoted(&name) } else { name.clone() };
    let job = format!(
        "\n[jobs.{key}]\nsource = {}\ntarget = {}\n{FOLLOWING}",
        quoted(&source),
        quoted(&target)
    );

    Project::from_text(
        &format!("{earlier}{job}"),
        "the config with the new job",
        Path::new(&home),
        &context.setup,
    )?;
    let file = File::options().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(job.as_bytes()))
        .map_err(|cause| failure("write", cause))?;
    let words =
        format!("added job {name} to {}. Read it, and then: lakemark run {name}", path.display());
    context.answer(&json!({"config": path, "job": name, "files_seen": 0}), |_| lines([words]))
}

/// The start of the config: the ledger, and the job's source and target. `home` is the config's
/// folder, to which its paths are relative.
fn places(global: &Global, name: &str, root: &str, home: &str) -> String {
    let written = |location: &str| match location.strip_prefix(home) {
        Some("") => quoted("."),
        Some(relative) => quoted(relative),
        None => quoted(location),
    };

    let state = match &global.state {
        Some(state) => written(&Project::locate(state)),
        None => quoted(".lakemark"),
    };
    let target = match &global.target {
        Some(target) => Project::locate(target),
        // The table must not be within the source.
        None if home.starts_with(root) => format!("{}-lake", root.trim_end_matches('/')),
        None => format!("{home}lake/{name}"),
    };
    let key = if name.contains('.') { quoted(name) } else { name.to_owned() };

    format!(
        "# The ledger of what is loaded: a folder, or \"dynamodb://TABLE\".\n\
         state = {state}\n\n\
         [jobs.{key}]\n\
         source = {}\n\
         target = {}\n",
        written(root),
        written(&target)
    )
}

/// For a config at `path` within its own source, which would otherwise be loaded as data.
fn own_files(path: &Path) -> String {
    let config = path.file_name().unwrap_or_default().to_string_lossy();
    format!("exclude = [{}, {}]\n", quoted(&config), quoted(REPORT_FILE))
}

/// What the smallest file that has anything in it shows, as comments.
async fn findings(job: &Job, files: &[&Object]) -> String {
    let Some(&file) = samples(files.iter().copied()).first() else { return String::new() };
    let (notes, formats) = match job.preview_alone(&file.location, ROWS_SEEN).await {
        Ok(preview) => (describe(&preview), formats::suggestions(&preview)),
        Err(error) => (vec![format!("A file could not be read: {error}")], String::new()),
    };
    let comments = notes.iter().map(|note| format!("# {}\n", printable(note)));
    format!("\n{}{formats}", comments.collect::<String>())
}

fn describe(preview: &Preview) -> Vec<String> {
    let mut columns: Vec<_> = preview
        .columns
        .iter()
        .take(COLUMNS_SHOWN)
        .map(|column| format!("{} {}", column.name, column.ty))
        .collect();
    if preview.columns.len() > COLUMNS_SHOWN {
        columns.push("…".to_owned());
    }
    let name = preview.file.rsplit('/').next().unwrap_or_default();
    let head = [
        format!("{name} has: {}", columns.join(", ")),
        "These are detected in each file. Set one to overrule that.".to_owned(),
    ];

    let options = detected(preview)
        .into_iter()
        .filter(|(option, _)| OPTIONS_SHOWN.contains(option))
        .map(|(option, value)| format!("{option} = {value}"));
    let notes =
        preview.description.notes.iter().chain(&preview.held).map(|note| format!("Note: {note}"));
    head.into_iter().chain(options).chain(notes).collect()
}

/// The options that the folders call for.
fn layout(root: &str, listed: &[Object], files: &[&Object]) -> String {
    let paths: Vec<_> = files.iter().map(|file| folders(&file.location[root.len()..])).collect();
    let mut text = partitioning(&paths);

    if listed.iter().any(|file| file.location.ends_with(&format!("/{MARKER}"))) {
        text += &format!(
            "\n# A folder is loaded only once it has this marker, and then in one commit.\n\
             wait_for = \"{MARKER}\"\n"
        );
    }
    text
}

/// The folders that lead to the file at `key`, outermost first.
fn folders(key: &str) -> Vec<&str> {
    let mut names: Vec<_> = key.split('/').collect();
    names.pop();
    names
}

/// The options that divide the table as the source is divided, if all files agree on how.
fn partitioning(paths: &[Vec<&str>]) -> String {
    let Some(first) = paths.first() else { return String::new() };
    if paths.iter().all(|folders| is_dated(folders)) {
        return DATED_LAYOUT.to_owned();
    }

    let keys = folder_keys(first);
    if keys.is_empty() || paths.iter().any(|other| folder_keys(other) != keys) {
        return String::new();
    }
    format!(
        "\n# The key=value folders become columns, and this divides the table by them. That cannot \
         change later.\n\
         partition_by = [{}]\n",
        keys.join(", ")
    )
}

/// Whether `folders` start with a year, a month and a day.
fn is_dated(folders: &[&str]) -> bool {
    let is_number = |name: &str, digits: usize| {
        name.len() == digits && name.bytes().all(|byte| byte.is_ascii_digit())
    };
    let [year, month, day, ..] = folders else { return false };
    is_number(year, 4) && is_number(month, 2) && is_number(day, 2)
}

/// The keys of the `key=value` folders, as TOML strings.
fn folder_keys(folders: &[&str]) -> Vec<String> {
    folders.iter().filter_map(|name| name.split_once('=')).map(|(key, _)| quoted(key)).collect()
}
