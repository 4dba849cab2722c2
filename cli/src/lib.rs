//! The `lakemark` command. Call [`main`] from a binary of your own to give it [`Transform`]s;
//! `examples/transform.rs` shows how.

#![warn(missing_docs)]

mod args;
mod commands;
mod context;
mod help;
mod terminal;

use std::{process::ExitCode, sync::Arc};

use args::{Cli, Command};
use clap::FromArgMatches;
use context::Context;
use lakemark_core::{Error, ErrorKind, Result};
pub use lakemark_core::{Transform, arrow};

/// The exit code for a bad config, which is also clap's for bad arguments.
const BAD_USAGE: u8 = 2;

/// Runs the command that the process's arguments give.
pub fn main(transforms: Vec<Arc<dyn Transform>>) -> ExitCode {
    let arguments = Cli::from_arg_matches(&help::command().get_matches());
    let Cli { command, global } = arguments.unwrap_or_else(|error| error.exit());
    terminal::start_log();
    let context = Context::new(global, transforms);

    match run(command, &context) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            tracing::error!("{error}");
            if error.is(ErrorKind::Config) { ExitCode::from(BAD_USAGE) } else { ExitCode::FAILURE }
        }
    }
}

fn run(command: Command, context: &Context) -> Result<bool> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()
        .map_err(|cause| Error::blocked(format!("cannot start: {cause}")))?;
    let outcome = runtime.block_on(async {
        context.handle_signals();
        commands::dispatch(command, context).await
    });

    // A reader that was given up on may still be waiting for its store.
    runtime.shutdown_background();
    outcome
}
