//! The config's text with its variables filled in, and errors that name a line of it.

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::{Fault, JobFile, Variables, hints, triggers};
use crate::{Error, Result};

pub(super) struct Document<'a> {
    origin: &'a str,
    text: &'a str,
    root: Spanned<DeTable<'a>>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str, origin: &'a str, variables: &Variables) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut document = Self { origin, text, root: Spanned::new(0..0, DeTable::new()) };
        document.root = DeTable::parse(text).map_err(|error| document.toml_error(&error))?;
        let filled = variables.fill(document.root.get_mut());
        filled.map_err(|(offset, message)| document.error_at(offset, &message))?;
        Ok(document)
    }

    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(Deserializer::from(self.root.clone()))
            .map_err(|error| self.toml_error(&error))
    }

    fn toml_error(&self, error: &toml::de::Error) -> Error {
        self.error_at(error.span().map(|span| span.start), &hints::reworded(error.message()))
    }

    fn error_at(&self, offset: Option<usize>, message: &str) -> Error {
        let origin = self.origin;
        match offset {
            Some(offset) => {
                let line = self.text.as_bytes()[..offset].split(|&byte| byte == b'\n').count();
                Error::config(format!("{origin}, line {line}: {message}"))
            }
            None => Error::config(format!("{origin}: {message}")),
        }
    }

    pub(super) fn key_error(&self, path: &[&str], message: &str) -> Error {
        self.error_at(self.offset_of(path, 0).0, message)
    }

    /// The line is that of the job's own key, or else of the default that it has taken.
    pub(super) fn job_error(&self, name: &str, job: &JobFile, (key, message): Fault) -> Error {
        // Only `notify` is a list of tables, of which the first faulty one is meant.
        let entry = job.notify.iter().position(|entry| triggers::destination(entry).is_err());
        let find = |path: &[&str]| self.offset_of(path, entry.unwrap_or(0));
        let offset = match (find(&["jobs", name, key]), find(&["defaults", key])) {
            ((_, false), (offset, true)) | ((offset, _), _) => offset,
        };
        self.error_at(offset, &format!("job {name:?}: {message}"))
    }

    /// Where the deepest of these nested keys that exists is written, or if it is a list of tables,
    /// that `entry` of it. Also whether they all exist.
    fn offset_of(&self, path: &[&str], entry: usize) -> (Option<usize>, bool) {
        let mut table = Some(self.root.get_ref());
        let mut offset = None;
        for step in path {
            let Some((key, value)) =
                table.and_then(|table| table.iter().find(|(key, _)| key.get_ref() == step))
            else {
                return (offset, false);
            };
            let listed = value.get_ref().as_array().and_then(|entries| entries.get(entry));
            offset = match listed {
                Some(listed) if listed.get_ref().is_table() => Some(listed.span().start),
                _ => Some(key.span().start),
            };
            table = value.get_ref().as_table();
        }
        (offset, true)
    }
}
