//! What a job stores must stay readable by later releases, so renaming a field or a variant in Rust
//! must not change it. `LAKEMARK_TEST_BLESS=1` rewrites the list after a change that is meant.

use std::{collections::BTreeSet, fs, time::Duration};

use lakemark_core::{ColumnChange, Deadline, Request, Type, Work, ports::Tuning};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    capture, chain, families, following, long_reads, merging, simulation, widening,
    world::{Forms, World, simulate},
};

const LIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/rust/stored_forms.txt");

/// What the simulation leaves out: triggers, notifications and a retype.
async fn use_the_rest(world: &World) {
    let options = "schedule = \"every 5m\"\non_arrival = { quiet = \"1m\" }\n\
        notify = [{ webhook = \"https://hooks.example/a\", on = [\"failure\", \"schema_change\"] }]";
    let (job, deadline) = (world.link().job(options, Tuning::default(), true), Deadline::new(None));
    for (name, text) in [("a.csv", "id\n1\n"), ("b.csv", "id,n\n2,3\n"), ("c.csv", "id\n\"4\n")] {
        world.put(name, text);
        job.arrive(vec![format!("/landing/{name}")], &deadline).await.unwrap();
        job.run(Request::default(), &deadline).await.unwrap();
        sleep(Duration::from_secs(600)).await;
        job.tick(&deadline).await.unwrap();
        job.deliver_notifications().await.unwrap();
    }
    job.alter(&[ColumnChange::retype("n", Type::String)], false, &deadline).await.unwrap();
}

/// A run in several steps keeps what each has done, here a hold.
async fn hold_in_a_step(world: &World) {
    let deadline = Deadline::new(None);
    world.put("d.csv", "id\n\"5\n");
    world.put("e.csv", "id\n6\n");
    let job = world.link().job("", Tuning { batch_files: 1, ..Tuning::default() }, true);
    job.request(Request::default()).await.unwrap();
    simulation::drive(&job, job.start_waiting().await.unwrap().next, &deadline).await.unwrap();
    while let Some(message) = world.with(|state| state.messages.pop()) {
        let work = serde_json::from_str::<Value>(&message).unwrap()[Work::KEY].take();
        job.work(serde_json::from_value(work).unwrap(), &deadline).await.unwrap();
    }
}

#[test]
fn stored_json_keeps_its_names_and_types() {
    let mut forms = BTreeSet::new();
    for seed in 0..=200 {
        forms.extend(simulate(async || {
            let world = World::new(seed);
            world.with(|state| state.forms = Some(Forms::default()));
            match seed {
                0 => use_the_rest(&world).await,
                81 => following::save_a_rebuild(&world).await,
                92 => widening::widen_over_several_invocations(&world).await,
                102 => merging::merge_over_several_invocations(&world).await,
                100 => {
                    _ = long_reads::overwrite_from_a_long_listing(
                        &world,
                        "write_mode = \"overwrite\"",
                    )
                    .await
                }
                101 => {
                    _ = long_reads::load_a_database_in_full(&world, "bookmark = \"disable\"").await
                }
                110 => hold_in_a_step(&world).await,
                111 => _ = families::idle_requests(&world, 1).await,
                117.. => _ = simulation::play_in(&world).await.unwrap(),
                112.. => capture::play_in(&world).await.unwrap(),
                103.. => merging::play_in(&world).await.unwrap(),
                93.. => widening::play_in(&world).await.unwrap(),
                82.. => chain::play_in(&world).await.unwrap(),
                _ => _ = simulation::play_in(&world).await.unwrap(),
            }
            world.with(|state| state.forms.take().unwrap().0)
        }));
    }

    if std::env::var_os("LAKEMARK_TEST_BLESS").is_some() {
        fs::write(LIST, forms.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }
    let listed: BTreeSet<_> =
        fs::read_to_string(LIST).unwrap().lines().map(str::to_owned).collect();
    let (gone, new) = (&listed - &forms, &forms - &listed);
    assert!(gone.is_empty() && new.is_empty(), "no longer written: {gone:#?}\nnew: {new:#?}");
}

/// The outbox knows a destination by a hash of its `Debug` text. If that changes, the messages that
/// wait for it are given up.
#[test]
fn a_destination_keeps_its_name() {
    let outgoing = simulate(async || {
        let world = World::new(1);
        world.with(|state| state.receiver_asks_for = Some(Duration::from_secs(60)));
        let options = "notify = [{ webhook = \"https://hooks.example/a\", on = [\"success\"] }]";
        let job = world.link().job(options, Tuning::default(), false);
        job.run(Request::default(), &Deadline::new(None)).await.unwrap();
        job.deliver_notifications().await.unwrap();
        item_with(&world, "outgoing")
    });

    assert_eq!(outgoing["outgoing"]["destination"], "58723918f616");
}

/// The ledger's first item that has this key at its top.
fn item_with(world: &World, key: &str) -> Value {
    world.with(|state| {
        let bodies =
            state.items.values().map(|item| serde_json::from_str::<Value>(&item.body).unwrap());
        bodies.into_iter().find(|body| body.get(key).is_some()).unwrap()
    })
}

/// It is a hash of the `Debug` text of the reading options. If it changes, every file that is held
/// for its content is read once more, which is right only when the readers have changed too.
#[test]
fn a_hold_keeps_its_digest() {
    let bookmark = simulate(async || {
        let world = World::new(1);
        world.put("a.csv", "id\n\"1\n");
        let options = "filter = \"id > 0 and id in (1, 2)\"\nconstants = { feed = \"a\" }\n\
            columns = { id = \"long\" }\ndelimiter = \",\"";
        let job = world.link().job(options, Tuning::default(), false);
        job.run(Request::default(), &Deadline::new(None)).await.unwrap();
        item_with(&world, "entry")
    });

    assert_eq!(bookmark["entry"]["held"], "82347a8139dc");
}
