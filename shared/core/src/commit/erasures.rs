//! The work file that has a job's erasures. The head names the current one.

use std::sync::Arc;

use super::Committer;
use crate::{Error, Result, ledger::Head, model::lock, ports::list_all, shape::Erasures};

impl Committer {
    /// `name` is that of [`Head::erasures`]. With none, it is their folder.
    pub(crate) fn erasures_location(&self, name: &str) -> String {
        self.settings.work_file(&format!("erasures/{name}"))
    }

    /// The name of the last file in the work folder, for a new head. Empty if there is none. It may be
    /// that of an erasure which did not finish, but someone has asked for that too.
    pub(crate) async fn last_erasures_file(&self) -> Result<String> {
        let folder = self.erasures_location("");
        let mut files = list_all(self.io.store.as_ref(), &folder, None).await?.into_iter();
        let last = files.rfind(|file| file.location.ends_with(".json"));
        Ok(last.map_or(String::new(), |file| file.location[folder.len()..].to_owned()))
    }

    /// Those that are in force at `head`. A file never changes, so the last one is kept.
    pub(crate) async fn erasures(&self, head: &Head) -> Result<Arc<Erasures>> {
        let (name, known) = lock(&self.last_erasures).clone();
        if head.erasures.is_empty() {
            return Ok(Arc::default());
        } else if name == head.erasures {
            return Ok(known);
        }
        let location = self.erasures_location(&head.erasures);
        let read: Arc<Erasures> = match self.manifests.read_work_json(&location).await {
            Err(_) if self.ledger.head().await?.value.erasures != head.erasures => {
                return Err(Error::conflict("rows were erased meanwhile"));
            }
            read => read?,
        };
        *lock(&self.last_erasures) = (head.erasures.clone(), read.clone());
        Ok(read)
    }
}
