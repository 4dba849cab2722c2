//! The values that every layer shares. Nothing here does any I/O.

mod bins;
pub(crate) mod catalog_name;
mod cause;
pub(crate) mod checksum;
mod column;
pub(crate) mod data_file;
mod date_part;
pub(crate) mod deadline;
pub(crate) mod digest;
pub(crate) mod error;
mod id;
mod message;
mod outcome;
mod path_date;
mod path_pattern;
pub(crate) mod rows;
mod runtime;
mod schedule;
mod search;
pub mod sql;
mod table_name;
mod transform;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use bins::bins;
pub use catalog_name::CatalogName;
pub use cause::{Cause, HoldCode};
pub use column::Column;
pub(crate) use column::columns;
pub(crate) use data_file::{DataFile, Deletes, RowCounts, add_counts};
pub(crate) use date_part::DatePart;
pub(crate) use error::Outgrown;
pub(crate) use id::{BatchId, RunId, WorkerId};
pub use message::{EventKind, Message};
pub(crate) use outcome::Reached;
pub use outcome::{Creation, Race};
pub(crate) use path_date::path_date;
pub(crate) use path_pattern::PathPattern;
pub use runtime::{Clock, Random, Time};
pub(crate) use runtime::{Runtime, id_prefix, time_of_id};
pub(crate) use schedule::Schedule;
pub(crate) use search::first_not;
pub use table_name::TableName;
pub use transform::Transform;

/// What these locks guard stays sound if a decoder panics while one is held.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
