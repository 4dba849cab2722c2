//! Loads that outgrow their table. Such a batch is given up, the columns are widened in a batch of
//! their own, and the load starts again.

use lakemark_formats::{Needs, is_at_or_below};

use super::{Load, Tally};
use crate::{
    Error, ErrorKind, Result,
    commit::Begin,
    ledger::BatchKind,
    model::{Outgrown, Reached, lock},
    rewrite::{Recipe, Rewritten, TableRewrite, Turn, Widen},
};

/// Each one changes a type or rules a column out, so this many are the sign of a fault.
const MAX_WIDENINGS: usize = 200;

impl Load<'_> {
    /// Makes `attempt`, and makes it again after each widening that it calls for.
    pub(super) async fn widening<T>(
        &self,
        tally: &mut Tally,
        mut attempt: impl AsyncFnMut(&mut Tally) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..MAX_WIDENINGS {
            let error = match attempt(tally).await {
                Err(error) => error,
                done => return done,
            };
            let Some(Outgrown { needs, is_of_source }) = error.outgrown().cloned() else {
                return Err(error);
            };
            self.is_widening.set(true);
            match is_of_source {
                true => self.loader.committer.widen_source(&needs).await?,
                false => Box::pin(self.widen_table(needs, tally)).await?,
            }
            self.deadline.check(&self.loader.runtime)?;
            self.is_widening.set(false);
        }
        Err(Error::bug("widening columns does not end"))
    }

    /// Meets `needs`, unless another rewrite is under way. That is then seen to its end instead.
    async fn widen_table(&self, mut needs: Needs, tally: &mut Tally) -> Result<()> {
        let committer = &self.loader.committer;
        let rewritten = match Turn::next(committer, self.deadline).await? {
            Turn::Saved(id) => {
                committer.transact(Begin::Resume(&id), self.deadline, TableRewrite::resume).await?
            }
            Turn::Free { has_waited: true } => return Ok(()),
            Turn::Free { .. } => {
                let keys = self.known_primary_key().await?;
                needs.rule_out(|path| keys.iter().any(|key| is_at_or_below(key, path)));
                let head = committer.claimed_head().await?;
                let begin = Begin::New { head: &head, kind: BatchKind::Rewrite, run: self.run };
                let rewrite = TableRewrite::new(Recipe::Widen(Widen::new(needs)));
                committer
                    .transact(begin, self.deadline, async |batch| rewrite.prepare(batch).await)
                    .await?
            }
        };
        match self.account_for_rewrite(rewritten, tally) {
            Reached::End => Ok(()),
            Reached::Deadline => Err(Error::new(
                ErrorKind::Stopped,
                "the time ran out while columns were being widened. The next run goes on with that",
            )),
        }
    }

    pub(super) fn account_for_rewrite(
        &self,
        rewritten: Option<Rewritten>,
        tally: &mut Tally,
    ) -> Reached {
        self.has_begun.set(true);
        let Some(Rewritten { recipe, .. }) = rewritten else { return Reached::Deadline };
        let Recipe::Widen(Widen { widenings, unmet, .. }) = recipe else { return Reached::End };
        for widening in widenings {
            tracing::info!("widened {widening}");
            tally.count_widened(widening.to_string());
        }
        for path in unmet {
            tally.warn(format!(
                "{path} is not widened: it is a key, the table is append-only, or no type holds \
                 both its values and the new ones exactly"
            ));
            lock(&self.loader.never_widened).insert(path);
        }
        Reached::End
    }
}
