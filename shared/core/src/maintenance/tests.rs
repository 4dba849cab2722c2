use crate::{Deadline, RewindRequest, RewindTo, testing::Memory};

#[tokio::test(start_paused = true)]
async fn a_retype_names_only_the_files_held_for_its_column() {
    let memory = Memory::new();
    memory.load("", &[("a.csv", "id,id2\n1,1\n")]).await;
    memory.load("", &[("b.csv", "id,id2\nx,2\n"), ("c.csv", "id,id2\n3,y\n")]).await;

    let retyped = memory
        .job("")
        .alter(
            &[crate::ColumnChange::retype("id", crate::Type::String)],
            false,
            &Deadline::default(),
        )
        .await;
    assert_eq!(retyped.unwrap().held, ["/landing/b.csv"]);
}

#[tokio::test(start_paused = true)]
async fn an_unloaded_file_stays_out_until_it_changes() {
    let memory = Memory::new();
    memory.load("", &[("a.csv", "id\n1\n"), ("b.csv", "id\n2\n")]).await;
    memory.job("").unload("a.csv", false, &Deadline::default()).await.unwrap();
    memory.load("", &[]).await;
    assert_eq!(memory.column("", "id").await, ["2"]);

    memory.load("", &[("a.csv", "id\n3\n")]).await;
    assert_eq!(memory.column("", "id").await, ["2", "3"]);
}

#[tokio::test(start_paused = true)]
async fn a_rewind_takes_out_later_runs_and_lets_them_load_again() {
    let memory = Memory::new();
    let first = memory.load("", &[("a.csv", "id\n1\n")]).await;
    memory.load("", &[("b.csv", "id\n2\n")]).await;
    let request = RewindRequest {
        to: RewindTo::Run(first.run_id),
        keep_output: false,
        force: false,
        include_skipped: false,
        include_adopted: false,
        dry_run: false,
    };
    memory.job("").rewind(&request, &Deadline::default()).await.unwrap();
    assert_eq!(memory.column("", "id").await, ["1"]);

    memory.load("", &[]).await;
    assert_eq!(memory.column("", "id").await, ["1", "2"]);
}
