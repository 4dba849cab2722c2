//! Trying a change dry, asking about it, and telling of it in the right tense.

use lakemark_core::{Deadline, Result};
use serde::Serialize;

use crate::{args::Consent, context::Context};

/// Whether an outcome has come about, or is only what a dry run foresees.
#[derive(Clone, Copy)]
pub(super) enum Tense {
    Done,
    Would,
}

impl Tense {
    pub(super) fn of(dry_run: bool) -> Self {
        if dry_run { Self::Would } else { Self::Done }
    }

    pub(super) fn verb(self, past: &str, plain: &str) -> String {
        match self {
            Self::Done => past.to_owned(),
            Self::Would => format!("would {plain}"),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Answer<T> {
    pub(super) dry_run: bool,
    #[serde(flatten)]
    pub(super) outcome: T,
}

impl<T> Answer<T> {
    pub(super) fn words(&self, describe: impl Fn(&T, Tense) -> String) -> String {
        describe(&self.outcome, Tense::of(self.dry_run))
    }
}

/// Tries `act` dry, asks, and does it. The first argument of `act` is whether it is a dry run.
pub(super) async fn with_consent<T>(
    context: &Context,
    consent: Consent,
    act: impl AsyncFn(bool, &Deadline) -> Result<T>,
    describe: impl Fn(&T, Tense) -> String,
) -> Result<Answer<T>> {
    if consent.dry_run || !consent.yes {
        let outcome = act(true, &Deadline::new(None)).await?;
        if consent.dry_run {
            return Ok(Answer { dry_run: true, outcome });
        }
        context.confirm(&format!("This {}", describe(&outcome, Tense::Would)))?;
    }
    Ok(Answer { dry_run: false, outcome: act(false, context.start_writing()).await? })
}
