//! Reading loaded files again, in one batch whose rows take the place of theirs.

use std::collections::BTreeSet;

use super::{
    Load, Tally,
    progress::{BatchProgress, Ending, Part},
};
use crate::{
    Error, Result,
    commit::{Basis, Claim, FileStatus},
    config::WriteMode,
    ledger::Head,
    ports::Object,
};

impl Load<'_> {
    /// `select` chooses the files as of a head, in the order of their loads. An upsert must be given
    /// all that its table was made from.
    pub(crate) async fn reread(
        &self,
        select: impl AsyncFn(&Head) -> Result<Vec<Object>>,
        tally: &mut Tally,
    ) -> Result<Ending> {
        let once = async |_: &mut Tally| {
            let basis = self.settled_basis().await?;
            self.reread_once(select(&basis.head).await?, &basis).await
        };
        let attempt = async || self.widening(tally, once).await;
        Box::pin(self.loader.committer.until_committed(self.deadline, attempt)).await
    }

    async fn reread_once(&self, files: Vec<Object>, basis: &Basis) -> Result<Ending> {
        let (loader, source) = (self.loader, self.loader.settings.file_source()?);
        let mut parts = Vec::new();
        for (object, state) in files.iter().zip(self.classify(&files).await?) {
            let key = source.key(&object.location);
            match state.file_status(loader.runtime.now(), &object.fingerprint, |_| false) {
                FileStatus::Resume(id) => {
                    let ending = self.resume(&id, basis).await?;
                    let settled: BTreeSet<_> = ending.settled.iter().collect();
                    // Otherwise it was another load's, or another reload's.
                    if ending.is_handed_over
                        || (ending.has_reread
                            && files.iter().all(|it| settled.contains(&it.location)))
                    {
                        return Ok(ending);
                    }
                    return Err(Error::conflict(format!("{key} was being loaded")));
                }
                FileStatus::Busy => {
                    return Err(Error::conflict(format!(
                        "{key} is being loaded; try again when that is done"
                    )));
                }
                _ if state.sequence > basis.head.sequence => {
                    return Err(Error::conflict(format!("{key} was loaded or unloaded meanwhile")));
                }
                _ if state.counted.is_none() => continue,
                _ => {}
            }
            let claim = Claim {
                key,
                fingerprint: object.fingerprint.clone(),
                size: object.size,
                deaths: 0,
                counted: state.counted,
                revision: state.revision,
            };
            let (location, supplied) = (object.location.clone(), source.columns(&object.location));
            parts.push(Part { claim, location, supplied, is_marker: false, deletes: None });
        }
        if parts.is_empty() {
            return Ok(Ending::default());
        }

        let upserts = self.mode == WriteMode::Upsert;
        let mut progress = BatchProgress::new(self, basis, parts, upserts, None);
        progress.rereads = true;
        progress.manifest.replaces_all = upserts;
        // Any other upsert meanwhile would lose its rows, and must make this one start again.
        progress.follows = upserts.then(|| basis.head.checkpointed_by.clone());
        self.transact(&basis.head, async |batch| progress.start(loader, batch, basis).await).await
    }
}
