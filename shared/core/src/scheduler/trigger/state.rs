//! Where each of a job's triggers stands.

use std::{collections::BTreeMap, time::Duration};

use lakemark_formats::Tz;
use serde::{Deserialize, Serialize};

use super::update::Seen;
use crate::{
    config::{Settings, Waits},
    model::{Schedule, Time},
};

/// A job's first tick fires a slot that is no older than this.
const TICK: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TriggerState {
    /// Every slot up to this has fired.
    scheduled_to: Option<Time>,
    pub(crate) arrival: Signal,
    pub(super) update: Signal,
    /// By the name that the config gives.
    pub(super) tables: BTreeMap<String, Seen>,
    /// The run for the last update did not finish, and another is due then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) update_again_at: Option<Time>,
    reconciled: Option<Time>,
    /// Events may have been lost.
    pub(crate) wants_reconciling: bool,
    pub(super) continue_at: Option<Time>,
    /// The continuous runs in a row that failed or found nothing.
    pub(super) idle_runs: u32,
    pub(super) watched_since: Option<Time>,
    /// The start of the last gap in the data that people were told of.
    pub(super) stale_since: Option<Time>,
}

/// News that fires a run once things are quiet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Signal {
    /// No earlier than the last news that has not fired.
    latest: Option<Time>,
    fired: Option<Time>,
}

impl Signal {
    /// The time is rounded up, so that a burst of events writes once and not once each.
    pub(crate) fn note(&mut self, now: Time, waits: Waits) {
        if self.latest.is_none_or(|latest| latest < now && !waits.quiet.is_zero()) {
            self.latest = Some(now + waits.quiet / 20);
        }
    }

    pub(super) fn fire(&mut self, now: Time, waits: Waits) -> bool {
        let is_due = self.latest.is_some_and(|latest| latest + waits.quiet <= now)
            && self.fired.is_none_or(|fired| fired + waits.min_interval <= now);
        if is_due {
            *self = Self { latest: None, fired: Some(now) };
        }
        is_due
    }
}

impl TriggerState {
    /// The earliest time at which a trigger may fire or the table may count as stale. The start of
    /// time stands for every tick.
    pub(super) fn next_due(&self, settings: &Settings, loaded_at: Option<Time>) -> Option<Time> {
        let (triggers, always) = (&settings.triggers, Time::default());
        let is_watching = triggers.on_update.is_some()
            || (triggers.on_arrival.is_some() && self.arrival.latest.is_some())
            || (triggers.reconcile.is_some() && self.wants_reconciling);
        let slot = triggers.schedule.as_ref().and_then(|schedule| match self.scheduled_to {
            Some(last) => schedule.next_after(last, settings.read.time_zone),
            None => Some(always),
        });
        let since = loaded_at.or(self.watched_since).unwrap_or(always);
        let times = [
            is_watching.then_some(always),
            slot,
            triggers.continuous.then(|| self.continue_at.unwrap_or(always)),
            triggers.reconcile.map(|period| self.reconciled.unwrap_or(always) + period),
            triggers.stale_after.filter(|_| self.stale_since != Some(since)).map(|it| since + it),
        ];
        times.into_iter().flatten().min()
    }

    /// However many slots have passed, they make one run.
    pub(super) fn fire_schedule(&mut self, schedule: &Schedule, zone: Tz, now: Time) -> bool {
        let is_due = schedule
            .next_after(*self.scheduled_to.get_or_insert(now - TICK), zone)
            .is_some_and(|slot| slot <= now);
        if is_due {
            self.scheduled_to = Some(now);
        }
        is_due
    }

    pub(super) fn fire_reconcile(&mut self, period: Duration, now: Time) -> bool {
        let is_due = std::mem::take(&mut self.wants_reconciling)
            || self.reconciled.is_none_or(|last| last + period <= now);
        if is_due {
            self.reconciled = Some(now);
        }
        is_due
    }

    /// Sets the start of the next continuous run: at once after one that `was_fruitful`, and
    /// otherwise ever later.
    pub(crate) fn pace(&mut self, now: Time, was_fruitful: bool) {
        self.idle_runs = if was_fruitful { 0 } else { self.idle_runs.saturating_add(1) };
        self.continue_at =
            Some(now + Duration::from_secs((1 << self.idle_runs.min(10)) - 1).min(LONGEST_PAUSE));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The minutes, in UTC, at which ticks from `start` on fire.
    fn fired(schedule: &str, start: &str, hours: u32) -> Vec<String> {
        let schedule: Schedule = schedule.parse().unwrap();
        let start: Time = start.parse().unwrap();
        let mut state = TriggerState::default();
        let ticks = (0..hours * 60)
            .map(|minute| start + Duration::from_secs(60) * minute + Duration::from_millis(20_500));
        ticks
            .filter(|now| state.fire_schedule(&schedule, Tz::Europe__Berlin, *now))
            .map(|now| now.format("%d %H:%M").to_string())
            .collect()
    }

    #[test]
    fn a_time_that_spring_skips_fires_when_the_clocks_have_changed() {
        assert_eq!(
            fired("daily 02:30", "2026-03-28T00:00:00Z", 72),
            ["28 01:30", "29 01:00", "30 00:30"]
        );
    }

    #[test]
    fn a_time_that_autumn_repeats_fires_once() {
        assert_eq!(
            fired("daily 02:30", "2026-10-24T00:00:00Z", 72),
            ["24 00:30", "25 00:30", "26 01:30"]
        );
    }

    #[test]
    fn intervals_go_on_evenly_through_both_changes() {
        for schedule in ["every 15m", "rate(15 minutes)", "*/15 * * * *", "cron(0/15 * * * ? *)"] {
            for start in ["2026-03-28T23:00:00Z", "2026-10-24T23:00:00Z"] {
                assert_eq!(fired(schedule, start, 4).len(), 16, "{schedule} from {start}");
            }
        }
    }

    #[test]
    fn sunday_is_one_for_eventbridge_and_zero_for_cron() {
        for schedule in ["cron(0 6 ? * 1 *)", "cron(0 6 ? * SUN 2026)", "0 6 * * 0"] {
            assert_eq!(fired(schedule, "2026-06-01T00:00:00Z", 7 * 24), ["07 04:00"], "{schedule}");
        }
    }

    #[test]
    fn a_range_may_wrap_around() {
        let monday = "2026-06-01T00:00:00Z";
        for schedule in ["cron(0 23-1 * * ? *)", "0 23-1 * * *"] {
            assert_eq!(fired(schedule, monday, 24), ["01 21:00", "01 22:00", "01 23:00"]);
        }
        assert_eq!(fired("0 21-1/2 * * *", monday, 24), ["01 19:00", "01 21:00", "01 23:00"]);
        for schedule in
            ["cron(0 6 ? * SAT-MON *)", "cron(0 6 ? * 7-2 *)", "0 6 * * sat-mon", "0 6 * * 6-1"]
        {
            assert_eq!(
                fired(schedule, monday, 7 * 24),
                ["01 04:00", "06 04:00", "07 04:00"],
                "{schedule}"
            );
        }
    }

    #[test]
    fn seven_is_sunday_at_either_end_of_a_range() {
        let week = |schedule| fired(schedule, "2026-06-01T00:00:00Z", 7 * 24);
        assert_eq!(week("0 6 * * 7-1"), ["01 04:00", "07 04:00"]);
        assert_eq!(week("0 6 * * 6-7"), ["06 04:00", "07 04:00"]);
    }

    #[test]
    fn the_last_day_of_eventbridge_s_week_is_saturday() {
        assert_eq!(fired("cron(0 6 ? * L *)", "2026-06-01T00:00:00Z", 7 * 24), ["06 04:00"]);
    }

    #[test]
    fn malformed_schedules_are_refused() {
        for text in [
            "",
            "hourly",
            "every 0s",
            "daily 25:00",
            "61 * * * *",
            "0 0 30 2 *",
            "* * * * * *",
            "cron(0 6 * * *)",
            "cron(0 6 * * MON *)",
            "rate(soon)",
        ] {
            assert!(text.parse::<Schedule>().is_err(), "{text}");
        }
    }
}
