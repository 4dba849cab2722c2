//! Why a file is held, in a form that code can act on.

use serde::{Deserialize, Serialize};

/// What the words of a hold's reason say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub code: HoldCode,
    /// The columns, or the paths of nested fields, whose values or types are at fault.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
}

/// The kinds of reason for which a file is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldCode {
    /// It cannot be loaded under the job's options.
    Content,
    /// It is forbidden or archived.
    Unreadable,
    /// It is a marker or manifest whose files are not as it says.
    Delivery,
    /// It is a loaded file under a new name.
    Moved,
    /// A function lacks the time or the memory for it.
    TooLarge,
}

impl From<HoldCode> for Cause {
    fn from(code: HoldCode) -> Self {
        Self { code, columns: Vec::new() }
    }
}

impl Cause {
    pub(crate) fn concerns(&self, column: &str) -> bool {
        self.columns.iter().any(|path| is_within(path, column) || is_within(column, path))
    }
}

/// Whether `path`, a key of `_rescued`, names `column` or a nested or repeated value of it.
pub(crate) fn is_within(path: &str, column: &str) -> bool {
    path.strip_prefix(column)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[', '#']))
}
