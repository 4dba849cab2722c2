//! The world as `lakemark-core` sees it: S3 and folders, DynamoDB and SQLite, queues, databases and
//! destinations.
//! [`Project`] builds them from a config.
//!
//! It serves Lakemark's own crates, and is no stable interface.

mod aws;
mod database;
mod folder;
mod http;
mod notifier;
mod project;
mod router;
mod secrets;
mod sqlite;
mod stack;
mod system;

pub use aws::{Aws, DynamoLedger, Finding, S3Store, Sqs, follow_events};
pub use folder::FolderStore;
pub use lakemark_sql::DataFusion;
pub use project::{OneJob, Project, Setup, ambient_variables, variable};
pub use sqlite::SqliteLedger;
pub use stack::{Deployment, StackParameters};
pub use system::SystemClock;

use lakemark_core::{Error, Result};

/// What a write does about a file that is there already.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfExists {
    Replace,
    Keep,
}

/// Runs file or SQLite calls where they hold up no lease.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::bug)?
}

/// An error with its causes, each said once.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
