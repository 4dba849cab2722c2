//! Options that a job cannot honour, given its kind of source or its format.

use lakemark_formats::{BadRecords, Format, NewColumns, Type};

use super::{
    BookmarkMode, Fault, JobFile, OnDuplicate, OnOverwrite, OnUpstreamRemoval, Resolved, Settings,
    Tls, WriteMode,
    file::{Capture, Preset},
};

/// An option's name, and whether the job sets it.
type Key = (&'static str, bool);

/// Options that only some jobs can honour.
struct Group {
    is_honoured: bool,
    /// What a job needs for them.
    needs: &'static str,
    /// Whoever sets one of these expects other rows or values than the job would load.
    refused: Vec<Key>,
    /// The table is the same without these, so a config that has them keeps working.
    idle: Vec<Key>,
}

/// Refuses the options whose neglect would give a wrong table, and warns of the others.
pub(super) fn check(job: &Resolved, settings: &Settings) -> Result<(), Fault> {
    for Group { is_honoured, needs, refused, idle } in groups(&job.written, &job.whole) {
        if is_honoured {
            continue;
        }
        let given = |keys: Vec<Key>| keys.into_iter().filter(|(_, is_set)| *is_set);
        if let Some((key, _)) = given(refused).next() {
            return Err((
                key,
                format!("`{key}` needs {needs}, so it would do nothing; take it out"),
            ));
        }
        for (key, _) in given(idle) {
            tracing::warn!("job {:?}: `{key}` needs {needs}, so it does nothing", settings.name);
        }
    }

    let options = &settings.read;
    let reads_seconds =
        options.timestamp_format.as_ref().is_some_and(|format| format.contains("%s"));
    if reads_seconds && options.infer_types && !options.declares_any(&Type::Timestamp) {
        tracing::warn!(
            "job {:?}: under `%s`, a new column becomes a timestamp if its numbers all fall in this \
             century, as ids may; declare the timestamps under `columns`",
            settings.name
        );
    }
    Ok(())
}

/// The keys that `job` does not take from `[defaults]`, as they do not go with its others.
pub(super) fn inapplicable(job: &JobFile) -> Vec<&'static str> {
    let unhonoured = groups(job, job).filter(|group| !group.is_honoured);
    let keys = unhonoured.flat_map(|group| [group.refused, group.idle]).flatten();
    let upserts = job.write_mode == WriteMode::Upsert;
    let others: [(bool, &[&str]); 10] = [
        (job.is_of_files() && job.preset.and_then(Preset::options).is_none(), &["format"]),
        (job.is_of_files(), &["preset", "on_arrival"]),
        (job.is_of_database(), &["table", "query", "tables"]),
        (job.table.is_none() && job.query.is_none(), &["tables"]),
        (job.hash_field.is_some(), &["hash_partitions"]),
        (upserts, &["primary_key", "order_by", "delete_when"]),
        (job.write_mode == WriteMode::Append, &["on_overwrite"]),
        (!job.write_mode.overwrites(), &["max_files", "max_bytes"]),
        (job.path_pattern.is_some(), &["look_back"]),
        (job.source.is_some() || job.sql.is_some(), &["target", "glue_table", "expect"]),
    ];
    let others = others.into_iter().filter(|(applies, _)| !applies).flat_map(|(_, keys)| keys);
    keys.map(|(key, _)| key).chain(others.copied()).collect()
}

/// `job` says which keys are set, and `whole`, which has its preset's too, what kind of job it is.
fn groups(job: &JobFile, whole: &JobFile) -> impl Iterator<Item = Group> + use<> {
    let groups = [
        of_files,
        of_databases,
        of_cursors,
        of_logs,
        of_families,
        of_upstream_tables,
        of_hashing,
        of_dms,
        of_sources,
        of_queries,
    ];
    groups.map(|group| group(job, whole)).into_iter().chain(of_formats(job, whole))
}

fn of_files(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.is_of_files(),
        needs: "a source of files",
        refused: vec![
            ("moved_from", job.moved_from.is_some()),
            ("include", !job.include.is_empty()),
            ("exclude", !job.exclude.is_empty()),
            ("path_pattern", job.path_pattern.is_some()),
            ("path_date", job.path_date.is_some()),
            ("member_column", job.member_column.is_some()),
            ("preset", job.preset.is_some_and(|preset| preset.options().is_some())),
            ("start_after", job.start_after.is_some()),
            ("look_back", job.look_back.is_some()),
            ("wait_for", job.wait_for.is_some()),
            ("manifest", job.manifest.is_some()),
            ("max_files", job.max_files.is_some()),
            ("max_bytes", job.max_bytes.is_some()),
            ("on_overwrite", job.on_overwrite != OnOverwrite::default()),
            ("on_duplicate", job.on_duplicate != OnDuplicate::default()),
        ],
        idle: vec![
            ("encoding", job.encoding.is_some()),
            ("bad_records", job.bad_records != BadRecords::default()),
        ],
    }
}

/// A job that detects formats may meet any, so only one that cannot is checked.
fn of_formats(job: &JobFile, whole: &JobFile) -> [Group; 7] {
    use Format::{Csv, Json, Log, Workbook, Xml};
    let group = |formats: &[Format], needs, refused| {
        let may_meet = whole.format.is_none_or(|format| formats.contains(&format));
        Group { is_honoured: whole.is_of_files() && may_meet, needs, refused, idle: vec![] }
    };
    let of_rows = vec![
        ("skip_rows", job.skip_rows.is_some_and(|rows| rows > 0)),
        ("skip_footer", job.skip_footer.is_some_and(|rows| rows > 0)),
        ("trim", job.trim == Some(true)),
    ];
    let of_dialect = vec![
        ("delimiter", job.delimiter.is_some()),
        ("quote", job.quote.is_some()),
        ("escape", job.escape.is_some()),
        ("comment", job.comment.is_some()),
        ("header", job.header.is_some()),
    ];
    let nulls = vec![("null_values", !job.null_values.is_empty())];
    [
        group(
            &[Csv, Workbook, Log],
            "files of delimited text",
            vec![("column_names", !job.column_names.is_empty())],
        ),
        Group { idle: of_dialect, ..group(&[Csv, Workbook], "files of delimited text", of_rows) },
        group(&[Csv, Workbook, Log, Xml], "files of delimited text or XML", nulls),
        group(&[Json], "files of JSON", vec![("records_path", job.records_path.is_some())]),
        group(&[Json, Xml], "files of JSON or XML", vec![("unnest", job.unnest.is_some())]),
        group(&[Xml], "files of XML", vec![("row_element", job.row_element.is_some())]),
        group(&[Workbook], "workbooks", vec![("sheet", job.sheet.is_some())]),
    ]
}

fn of_dms(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.preset == Some(Preset::Dms),
        needs: "`preset = \"dms\"`",
        refused: Vec::new(),
        idle: vec![("op_in_full_load", job.op_in_full_load)],
    }
}

fn of_databases(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.is_of_database(),
        needs: "a postgres:// or mysql:// source",
        refused: vec![
            ("bookmark_keys", !job.bookmark_keys.is_empty()),
            ("capture", job.capture != Capture::default()),
            // It is easily taken for `hash`, which would leave the column in the clear.
            ("hash_field", job.hash_field.is_some()),
        ],
        idle: vec![
            ("password", job.password.is_some()),
            ("tls", job.tls != Tls::default()),
            ("tls_ca", job.tls_ca.is_some()),
            ("allow_row_security", job.allow_row_security),
            ("overlap", job.overlap.is_some()),
            ("overlap_rows", job.overlap_rows.is_some()),
            ("hash_partitions", job.hash_partitions.is_some()),
        ],
    }
}

/// A log has its own order, and the catalog has its keys.
fn of_cursors(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: !whole.captures_log(),
        needs: "`capture = \"cursor\"`",
        refused: vec![
            ("bookmark_keys", !job.bookmark_keys.is_empty()),
            ("primary_key", !job.primary_key.is_empty()),
            ("order_by", job.order_by.is_some()),
            ("delete_when", job.delete_when.is_some()),
        ],
        idle: vec![
            ("overlap", job.overlap.is_some()),
            ("overlap_rows", job.overlap_rows.is_some()),
        ],
    }
}

fn of_logs(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.captures_log(),
        needs: "`capture = \"log\"`",
        refused: vec![("publication", job.publication.is_some())],
        idle: Vec::new(),
    }
}

fn of_families(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.is_family(),
        needs: "`tables`, or `{table}` in `source`",
        refused: vec![
            ("exclude_tables", !job.exclude_tables.is_empty()),
            ("overrides", !job.overrides.is_empty()),
        ],
        idle: Vec::new(),
    }
}

fn of_upstream_tables(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.is_of_table(),
        needs: "a `table:` source",
        refused: Vec::new(),
        idle: vec![(
            "on_upstream_removal",
            job.on_upstream_removal != OnUpstreamRemoval::default(),
        )],
    }
}

/// A derived table has only its query to say what its rows are.
fn of_sources(job: &JobFile, whole: &JobFile) -> Group {
    Group {
        is_honoured: whole.source.is_some() || whole.sql.is_none(),
        needs: "a `source`",
        refused: vec![
            ("write_mode", !matches!(job.write_mode, WriteMode::Append | WriteMode::Overwrite)),
            ("bookmark", job.bookmark != BookmarkMode::default()),
            ("table", job.table.is_some()),
            ("query", job.query.is_some()),
            ("preset", job.preset.is_some()),
            ("columns", !job.columns.is_empty()),
            ("new_columns", job.new_columns != NewColumns::default()),
            ("select", !job.select.is_empty()),
            ("drop", !job.drop.is_empty()),
            ("rename", !job.rename.is_empty()),
            ("constants", !job.constants.is_empty()),
            ("hash", !job.hash.is_empty()),
            ("filter", job.filter.is_some()),
            ("transforms", !job.transforms.is_empty()),
            ("date_format", job.date_format.is_some()),
            ("timestamp_format", job.timestamp_format.is_some()),
            ("decimal_comma", job.decimal_comma.is_some()),
        ],
        idle: vec![
            ("format", job.format.is_some()),
            ("widen", job.widen),
            ("infer_types", job.infer_types.is_some()),
            ("max_rescued", job.max_rescued.is_some()),
        ],
    }
}

fn of_queries(job: &JobFile, _: &JobFile) -> Group {
    Group {
        is_honoured: job.sql.is_some(),
        needs: "`sql`",
        refused: Vec::new(),
        idle: vec![("sql_memory", job.sql_memory.is_some())],
    }
}

fn of_hashing(job: &JobFile, _: &JobFile) -> Group {
    Group {
        is_honoured: !job.hash.is_empty(),
        needs: "columns under `hash`",
        refused: Vec::new(),
        idle: vec![("hash_key", job.hash_key.is_some())],
    }
}
