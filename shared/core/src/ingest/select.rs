//! Which of the files in a source a job loads, and how it reads each.

use std::sync::Arc;

use lakemark_formats::{Overlay, ReadOptions, SourceFile, Tz, same_name};

use super::Loader;
use crate::{
    config::{Delivery, FileSource, is_dms_full_load, is_hidden_folder},
    model::{Time, path_date},
    ports::Object,
    table::partition,
};

const TEMPORARY_ENDS: [&str; 12] = [
    ".tmp",
    ".temp",
    ".part",
    ".partial",
    ".filepart",
    ".crdownload",
    ".download",
    ".swp",
    ".crc",
    "._copying_",
    "~",
    "_$folder$",
];
const LITTER: [&str; 2] = ["thumbs.db", "desktop.ini"];

pub(crate) fn is_hidden_file(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.is_empty()
        || name.starts_with(['.', '_'])
        || name.starts_with("~$")
        || LITTER.contains(&name.as_str())
        || TEMPORARY_ENDS.iter().any(|end| name.ends_with(end))
}

/// The folders, with their last slash, and the name.
pub(super) fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

impl FileSource {
    /// The folders below the source that a routine scan lists. `None` if it lists all.
    pub(crate) fn recent_prefixes(&self, now: Time, zone: Tz) -> Option<Vec<String>> {
        Some(self.pattern.as_ref()?.recent_prefixes(now, self.look_back?, zone))
    }

    /// Why the file at `location` is not data for this job, if it is not.
    pub(crate) fn objection(&self, location: &str) -> Option<&'static str> {
        let Some(path) = location.strip_prefix(&self.root) else {
            return Some("it is outside the job's source");
        };
        let (folders, name) = split(path);
        if self.is_marker(location) {
            Some("it marks a delivery")
        } else if folders.split('/').any(is_hidden_folder) || is_hidden_file(name) {
            Some("its name is hidden or temporary")
        } else if !self.include.is_empty() && !self.include.iter().any(|glob| glob.matches(path)) {
            Some("it matches nothing in `include`")
        } else if self.exclude.iter().any(|glob| glob.matches(path)) {
            Some("it matches `exclude`")
        } else if self.pattern.as_ref().is_some_and(|pattern| pattern.columns(path).is_none()) {
            Some("it does not match `path_pattern`")
        } else {
            None
        }
    }

    pub(crate) fn admits(&self, location: &str) -> bool {
        self.objection(location).is_none()
    }

    /// As [`Self::objection`], with what a link leads to.
    pub(crate) fn objection_to(&self, file: &Object) -> Option<&'static str> {
        self.objection(&file.location).or_else(|| {
            let real = file.real_location.as_deref()?;
            // A delivery may announce only the link, and a path can supply columns.
            let gives_same_rows =
                || self.delivery.is_none() && self.columns(real) == self.columns(&file.location);
            if self.own_folders.iter().any(|folder| real.starts_with(folder)) {
                Some("a link leads from it into the job's own table, work folder or state")
            } else if self.admits(real) && gives_same_rows() {
                Some("a link leads from it to a file that the source has under its real name")
            } else {
                None
            }
        })
    }

    pub(crate) fn admits_file(&self, file: &Object) -> bool {
        self.objection_to(file).is_none()
    }

    /// Whether the file announces a delivery, as a marker or as a manifest.
    pub(crate) fn is_marker(&self, location: &str) -> bool {
        let Some(path) = location.strip_prefix(&self.root) else { return false };
        if split(path).0.split('/').any(is_hidden_folder) {
            return false;
        }
        match &self.delivery {
            Some(Delivery::Marker(name)) => split(path).1 == name,
            Some(Delivery::Manifest(glob)) => glob.matches(path),
            None => false,
        }
    }

    /// Whether `start_after` counts the file as loaded.
    pub(crate) fn predates(&self, object: &Object) -> bool {
        self.start_after.is_some_and(|start| object.modified <= start)
    }

    /// The columns that the file's path supplies.
    pub(crate) fn columns(&self, location: &str) -> Vec<(String, Option<String>)> {
        let path = self.path(location);
        let mut columns =
            self.pattern.as_ref().and_then(|pattern| pattern.columns(path)).unwrap_or_default();
        let of_folders = partition::of_path(path)
            .into_iter()
            .filter(|(name, _)| columns.iter().all(|(taken, _)| taken != name));
        columns.extend(of_folders.collect::<Vec<_>>());
        if let Some((name, date)) = self.path_date.as_ref().zip(path_date(location)) {
            columns.retain(|(other, _)| !same_name(other, name));
            columns.push((name.clone(), Some(date.to_string())));
        }
        columns
    }
}

impl Loader {
    /// How to read the file at `location`, whose path supplies these columns.
    pub(crate) fn source_file(
        &self,
        location: &str,
        mut supplied: Vec<(String, Option<String>)>,
    ) -> Arc<SourceFile> {
        let settings = &self.settings;
        let mut options = match &settings.changes.dms_full_load {
            Some(options) if is_dms_full_load(location) => options.clone(),
            _ => settings.read.clone(),
        };
        if options.chunk_bytes != self.io.tuning.chunk_bytes {
            options = Arc::new(ReadOptions {
                chunk_bytes: self.io.tuning.chunk_bytes,
                ..ReadOptions::clone(&options)
            });
        }

        let constants = settings.shaping.constants.iter();
        supplied.extend(constants.map(|(name, value)| (name.clone(), Some(value.clone()))));
        let name = split(location).1.to_owned();
        let (folder_bytes, overlay) = (self.settings.folder_bytes(), Overlay::default());
        Arc::new(SourceFile { name, supplied, folder_bytes, options, overlay })
    }
}
