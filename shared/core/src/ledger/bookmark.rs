//! Bookmarks: for each source file, the version that was claimed last and the one that counted
//! before it.

use serde::{Deserialize, Serialize};

use super::{JobLedger, SHARDS, Stored, batch::is_default, shard_kind};
use crate::{
    Result,
    model::{BatchId, RunId},
    ports::{Key, Span},
};

/// One batch's claim on one version of a file. It counts only while that batch is published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) fingerprint: String,
    pub(crate) batch: BatchId,
    /// The file adds no rows, for as long as this lasts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) held: Option<Hold>,
    /// How many workers died while they had claimed this version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) deaths: u32,
}

/// The ledger's item for one source key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    /// `None` once a claim is released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) entry: Option<Entry>,
    /// What counted when `entry` was written. Never a held entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) previous: Option<Entry>,
}

/// The ledger's item for a content hash: the file that has this content, and the batch that entered it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) key: String,
    pub(crate) batch: BatchId,
}

/// Whose bookmarks are meant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scope {
    #[default]
    Job,
    /// Those of one run that loads files again on purpose, but only once.
    Run(RunId),
}

/// How long a hold lasts, besides until its file changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hold {
    /// It binds only workers with a deadline: the file is too long for them, or kills them.
    #[serde(rename = "needs the CLI")]
    NeedsCli,
    /// It binds nobody, since its cause can end without the file changing.
    #[serde(rename = "until the next run")]
    UntilNextRun,
    /// The content is bad under the reading options that have this digest.
    #[serde(untagged)]
    UnderOptions(String),
}

impl Scope {
    fn kind(&self) -> String {
        match self {
            Self::Job => "file".to_owned(),
            Self::Run(run) => format!("file@{run}"),
        }
    }
}

impl JobLedger {
    pub(crate) fn bookmark_key(&self, scope: &Scope, key: &str) -> Key {
        self.sharded_key(&scope.kind(), key)
    }

    pub(crate) async fn bookmarks(
        &self,
        scope: &Scope,
        keys: &[&str],
    ) -> Result<Vec<Option<Stored<Bookmark>>>> {
        self.get_sharded(&scope.kind(), keys).await
    }

    /// Some key that starts with `prefix` and has a bookmark.
    pub(crate) async fn any_bookmark(&self, prefix: &str) -> Result<Option<String>> {
        // DynamoDB takes no empty key.
        let between = Some((prefix.to_owned(), format!("{prefix}{}", char::MAX)))
            .filter(|_| !prefix.is_empty());
        for shard in 0..SHARDS {
            let span = Span {
                between: between.clone(),
                limit: Some(1),
                ..self.span(&shard_kind(&Scope::Job.kind(), shard))
            };
            if let Some((key, _)) = self.range_raw(&span).await?.pop() {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    pub(crate) fn content_key(&self, hash: &str) -> Key {
        self.sharded_key("content", hash)
    }

    /// Deletes the bookmarks of a run that ended long ago.
    pub(crate) async fn drop_run_bookmarks(&self, run: &RunId) -> Result<()> {
        let kind = Scope::Run(run.to_owned()).kind();
        for shard in 0..SHARDS {
            let span = self.span(&shard_kind(&kind, shard));
            let found = self.range::<Bookmark>(&span).await?.into_iter();
            self.delete(found.map(|(sort, stored)| {
                (Key { partition: span.partition.clone(), sort }, stored.revision)
            }))
            .await?;
        }
        Ok(())
    }
}
