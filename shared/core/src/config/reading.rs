//! Checking how a job turns its source into rows.

use std::sync::Arc;

use lakemark_formats::{
    BadRecords, CsvOptions, Declared, Delimiter, OWN_COLUMNS, RESCUED, ReadOptions, Type, Tz,
    can_name_partition, is_at_or_below, same_name,
};

use super::{
    Fault, JobFile, Surroundings, TableFormat, WriteMode,
    column::declared,
    file::Preset,
    log, require,
    settings::{Changes, Rule, Shaping, Sql},
    values::{Mark, Text},
};
use crate::model::{DatePart, Transform, rows::SEQUENCE, sql::Condition};

const DMS_OPERATION: &str = "Op";
const MAX_RULES: usize = 100;
const MAX_RULE_NAME_BYTES: usize = 100;

/// The part of a job's settings that concerns its rows.
pub(super) struct Reading {
    pub(super) options: Arc<ReadOptions>,
    pub(super) shaping: Shaping,
    pub(super) changes: Changes,
    /// The names of the partition columns.
    pub(super) partition_by: Vec<String>,
}

/// Each step declares the columns that its options mention, so their order is that of the columns.
pub(super) fn read(
    job: &JobFile,
    around: &Surroundings,
    sql: Option<Sql>,
) -> Result<Reading, Fault> {
    let mut options = options(job)?;
    let mut shaping = Shaping {
        constants: job.constants.clone().into_iter().collect(),
        filter: job.filter.as_ref().map(|text| condition("filter", text, around)).transpose()?,
        rules: rules(job, around)?,
        ..Shaping::default()
    };
    add_hashing(job, &mut options, &mut shaping)?;
    add_transforms(job, &around.transforms, &mut options, &mut shaping)?;

    // A query stands between the source's columns and the table's, so each has its own options.
    let mut of_result = sql.as_ref().map(|_| ReadOptions {
        time_zone: options.time_zone,
        order_by: job.order_by.clone(),
        widen: job.widen && job.source.is_some(),
        ..ReadOptions::default()
    });
    let of_table = of_result.as_mut().unwrap_or(&mut options);
    let partition_by = add_partitions(job, of_table, &mut shaping)?;
    let mut changes = changes(job, around, of_table)?;
    let date_parts = shaping.date_parts.iter().map(|part| part.source().to_owned());
    let keys = [&partition_by, &job.primary_key].into_iter().flatten().chain(&job.order_by);
    of_table.keys = keys.cloned().chain(date_parts).collect();
    add_dms(job, &mut options, &mut changes)?;
    log::declare_columns(job, &mut options);
    check_names(job, &options)?;

    let of_table = of_result.as_ref().unwrap_or(&options);
    let date_parts = || shaping.date_parts.iter().map(DatePart::source);
    check_kept("partition_by", date_parts(), of_table)?;
    check_kept("constants", job.constants.keys().map(|name| renamed(job, name)), &options)?;
    check_kept("partition_by", partition_by.iter().map(String::as_str), of_table)?;
    check_kept("primary_key", job.primary_key.iter().map(String::as_str), of_table)?;
    check_kept("order_by", job.order_by.as_deref(), of_table)?;
    check_kept("filter", named_by(&shaping.filter), &options)?;
    check_kept("delete_when", named_by(&changes.delete_when), of_table)?;
    check_kept("expect", named_by(shaping.rules.iter().map(|rule| &rule.check)), of_table)?;
    check_unhashed("order_by", job.order_by.as_deref(), &shaping)?;
    check_unhashed("delete_when", named_by(&changes.delete_when), &shaping)?;
    check_unhashed("partition_by", date_parts(), &shaping)?;

    shaping.sql =
        sql.zip(of_result).map(|(sql, options)| Sql { options: Arc::new(options), ..sql });
    Ok(Reading { options: Arc::new(options), shaping, changes, partition_by })
}

fn condition(
    key: &'static str,
    text: &str,
    around: &Surroundings,
) -> Result<Arc<dyn Condition>, Fault> {
    around.sql.condition(text).map_err(|error| (key, error.to_string()))
}

fn named_by<'a>(
    conditions: impl IntoIterator<Item = &'a Arc<dyn Condition>>,
) -> impl Iterator<Item = &'a str> {
    conditions.into_iter().flat_map(|condition| condition.columns()).map(String::as_str)
}

fn rules(job: &JobFile, around: &Surroundings) -> Result<Vec<Rule>, Fault> {
    // With these limits, the counts of a run fit in its record.
    require(job.expect.len() <= MAX_RULES, "expect", "`expect` may have 100 rules at most")?;
    let mut rules = Vec::new();
    for (name, written) in &job.expect {
        let has_fit_name = (1..=MAX_RULE_NAME_BYTES).contains(&name.len());
        require(has_fit_name, "expect", "a rule's name has from 1 to 100 bytes")?;
        let check = condition("expect", &written.check, around)?;
        rules.push(Rule { name: name.clone(), check, action: written.action });
    }
    Ok(rules)
}

/// The option `key` sees rows as they are stored, so it cannot use a column that is left out, or
/// one's name from before `rename`. It would find only nulls there.
fn check_kept<'a>(
    key: &'static str,
    columns: impl IntoIterator<Item = &'a str>,
    options: &ReadOptions,
) -> Result<(), Fault> {
    for name in columns.into_iter().filter(|name| !OWN_COLUMNS.contains(name)) {
        // A condition may name a field within a column.
        let spellings = [name, name.split('.').next().unwrap_or(name)];
        let is_from = |source: &str| {
            let column = options.column_for(source);
            column.is_some_and(|column| spellings.iter().any(|name| same_name(column, name)))
        };
        let is_in_dropped = options.drop.iter().any(|dropped| is_at_or_below(name, dropped));
        let sources = options.rename.iter().map(|(source, _)| source.as_str());
        let remedy = match options.renamed(name) {
            _ if is_in_dropped => "take it out of `drop`".to_owned(),
            _ if sources.chain(spellings).any(is_from) => continue,
            new if !same_name(new, name) => format!("`rename` calls it {new:?}, so write that"),
            _ => "let it through `select` and `drop`".to_owned(),
        };
        return Err((key, format!("`{key}` needs the column {name:?}; {remedy}")));
    }
    Ok(())
}

/// The option `key` needs values, of which a hash keeps neither the order nor the text.
fn check_unhashed<'a>(
    key: &'static str,
    columns: impl IntoIterator<Item = &'a str>,
    shaping: &Shaping,
) -> Result<(), Fault> {
    let hashed = || shaping.hash.iter().flat_map(|(columns, _)| columns);
    match columns.into_iter().find(|name| hashed().any(|column| same_name(column, name))) {
        Some(name) => Err((
            key,
            format!("`{key}` would see only the hashes of {name:?}; take it out of one option"),
        )),
        None => Ok(()),
    }
}

/// Refuses options that contradict each other about a column.
fn check_names(job: &JobFile, options: &ReadOptions) -> Result<(), Fault> {
    let names: Vec<_> = job.columns.keys().map(|name| renamed(job, name)).collect();
    for (index, (name, declared)) in names.iter().zip(&options.columns).enumerate() {
        let first = options.declared(name).unwrap_or(declared);
        let rules = |column: &Declared| (column.ty.clone(), column.required, column.never_null);
        let is_repeat = names[..index].iter().any(|earlier| same_name(earlier, name));
        if is_repeat && rules(first) != rules(declared) {
            let message = format!("`columns` declares {name:?} twice, and only the first counts");
            return Err(("columns", message));
        }
        if declared.names_folder && declared.ty == Some(Type::Binary) {
            let message = format!("`partition_by` cannot take the binary column {name:?}");
            return Err(("partition_by", message));
        }
    }

    let is_own = |name: &&String| OWN_COLUMNS.iter().any(|own| same_name(own, name));
    for (key, name) in [
        ("rename", job.rename.values().find(is_own)),
        ("constants", job.constants.keys().find(is_own)),
        ("path_date", job.path_date.iter().find(is_own)),
        ("member_column", job.member_column.iter().find(is_own)),
    ] {
        if let Some(name) = name {
            return Err((
                key,
                format!("{name:?} is one of Lakemark's own columns; choose another name"),
            ));
        }
    }
    Ok(())
}

fn add_hashing(
    job: &JobFile,
    options: &mut ReadOptions,
    shaping: &mut Shaping,
) -> Result<(), Fault> {
    if job.hash.is_empty() {
        return Ok(());
    }
    let key = job.hash_key.clone().ok_or(("hash", "`hash` needs `hash_key`".to_owned()))?;
    require(
        options.bad_records == BadRecords::Hold,
        "hash",
        "a quarantine would keep hashed columns in the clear; leave `bad_records` out",
    )?;
    let columns = job.hash.iter().map(|name| renamed(job, name).to_owned()).collect();
    shaping.hash = Some((columns, key.0));
    options.has_secrets = true;

    for name in &job.hash {
        // As text every value fits, so none is rescued unhashed.
        let declared = imply(options, renamed(job, name), Some(Type::String));
        // Under a misspelt name, the real column would be stored in the clear.
        declared.required |= declared.implied;
        declared.is_secret = true;
        require(
            declared.ty == Some(Type::String),
            "hash",
            "a hashed column is a string; take its type out of `columns`",
        )?;
    }
    Ok(())
}

fn add_transforms(
    job: &JobFile,
    known: &[Arc<dyn Transform>],
    options: &mut ReadOptions,
    shaping: &mut Shaping,
) -> Result<(), Fault> {
    for name in &job.transforms {
        let Some(transform) = known.iter().find(|transform| transform.name() == name) else {
            let message = format!(
                "this binary has no transform {name:?}; use the one that you built with it"
            );
            return Err(("transforms", message));
        };
        for (column, ty) in transform.adds() {
            let ty: Type = ty.parse().map_err(|message| ("transforms", message))?;
            imply(options, column, Some(ty));
        }
        shaping.transforms.push(transform.clone());
    }
    Ok(())
}

/// Returns the names of the partition columns.
fn add_partitions(
    job: &JobFile,
    options: &mut ReadOptions,
    shaping: &mut Shaping,
) -> Result<Vec<String>, Fault> {
    let mut partition_by: Vec<String> = Vec::new();
    for written in &job.partition_by {
        let part =
            DatePart::parse(written, options.time_zone, job.table_format == TableFormat::Iceberg)
                .map_err(|message| ("partition_by", message))?;
        let name = part.as_ref().map_or(written.clone(), DatePart::column);
        require(
            !OWN_COLUMNS.contains(&name.as_str()),
            "partition_by",
            "Lakemark's own columns cannot divide the table; try \"day(_ingested_at)\"",
        )?;
        require(
            !partition_by.iter().any(|other| same_name(other, &name)),
            "partition_by",
            "`partition_by` names a column twice",
        )?;

        require(
            can_name_partition(&name),
            "partition_by",
            "a column's name leaves no room in its folders' names; shorten it with `rename`",
        )?;

        // Decoding would rescue a value that is too long for a folder before it is hashed.
        let is_hashed = job.sql.is_none()
            && job.hash.iter().any(|hashed| same_name(renamed(job, hashed), &name));
        imply(options, &name, part.as_ref().map(DatePart::column_type)).names_folder = !is_hashed;
        shaping.date_parts.extend(part);
        partition_by.push(name);
    }
    DatePart::hide_only_finest(&mut shaping.date_parts);
    Ok(partition_by)
}

/// `options` are about the table's columns.
fn changes(
    job: &JobFile,
    around: &Surroundings,
    options: &mut ReadOptions,
) -> Result<Changes, Fault> {
    let upserts = job.write_mode == WriteMode::Upsert;
    let is_dms = job.preset == Some(Preset::Dms);
    let is_set = !job.primary_key.is_empty() || job.order_by.is_some() || job.delete_when.is_some();
    require(
        upserts || !is_set,
        "write_mode",
        "`primary_key`, `order_by` and `delete_when` need `write_mode = \"upsert\"`",
    )?;

    if upserts || is_dms {
        imply(options, SEQUENCE, Some(Type::String));
    }
    for name in &job.primary_key {
        // A rule may take out a row that has no key, so shaping checks the key after the rules.
        imply(options, name, None).never_null |= job.expect.is_empty();
    }

    let of_dms = is_dms.then(|| format!("{DMS_OPERATION} = 'D'"));
    let delete_when = job.delete_when.as_ref().or(of_dms.as_ref());
    Ok(Changes {
        primary_key: job.primary_key.clone(),
        order_by: job.order_by.clone(),
        delete_when: delete_when.map(|text| condition("delete_when", text, around)).transpose()?,
        dms_full_load: None,
    })
}

/// `options` are about the source's columns.
fn add_dms(job: &JobFile, options: &mut ReadOptions, changes: &mut Changes) -> Result<(), Fault> {
    if job.preset == Some(Preset::Dms) {
        let moves_operation = job.rename.keys().any(|name| same_name(name, DMS_OPERATION));
        require(
            !moves_operation,
            "rename",
            "the \"dms\" preset finds deletes by the column \"Op\"; take it out of `rename`",
        )?;
        imply(options, DMS_OPERATION, Some(Type::String));
        let without_operation = options.clone();
        if !options.csv.column_names.is_empty() {
            options.csv.column_names.insert(0, DMS_OPERATION.to_owned());
        }
        changes.dms_full_load =
            Some(Arc::new(if job.op_in_full_load { options.clone() } else { without_operation }));
    }
    Ok(())
}

/// Declares a column that another option mentions, unless the config has.
pub(super) fn imply<'a>(
    options: &'a mut ReadOptions,
    name: &str,
    ty: Option<Type>,
) -> &'a mut Declared {
    let known = options.columns.iter().position(|declared| same_name(&declared.name, name));
    let index = known.unwrap_or(options.columns.len());
    if known.is_none() {
        options.columns.push(Declared {
            name: name.to_owned(),
            implied: true,
            ..Declared::default()
        });
    }
    let declared = &mut options.columns[index];
    declared.ty = declared.ty.take().or(ty);
    declared
}

fn options(job: &JobFile) -> Result<ReadOptions, Fault> {
    let defaults = ReadOptions::default();
    let is_database = job.is_of_database();
    let max_rescued =
        job.max_rescued.unwrap_or(if is_database { 1.0 } else { defaults.max_rescued });
    require(
        (0.0..=1.0).contains(&max_rescued),
        "max_rescued",
        "`max_rescued` is a share, from 0 to 1",
    )?;

    let mut options = ReadOptions {
        format: job.format,
        encoding: job.encoding.as_ref().map(|charset| charset.0.0),
        csv: csv(job)?,
        records_path: job
            .records_path
            .iter()
            .flat_map(|path| path.split('.'))
            .map(str::to_owned)
            .collect(),
        unnest: job.unnest.clone(),
        sheet: job.sheet.clone(),
        include: job.include.iter().map(|glob| glob.0.clone()).collect(),
        exclude: job.exclude.iter().map(|glob| glob.0.clone()).collect(),
        member_column: job.member_column.clone(),
        widen: job.widen,
        row_element: job.row_element.clone(),
        infer_types: job.infer_types.unwrap_or(true),
        null_values: job.null_values.clone(),
        date_format: job.date_format.clone().map(|format| format.0.0),
        timestamp_format: job.timestamp_format.clone().map(|format| format.0.0),
        decimal_comma: job.decimal_comma,
        time_zone: job.time_zone.as_ref().map_or(Tz::UTC, |zone| zone.0.0),
        columns: job
            .columns
            .iter()
            .map(|(name, column)| declared(renamed(job, name), column))
            .collect::<Result<_, _>>()?,
        rename: job.rename.clone().into_iter().collect(),
        select: job.select.clone(),
        drop: job.drop.clone(),
        order_by: job.order_by.clone().filter(|_| job.sql.is_none()),
        new_columns: job.new_columns,
        bad_records: job.bad_records,
        max_rescued,
        ..defaults
    };

    if job.preset == Some(Preset::RedshiftUnload) && job.null_values.is_empty() {
        options.null_values.push("\\N".to_owned());
    }
    if job.is_of_table() {
        // This job writes its own lineage, but what upstream rescued is data.
        options
            .drop
            .extend(OWN_COLUMNS.into_iter().filter(|name| *name != RESCUED).map(str::to_owned));
        options.rename.push((RESCUED.to_owned(), "_upstream_rescued".to_owned()));
    }
    for name in job.constants.keys() {
        imply(&mut options, renamed(job, name), None);
    }
    for (name, ty) in [(&job.member_column, Type::String), (&job.path_date, Type::Date)] {
        if let Some(name) = name.as_ref().filter(|name| !name.is_empty()) {
            imply(&mut options, renamed(job, name), Some(ty));
        }
    }
    Ok(options)
}

fn csv(job: &JobFile) -> Result<CsvOptions, Fault> {
    let mark = |given: &Option<Text<Mark>>| given.as_ref().map(|mark| mark.0.0);
    let mut csv = CsvOptions {
        delimiter: job.delimiter.as_ref().map(|between| between.0.0),
        quote: mark(&job.quote),
        escape: mark(&job.escape),
        comment: mark(&job.comment).flatten(),
        header: job.header,
        column_names: job.column_names.clone(),
        skip_rows: job.skip_rows,
        skip_footer: job.skip_footer,
        trim: job.trim,
        has_error_cells: false,
    };
    match job.preset {
        Some(Preset::RedshiftUnload) => {
            csv.delimiter.get_or_insert(Delimiter::ascii(b'|'));
            csv.quote.get_or_insert(None);
            csv.escape.get_or_insert(Some(b'\\'));
            csv.header.get_or_insert(false);
            csv.trim.get_or_insert(false);
        }
        Some(Preset::Dms) => {
            csv.delimiter.get_or_insert(Delimiter::ascii(b','));
            csv.skip_rows.get_or_insert(0);
            csv.trim.get_or_insert(false);
        }
        _ => {}
    }

    let quote = csv.quote.unwrap_or(Some(b'"'));
    // An escape that is the quote is the usual doubling.
    if csv.escape == Some(quote) {
        csv.escape = Some(None);
    }
    let others = [quote, csv.escape.flatten(), csv.comment];
    require(
        csv.delimiter.is_none_or(|delimiter| {
            delimiter.as_bytes().iter().all(|&byte| !others.contains(&Some(byte)))
        }),
        "delimiter",
        "`delimiter` must differ from `quote`, `escape` and `comment`",
    )?;
    Ok(csv)
}

/// Options may call a column by its name in the source too, unless another column is given that
/// name.
fn renamed<'a>(job: &'a JobFile, name: &'a str) -> &'a str {
    let is_new_name = job.rename.values().any(|new| same_name(new, name));
    job.rename
        .iter()
        .find(|(old, _)| !is_new_name && same_name(old, name))
        .map_or(name, |(_, new)| new)
}
