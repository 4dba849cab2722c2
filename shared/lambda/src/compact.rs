//! The `compact` function.

use lakemark_core::Result;
use serde_json::{Value, json};

use crate::invocation::{Invocation, blame};

/// No job's fault keeps another from its turn. The first is the invocation's error.
pub(crate) async fn handle(invocation: &Invocation<'_>, payload: Value) -> Result<Value> {
    let project = invocation.project;
    let name = payload.get("job").map(|name| match name {
        Value::String(name) => name.clone(),
        other => other.to_string(),
    });
    let mut jobs = project.select(name.as_deref()).await?;
    // The first job may use all the time there is, so a different one goes first each time.
    let first = project.ports.random.next() as usize % jobs.len().max(1);
    jobs.rotate_left(first);

    let mut done = Vec::new();
    for job in &jobs {
        done.push(job.compact(false, &invocation.deadline).await.map_err(blame(job)));
    }
    Ok(json!({"compactions": done.into_iter().collect::<Result<Vec<_>>>()?}))
}
