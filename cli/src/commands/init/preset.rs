//! Recognising the files of an AWS service.

use std::path::Path;

use lakemark_backends::{Project, Setup};
use lakemark_core::{Result, config::known_presets, inspect::Preview, ports::Object, same_name};

use super::{quoted, samples, values};
use crate::context::{Context, one_job};

/// The smallest files may have no row, as one with only a control message has none.
const FILES_TRIED: usize = 3;
const ROWS_TRIED: usize = 20;

/// The preset under which some of the files `listed` in `root` give the rows that it expects.
pub(super) async fn recognise(
    context: &Context,
    root: &str,
    listed: &[Object],
) -> Result<Option<&'static str>> {
    let setup = Setup { state: Some("dynamodb://unused".to_owned()), ..context.bare_setup() };
    for (name, columns) in known_presets() {
        let text = format!(
            "[jobs.trial]\nsource = {}\ntarget = \"s3://unused/trial/\"\npreset = {name:?}",
            quoted(root)
        );
        let project = Project::from_text(&text, "a preset", Path::new("."), &setup)?;
        let job = one_job(&project, None).await?;
        let mut files = samples(listed.iter().filter(|file| job.admits(&file.location)));
        let largest = files.split_off(files.len().min(FILES_TRIED)).pop();
        for file in files.into_iter().chain(largest) {
            // Under the wrong preset, a file may well be unreadable.
            if job.glance(&file.location, ROWS_TRIED).await.is_ok_and(|it| fits(&it, &columns)) {
                return Ok(Some(name));
            }
        }
    }
    Ok(None)
}

fn fits(preview: &Preview, telling: &[String]) -> bool {
    let mut columns = preview.columns.iter().map(|column| &column.name);
    let is_telling = |column: &str| telling.iter().any(|name| same_name(name, column));
    preview.held.is_none()
        && columns.any(|column| is_telling(column) && !values(preview, column).is_empty())
}
