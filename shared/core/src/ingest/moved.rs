//! Checking `moved_from`. Under a misspelt one every file would be new, and be loaded again.

use std::sync::atomic::Ordering::Relaxed;

use super::Loader;
use crate::{Error, Result};

impl Loader {
    pub(super) async fn check_move(&self) -> Result<()> {
        let source = self.settings.file_source()?;
        if !source.has_moved || self.has_checked_move.load(Relaxed) {
            return Ok(());
        }
        if self.ledger.any_bookmark(&source.label).await?.is_none()
            && let Some(key) = self.ledger.any_bookmark("").await?
        {
            return Err(Error::config(format!(
                "job {:?} has loaded no file from {}, which `moved_from` names. Its files have \
                 names such as {key}. Set `moved_from` to the part of that which was its source",
                self.settings.name, source.label
            )));
        }
        self.has_checked_move.store(true, Relaxed);
        Ok(())
    }
}
