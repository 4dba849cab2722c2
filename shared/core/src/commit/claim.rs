//! An open batch's claims on source files, which it writes into their bookmarks.

use serde::{Deserialize, Serialize};

use super::OpenBatch;
use crate::{
    Result,
    ledger::{Bookmark, Entry, FileOutcome, FileRecord, Hold, Scope},
    ports::{Write, Written},
};

/// A batch's hold on one version of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) key: String,
    pub(crate) fingerprint: String,
    pub(crate) size: u64,
    /// How many workers have died with this version.
    pub(crate) deaths: u32,
    /// The entry that counts if this batch never does.
    pub(crate) counted: Option<Entry>,
    /// The bookmark's revision: as classified, and after the claim as written.
    pub(crate) revision: Option<u64>,
}

impl Claim {
    /// A record of this version that has no rows and no hash.
    pub(crate) fn record(&self, outcome: FileOutcome) -> FileRecord {
        let fingerprint = self.fingerprint.clone();
        let superseded = self.counted.clone();
        FileRecord {
            fingerprint,
            size: self.size,
            outcome,
            hash: None,
            rows: 0,
            replaces: false,
            superseded,
        }
    }
}

/// What a claim becomes when its file adds no rows.
pub(crate) struct Correction<'a> {
    pub(crate) claim: &'a Claim,
    /// What the file is held under. With `None` it is released.
    pub(crate) hold: Option<Hold>,
}

impl OpenBatch<'_> {
    fn bookmark_write(&self, scope: &Scope, claim: &Claim, entry: Option<Entry>) -> Result<Write> {
        let bookmark = Bookmark { entry, previous: claim.counted.clone() };
        self.committer.ledger.put(
            self.committer.ledger.bookmark_key(scope, &claim.key),
            claim.revision,
            &bookmark,
        )
    }

    fn entry(&self, claim: &Claim, held: Option<Hold>) -> Entry {
        Entry {
            fingerprint: claim.fingerprint.clone(),
            batch: self.id.clone(),
            held,
            deaths: claim.deaths,
        }
    }

    /// Returns the claims that won. If any outcome is unknown this fails, and the batch must be
    /// voided.
    pub(crate) async fn claim(&self, scope: &Scope, claims: Vec<Claim>) -> Result<Vec<Claim>> {
        let writes = claims
            .iter()
            .map(|claim| self.bookmark_write(scope, claim, Some(self.entry(claim, None))));
        let outcomes = self.committer.ledger.write(&writes.collect::<Result<Vec<_>>>()?).await?;
        let won = claims.into_iter().zip(outcomes).filter(|(_, outcome)| *outcome == Written::Done);
        Ok(won
            .map(|(claim, _)| Claim { revision: Some(claim.revision.unwrap_or(0) + 1), ..claim })
            .collect())
    }

    /// Corrects the claims on files that add no rows. It fails if any is no longer this batch's.
    pub(crate) async fn correct(
        &self,
        scope: &Scope,
        corrections: &[Correction<'_>],
    ) -> Result<()> {
        let writes = corrections.iter().map(|Correction { claim, hold }| {
            let entry = hold.clone().map(|hold| self.entry(claim, Some(hold)));
            self.bookmark_write(scope, claim, entry)
        });
        let outcomes = self.committer.ledger.write(&writes.collect::<Result<Vec<_>>>()?).await?;
        if outcomes.iter().all(|outcome| *outcome == Written::Done) {
            Ok(())
        } else {
            Err(self.lost())
        }
    }
}
