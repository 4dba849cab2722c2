//! A family's ticks, which look only at the members that have something to do.

use std::time::Duration;

use lakemark_core::{Deadline, Job, Outcome, Trigger, ports::Tuning};
use tokio::time::{sleep, timeout};

use crate::{
    simulation::drive,
    world::{Link, SOURCE, UNWATCHED, World, simulate},
};

const MINUTE: Duration = Duration::from_secs(60);

fn family(link: Link, options: &str) -> Job {
    let places = format!("source = \"{SOURCE}{{table}}\"\ntarget = \"{UNWATCHED}{{table}}\"");
    link.job_of(&format!("[jobs.f]\n{places}\n{options}"), Tuning::default(), false)
}

async fn tick_for(family: &Job, minutes: usize) {
    let deadline = Deadline::new(None);
    for _ in 0..minutes {
        drive(family, family.tick(&deadline).await.unwrap().next, &deadline).await.unwrap();
        sleep(MINUTE).await;
    }
}

async fn count(family: &Job, table: &str) -> u64 {
    family.member(&format!("f.{table}")).await.unwrap().show(0).await.unwrap().count
}

/// Returns the requests of a tick and of a compaction, once `tables` are loaded and idle.
pub(crate) async fn idle_requests(world: &World, tables: usize) -> [usize; 2] {
    (0..tables).for_each(|table| world.put(&format!("t{table}/a.csv"), "id\n1\n"));
    let (family, deadline) = (family(world.link(), ""), Deadline::new(None));
    tick_for(&family, 30).await;
    family.compact(false, &deadline).await.unwrap();
    tick_for(&family, 10).await;
    assert_eq!(count(&family, "t0").await, 1);

    let requests = || world.with(|state| state.ledger_requests + state.store_requests);
    let before = requests();
    tick_for(&family, 1).await;
    let after_tick = requests();
    family.compact(false, &deadline).await.unwrap();
    [after_tick - before, requests() - after_tick]
}

#[test]
fn an_idle_family_makes_as_few_requests_as_one_table() {
    let [few, many] =
        [1, 20].map(|tables| simulate(async || idle_requests(&World::new(1), tables).await));
    assert_eq!(few, many);
}

#[test]
fn a_member_at_rest_wakes_for_its_own_schedule_and_for_a_new_one() {
    simulate(async || {
        let world = World::new(1);
        world.put("a/1.csv", "id\n1\n");
        world.put("b/1.csv", "id\n1\n");
        let options = "schedule = \"daily 06:00\"\noverrides.a.schedule = \"every 30m\"";
        let first = family(world.link(), options);
        tick_for(&first, 10).await;
        world.put("a/2.csv", "id\n2\n");
        world.put("b/2.csv", "id\n2\n");

        tick_for(&first, 25).await;
        assert_eq!([count(&first, "a").await, count(&first, "b").await], [2, 1]);

        let second = family(world.link(), "schedule = \"every 20m\"");
        tick_for(&second, 10).await;
        assert_eq!(count(&second, "b").await, 2);
    });
}

#[test]
fn a_tick_finds_what_a_dead_worker_left_of_a_member_at_rest() {
    simulate(async || {
        let world = World::new(1);
        world.put("a/1.csv", "id\n1\n");
        let ticker = family(world.link(), "");
        tick_for(&ticker, 10).await;

        world.put("a/2.csv", "id\n2\n");
        let worker = family(Link { reading_time: MINUTE, ..world.link() }, "");
        let deadline = Deadline::new(None);
        let load = worker.arrive(vec![format!("{SOURCE}a/2.csv")], &deadline);
        assert!(timeout(Duration::from_secs(1), load).await.is_err());
        tick_for(&ticker, 5).await;

        assert_eq!(count(&ticker, "a").await, 2);
        let last = ticker.member("f.a").await.unwrap().runs(1).await.unwrap().remove(0);
        assert_eq!((last.trigger, last.outcome), (Trigger::Reconcile, Outcome::Succeeded));
    });
}
