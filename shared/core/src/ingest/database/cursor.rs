//! How far a database has been read, in a way that loses no row that commits late.
//!
//! Every row below the *floor* is loaded. Rows from the floor on are read again by each run, and
//! sieved through the hashes of those already loaded. Each run leaves a *mark* at the greatest key
//! that it saw. The floor rises to a mark once `overlap` has passed and every transaction that was
//! open at that time has ended.

use lakemark_formats::Type;
use serde::{Deserialize, Serialize};

use super::{
    Reading, Stretch, Tally,
    deduplicator::{Hashes, RowDeduplicator},
};
use crate::{
    Error, Result,
    config::{DatabaseSource, WriteMode},
    model::Time,
    ports::{Bound, Moment, RowRange, Session, SortKey, TableShape},
};

/// Frequent runs leave no more than this many, so that they do not grow without end behind an open
/// transaction.
const MAX_MARKS: usize = 64;

/// A database job's bookmark, as the source checkpoint stores it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cursor {
    /// As `bookmark_keys` would spell them.
    keys: Vec<String>,
    /// The columns that tell one row from another.
    identity: Vec<String>,
    floor: Option<Bound>,
    marks: Vec<Mark>,
    /// The loaded rows from the floor on.
    seen: Hashes,
}

/// The greatest key in one snapshot, with the server's time and next transaction id then.
#[derive(Clone, Serialize, Deserialize)]
struct Mark {
    key: Bound,
    time: Time,
    next_id: u64,
}

impl Mark {
    /// Whether a snapshot at `moment` has every row that will ever sort before this mark.
    fn is_passed(&self, moment: &Moment, source: &DatabaseSource) -> bool {
        moment.now >= self.time + source.overlap
            && moment.oldest_id >= self.next_id
            && moment.oldest_start.is_none_or(|start| start > self.time)
    }
}

/// Makes ranges of rows in the order of the keys.
struct Order {
    keys: Vec<SortKey>,
    until_now: bool,
}

impl Order {
    fn new(keys: Vec<SortKey>, shape: &TableShape) -> Self {
        let first = keys[0];
        // One row dated in the future would otherwise raise the floor above every row until then.
        let until_now = !first.descending && shape.columns[first.column].ty == Type::Timestamp;
        Self { keys, until_now }
    }

    fn onward(&self, from: &Option<Bound>) -> RowRange {
        self.between(from, &None)
    }

    fn between(&self, from: &Option<Bound>, before: &Option<Bound>) -> RowRange {
        RowRange {
            keys: self.keys.clone(),
            from: from.clone(),
            before: before.clone(),
            until_now: self.until_now,
        }
    }
}

impl Cursor {
    /// The `stored` cursor if it still suits the source, or a new one if there is none.
    pub(super) fn continuing(
        stored: Option<Self>,
        shape: &TableShape,
        keys: &[SortKey],
        mode: WriteMode,
    ) -> Result<Self> {
        let name = |index: usize| shape.columns[index].name.clone();
        let spelt: Vec<_> = keys
            .iter()
            .map(|key| name(key.column) + if key.descending { " desc" } else { "" })
            .collect();

        let Some(mut cursor) = stored else {
            // An upsert is to notice any change. An append must not take an updated row for a new
            // one.
            let is_keyed = mode != WriteMode::Upsert && !shape.primary_key.is_empty();
            let identifies = |index: &usize| {
                !is_keyed
                    || shape.primary_key.contains(index)
                    || keys.iter().any(|key| key.column == *index)
            };
            return Ok(Self {
                keys: spelt,
                identity: (0..shape.columns.len()).filter(identifies).map(name).collect(),
                ..Self::default()
            });
        };

        if cursor.keys != spelt {
            return Err(Error::config(format!(
                "the bookmark was made with other keys than {spelt:?}. \
                 Set `bookmark_keys` back, or start again with `lakemark reset`"
            )));
        }
        if mode == WriteMode::Upsert {
            cursor.identity = (0..shape.columns.len()).map(name).collect();
        }
        match cursor
            .identity
            .iter()
            .find(|name| shape.columns.iter().all(|column| column.name != **name))
        {
            Some(lost) if !cursor.seen.is_empty() => Err(Error::config(format!(
                "the source has lost the column {lost:?}, by which loaded rows are recognised. \
                 Select it again, or start again with `lakemark reset`"
            ))),
            _ => Ok(cursor),
        }
    }

    /// With `may_step`, a long read is cut into steps that each commit their cursor.
    pub(super) async fn plan(
        &self,
        session: &dyn Session,
        source: &DatabaseSource,
        keys: Vec<SortKey>,
        may_step: bool,
        tally: &mut Tally,
    ) -> Result<Reading> {
        let moment = session.moment();
        let order = Order::new(keys, session.shape());
        let mut next = self.past_marks(session, source, &order, &moment).await?;

        // Whatever the marks say, the floor keeps within `overlap_rows` of the end.
        let limit = session
            .key_at(&order.onward(&next.floor), source.overlap_rows, true)
            .await?
            .filter(|key| Some(key) != next.floor.as_ref());
        let is_cut = limit.is_some();
        next.floor = limit.or(next.floor);

        // The rows that the floor has risen past are read for the last time.
        let mut stretches = Vec::new();
        if next.floor != self.floor {
            let settled = order.between(&self.floor, &next.floor);
            if may_step && let Some(step) = self.first_step(session, source, &settled).await? {
                return Ok(step);
            }
            stretches.push(Stretch { range: settled, is_tracked: false });
        }

        if is_cut && self.may_meet_late_rows(&moment) {
            tally.warn(format!(
                "more than overlap_rows = {} rows are within the overlap, \
                 so one that commits late behind them would be missed",
                source.overlap_rows
            ));
        }
        self.warn_of_null_keys(session, &order.keys, tally).await?;

        let unsettled = order.onward(&next.floor);
        if let Some(greatest) = session.key_at(&unsettled, 0, true).await? {
            next.leave_mark(greatest, &moment);
        }
        let range = RowRange { until_now: false, ..unsettled };
        stretches.push(Stretch { range, is_tracked: true });
        Ok(Reading { stretches, next: Some(next), is_last: true })
    }

    /// This cursor with its floor at the last mark that `moment` has passed.
    async fn past_marks(
        &self,
        session: &dyn Session,
        source: &DatabaseSource,
        order: &Order,
        moment: &Moment,
    ) -> Result<Self> {
        let mut next = self.clone();
        if let Some(last) = self.marks.iter().rposition(|mark| mark.is_passed(moment, source)) {
            next.floor = Some(self.marks[last].key.clone());
            next.marks.drain(..=last);
        }

        // A mark that the limit has overtaken is not to lower the floor.
        if self.floor.is_some() && next.floor != self.floor {
            let risen_past = order.between(&self.floor, &next.floor);
            if session.key_at(&risen_past, 0, false).await?.is_none() {
                next.floor.clone_from(&self.floor);
            }
        }
        Ok(next)
    }

    /// A reading of only the start of `settled`, if that has too many rows for one step.
    async fn first_step(
        &self,
        session: &dyn Session,
        source: &DatabaseSource,
        settled: &RowRange,
    ) -> Result<Option<Reading>> {
        let end = session.key_at(settled, source.overlap_rows * 2, false).await?;
        if end.is_none() || end == self.floor {
            return Ok(None);
        }
        let range = RowRange { before: end.clone(), ..settled.clone() };
        Ok(Some(Reading {
            stretches: vec![Stretch { range, is_tracked: false }],
            next: Some(Self { floor: end, ..self.clone() }),
            is_last: false,
        }))
    }

    /// Whether a transaction is open or, where the server does not tell, an earlier mark is still
    /// waiting.
    fn may_meet_late_rows(&self, moment: &Moment) -> bool {
        let is_any_open = moment.oldest_id < moment.next_id || moment.oldest_start.is_some();
        is_any_open || (moment.next_id == 0 && !self.marks.is_empty())
    }

    async fn warn_of_null_keys(
        &self,
        session: &dyn Session,
        keys: &[SortKey],
        tally: &mut Tally,
    ) -> Result<()> {
        let count = session.count_null_keys(keys).await?;
        if count > 0 {
            tally.warn(format!(
                "{count} row(s) have a null in {}, and are not loaded. \
                 Fill it in, or choose other `bookmark_keys`",
                self.keys.join(", ")
            ));
        }
        Ok(())
    }

    /// Leaves a mark at `key`, unless the last mark or the floor is there already.
    fn leave_mark(&mut self, key: Bound, moment: &Moment) {
        let latest = self.marks.last().map(|mark| &mark.key).or(self.floor.as_ref());
        if latest != Some(&key) {
            self.marks.truncate(MAX_MARKS - 1);
            self.marks.push(Mark { key, time: moment.now, next_id: moment.next_id });
        }
    }

    /// A deduplicator that holds back the rows that this cursor has seen.
    pub(super) fn deduplicator(&self, shape: &TableShape) -> RowDeduplicator {
        let identity = self
            .identity
            .iter()
            .filter_map(|name| shape.columns.iter().position(|column| column.name == *name))
            .collect();
        RowDeduplicator::new(identity, &self.seen)
    }

    /// This cursor without the seen rows that `deduplicator` has not met, so that one which comes
    /// back is loaded.
    pub(super) fn without_deleted(self, deduplicator: RowDeduplicator) -> Self {
        Self { seen: deduplicator.still_there(self.seen), ..self }
    }

    /// This cursor with the rows that `deduplicator` has tracked in place of those that it had
    /// seen.
    pub(super) fn having_seen(self, deduplicator: RowDeduplicator) -> Self {
        Self { seen: deduplicator.into_seen(), ..self }
    }
}
