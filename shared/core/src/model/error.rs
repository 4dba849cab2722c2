//! Errors, sorted by what the caller should do about them.

use std::fmt;

use arrow::error::ArrowError;
use lakemark_formats::{BadContent, Needs, ParquetError};

use super::{Cause, HoldCode};

/// What went wrong, in words that name the object, the cause and the next step.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// For bad content: the columns at fault.
    columns: Vec<String>,
    row: Option<usize>,
    outgrown: Option<Box<Outgrown>>,
    /// The statements that would mend it, which the message ends with.
    sql: Vec<String>,
}

/// Rows need wider columns. Their batch must start again once those have been widened.
#[derive(Clone, Debug)]
pub(crate) struct Outgrown {
    pub(crate) needs: Needs,
    /// The columns are those of a query's source, and not the table's.
    pub(crate) is_of_source: bool,
}

/// The remedy for an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The arguments or the config must change.
    Config,
    /// Someone must mend something outside the config: a permission, a bucket, a restored table.
    Blocked,
    /// Trying again may work. A write that failed this way may have landed, or may yet.
    Transient,
    /// The file is not there.
    Missing,
    /// The file is no longer the version that was asked for.
    Changed,
    /// The file may not be read, or not yet: it is forbidden or archived.
    Unreadable,
    /// The file cannot be loaded as it is.
    Content,
    /// Another worker got there first, so the work must be prepared again.
    Conflict,
    /// The deadline came, or the work was cancelled.
    Stopped,
    /// A fault in Lakemark.
    Bug,
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            columns: Vec::new(),
            row: None,
            outgrown: None,
            sql: Vec::new(),
        }
    }

    pub fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub fn blocked(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Blocked, message)
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn content(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Content, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn bug(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Bug, format!("internal error: {cause}. Please report this as a bug"))
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn is(&self, kind: ErrorKind) -> bool {
        self.kind == kind
    }

    pub(crate) fn outgrown(&self) -> Option<&Outgrown> {
        self.outgrown.as_deref()
    }

    /// Adds what `later` rows have outgrown in the same schema, so that one rewrite serves both.
    pub(crate) fn gather(&mut self, later: Self) {
        if let Some((ours, theirs)) = self.outgrown.as_mut().zip(later.outgrown)
            && ours.is_of_source == theirs.is_of_source
        {
            ours.needs.merge(theirs.needs);
        }
    }

    /// Says which row of a record batch is at fault.
    pub fn at_row(self, row: usize) -> Self {
        Self { row: Some(row), ..self }
    }

    pub fn row(&self) -> Option<usize> {
        self.row
    }

    /// Names the row at fault, if there is one, now that the number before its batch is known.
    pub(crate) fn after_rows(mut self, earlier: u64) -> Self {
        match self.row.take() {
            Some(row) => self.about(format_args!("row {}", earlier + row as u64 + 1)),
            None => self,
        }
    }

    /// Adds `words` to the end of the message.
    pub(crate) fn and(self, words: impl fmt::Display) -> Self {
        Self { message: format!("{}{words}", self.message), ..self }
    }

    /// Ends the message with the `statements` that would mend the fault.
    pub(crate) fn with_sql(self, statements: Vec<String>) -> Self {
        Self { sql: statements.clone(), ..self.and(format_args!(": {}", statements.join(" "))) }
    }

    pub fn sql(&self) -> &[String] {
        &self.sql
    }

    /// Says whose values or type are at fault.
    pub fn in_column(mut self, column: &str) -> Self {
        self.columns.push(column.to_owned());
        self
    }

    pub(crate) fn names_column(&self) -> bool {
        !self.columns.is_empty()
    }

    /// The cause of the hold that this error leads to.
    pub(crate) fn cause(&self, code: HoldCode) -> Cause {
        Cause { code, columns: self.columns.clone() }
    }

    /// Puts the job's name into the advice of a reader, which does not know it.
    pub(crate) fn of_job(self, name: &str) -> Self {
        let command = format!("lakemark schema {} ", shell_word(name));
        Self { message: self.message.replace("lakemark schema JOB ", &command), ..self }
    }

    /// Names what the error is about.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }
}

impl From<BadContent> for Error {
    fn from(bad: BadContent) -> Self {
        let kind = if bad.is_of_options { ErrorKind::Config } else { ErrorKind::Content };
        let error = Self::new(kind, bad.to_string());
        Self { columns: bad.columns, ..error }
    }
}

impl From<Outgrown> for Error {
    fn from(outgrown: Outgrown) -> Self {
        Self { outgrown: Some(Box::new(outgrown)), ..Self::conflict("rows need wider columns") }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::bug(error)
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        Self::bug(error)
    }
}

/// Turns [`ErrorKind::Missing`] into `None`.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is(ErrorKind::Missing) => Ok(None),
        other => other.map(Some),
    }
}

/// For tidying that someone else will repeat: its failure is worth a line in the log, but not the
/// work's outcome.
pub(crate) fn warn_on_error<T>(what: &str, result: Result<T>) {
    if let Err(error) = result {
        tracing::warn!("could not {what}, which is left for later: {error}");
    }
}

/// `text` as one word of a command that a message suggests.
pub(crate) fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_alphanumeric() || "_-.=/:@".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The first few of `names`, for a message.
pub(crate) fn some_of(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 10;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| name.to_string()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
