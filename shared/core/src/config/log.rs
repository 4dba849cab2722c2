//! Checking a job that captures a database's log.

use lakemark_formats::{ReadOptions, Type};

use super::{
    BookmarkMode, Fault, JobFile, LogSource, WriteMode, file::Capture, job::Reader, reading::imply,
    require,
};
use crate::model::{digest::digest, rows::SEQUENCE};

const DEFAULT_PUBLICATION: &str = "lakemark";
/// With the rest of a slot's name, this is within PostgreSQL's 63 bytes.
const SLOT_NAME_CHARS: usize = 40;

/// The columns that follow a table's own in a log of its changes.
pub(crate) const CHANGE_COLUMNS: [(&str, Type); 4] = [
    ("_op", Type::String),
    ("_transaction", Type::Long),
    ("_committed_at", Type::Timestamp),
    ("_unchanged", Type::String),
];

impl JobFile {
    pub(super) fn captures_log(&self) -> bool {
        self.capture == Capture::Log && self.is_of_database()
    }
}

impl Reader {
    /// `owner` is the job or the family that has the slot.
    pub(super) fn log(&self, owner: &str, job: &JobFile) -> Result<Option<LogSource>, Fault> {
        if !job.captures_log() {
            return Ok(None);
        }
        check(job)?;
        // The same config serves several stages, which must not share a slot.
        let target = self.jobs[owner].whole.target.as_deref().unwrap_or_default();
        let first = self.ledger_name(owner);
        let place = digest(format!("{first} {} {target}", self.state).as_bytes());
        let legal = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
        let name: String = first.chars().map(legal).take(SLOT_NAME_CHARS).collect();
        Ok(Some(LogSource {
            publication: job.publication.as_deref().unwrap_or(DEFAULT_PUBLICATION).to_owned(),
            owner: owner.to_owned(),
            owner_in_ledger: first.to_owned(),
            new_slot: format!("lakemark_{name}_{}", &place[..8]),
        }))
    }
}

fn check(job: &JobFile) -> Result<(), Fault> {
    require(
        job.source.as_ref().is_some_and(|url| url.starts_with("postgres")),
        "capture",
        "only PostgreSQL's log can be captured. Use \"cursor\", and see deletes with `lakemark \
         verify --mend`",
    )?;
    require(job.query.is_none(), "query", "the log has tables, not queries; set `table`")?;
    require(
        matches!(job.write_mode, WriteMode::Upsert | WriteMode::Append),
        "write_mode",
        "`capture = \"log\"` keeps the current table with \"upsert\", or the log of its changes \
         with \"append\"",
    )?;
    require(
        job.bookmark == BookmarkMode::Enable,
        "bookmark",
        "a log is always read from its slot",
    )?;
    require(
        !job.allow_row_security,
        "allow_row_security",
        "the log has the rows that row-level security hides, so the first copy needs them too",
    )?;

    let by_values = [
        ("filter", job.filter.is_some()),
        ("sql", job.sql.is_some()),
        ("transforms", !job.transforms.is_empty()),
        ("expect", !job.expect.is_empty()),
    ];
    match by_values.into_iter().find(|(_, is_set)| *is_set) {
        Some((key, _)) if job.write_mode == WriteMode::Upsert => Err((
            key,
            format!(
                "the log has only the key of a deleted row, so with `{key}` rows would stay that \
                 should go. Move it to a job with `source = \"table:JOB\"` and \
                 `on_upstream_removal = \"follow\"`"
            ),
        )),
        _ => Ok(()),
    }
}

/// Keeps the log's own columns whatever `select` says, and gives them their types.
pub(super) fn declare_columns(job: &JobFile, options: &mut ReadOptions) {
    if job.captures_log() && job.write_mode == WriteMode::Append {
        for (name, ty) in CHANGE_COLUMNS.into_iter().chain([(SEQUENCE, Type::String)]) {
            imply(options, name, Some(ty));
        }
    }
}
