//! Delta at reader 1, writer 2.
//!
//! The log is handled here, and not by `delta_kernel`, because the kernel blocks and runs threads
//! of its own, which a seeded simulation cannot repeat.

mod action;
mod change;
mod checkpoint;
mod entry;
mod header;
mod log;
mod schema;

pub(super) use header::Header;
pub(super) use log::Log;
