//! Checking the folders that a job writes to, and that they are apart from all others.

use super::{Fault, JobFile, Settings, TableFormat, default_work_folder, job::Reader, require};
use crate::model::CatalogName;

impl Reader {
    /// The job's target and its work folder.
    pub(super) fn places(&self, job: &JobFile) -> Result<(String, String), Fault> {
        let written = job.target.as_deref().ok_or(("", "it needs a `target`".to_owned()))?;
        let target = self.around.table_folder(written).map_err(|message| ("target", message))?;
        if CatalogName::is_of_table_bucket(&target) {
            require(
                job.table_format == TableFormat::Iceberg,
                "target",
                "a table bucket holds only Iceberg; set `table_format = \"iceberg\"`",
            )?;
            require(
                job.work_folder.is_some(),
                "target",
                "a table bucket has no room for Lakemark's own files; set `work_folder` to an \
                 s3:// prefix",
            )?;
        }
        let work_folder = match &job.work_folder {
            Some(written) => {
                self.around.folder(written).map_err(|message| ("work_folder", message))?
            }
            None if target.trim_start_matches("s3://").matches('/').count() < 2 => {
                let message = "the target is a whole bucket or disk, with no room beside it; add a \
                    folder to it, or set `work_folder`";
                return Err(("target", message.into()));
            }
            None => default_work_folder(&target),
        };
        let is_one_kind = target.starts_with("s3://") == work_folder.starts_with("s3://");
        require(
            is_one_kind || job.table_format != TableFormat::Parquet,
            "work_folder",
            "a plain Parquet table and its `work_folder` must both be in S3, or both be folders",
        )?;
        Ok((target, work_folder))
    }
}

/// Refuses what is neither a path nor an `s3://` location.
pub(crate) fn check_folder(written: &str) -> Result<(), String> {
    match written.split_once("://") {
        None if written.is_empty() => Err("a location is empty".into()),
        None => Ok(()),
        Some(("s3", rest)) => {
            let bucket = rest.split('/').next().unwrap_or_default();
            let is_name = !bucket.is_empty()
                && bucket.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
            if ["--x-s3", "--xa-s3"].iter().any(|end| bucket.ends_with(end)) {
                Err(format!(
                    "{bucket} is a directory bucket, which lists files in no order and sends no \
                     events; use a general purpose bucket"
                ))
            } else if is_name {
                Ok(())
            } else {
                Err(format!("{written:?} names no bucket; write it as s3://BUCKET/PREFIX/"))
            }
        }
        Some((scheme, _)) => Err(format!(
            "{scheme}:// is not a place that Lakemark knows here; use a folder or s3://"
        )),
    }
}

pub(super) fn overlap(a: &str, b: &str) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

/// Refuses a job that would read its own output, or clean up among its input.
pub(crate) fn check_apart(job: &Settings) -> Result<(), String> {
    let (Some(target), work) = (job.target(), &job.work_folder) else { return Ok(()) };
    match job.source_folder() {
        Some(source) if target.starts_with(source) => Err(format!(
            "the target {target} is inside the source {source}, so its files would be loaded \
             again. Choose a target outside the source"
        )),
        Some(source) if source.starts_with(target) => Err(format!(
            "the source {source} is inside the target {target}. Choose a target of its own"
        )),
        Some(source) if overlap(source, work) => {
            Err(format!("the work folder {work} overlaps the source {source}. Set `work_folder`"))
        }
        _ if overlap(target, work) => {
            Err(format!("the work folder {work} overlaps the target {target}. Set `work_folder`"))
        }
        _ => Ok(()),
    }
}

/// Refuses a job that would write where one of the `earlier` ones does.
pub(super) fn check_neighbours(job: &Settings, earlier: &[Settings]) -> Result<(), Fault> {
    let places = |job: &Settings| {
        job.target().map(|_| [job.target.clone(), job.work_folder.clone()]).into_iter().flatten()
    };
    let clashes = |other: &&Settings| {
        places(other).any(|theirs| places(job).any(|ours| overlap(&ours, &theirs)))
    };
    match earlier.iter().find(clashes) {
        Some(other) => Err((
            "target",
            format!(
                "its target or work folder overlaps that of job {:?}; give each job its own",
                other.name
            ),
        )),
        None => Ok(()),
    }
}
