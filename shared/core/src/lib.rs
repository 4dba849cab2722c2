//! Jobs, bookmarks, commits, tables, runs and triggers. This crate reaches the world only through
//! [`ports`].
//!
//! [`Job`] is a facade. [`Job::arrive`] and [`Job::run`] hand files to `scheduler`, which has
//! `ingest` convert them and `commit` publish them to the log in `table`. The modules are layers
//! whose imports point one way; `docs/architecture.md` draws them.
//!
//! It serves Lakemark's own crates, and is no stable interface, apart from [`Transform`].

mod commit;
pub mod config;
mod erase;
mod ingest;
pub mod inspect;
mod job;
mod ledger;
mod maintenance;
mod model;
mod notify;
pub mod ports;
pub mod query;
mod rewrite;
mod scheduler;
mod shape;
mod table;
#[cfg(test)]
mod testing;
mod write;

pub use arrow;
pub use erase::{Erased, NotErased, erase};
pub use ingest::{Comparison, DifferingRange, Failure, FileCounts, RowTotals, SlotReport, Tally};
pub use job::{Job, Surveyed};
pub use lakemark_formats::{
    Alteration, ColumnChange, Field, ReadOptions, Type, render, render::hex, same_name,
};
pub use ledger::{HeldFile, SchemaChange};
pub use maintenance::{
    Adopted, Altered, ChangedColumn, Cleaned, Compacted, ErasedTable, FileRows, Marked, Recovered,
    ReloadRequest, Reloaded, Repaired, Repartitioned, RewindRequest, RewindTo, Rewinding,
    SkipRequest,
};
pub use model::{
    Cause, EventKind, HoldCode, Message, Transform,
    deadline::Deadline,
    error::{Error, ErrorKind, Result},
};
pub use scheduler::{Outcome, Request, Run, Trigger, Work, Worked};
pub use shape::sign;
