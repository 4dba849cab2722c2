"""The arguments and output of `lakemark run` and `lakemark show`."""

import json
import re
import shlex

import pytest

from harness.data import csv_of
from harness.job import NAME, Job, Run, counts
from harness.places import Folder
from harness.process import ROOT
from harness.project import FOLDERS, Project
from harness.sandbox import Sandbox
from harness.table import Table


def test_a_run_prints_its_summary(job: Job) -> None:
    job.source.put("a.csv", csv_of([1, 2]))

    run = job.run()

    expected = {
        "job": NAME,
        "outcome": "succeeded",
        "files": counts(ingested=1),
        "rows": {"written": 2, "rescued": 0},
        "failures": [],
        "warnings": [],
    }
    assert {name: run.summary[name] for name in expected} == expected
    assert run.summary["trigger"]
    assert all(moment.tzinfo for moment in run.period)
    assert run.summary["run_id"] != job.run().summary["run_id"]


@pytest.mark.parametrize(
    ("flags", "state"), [([], ".lakemark"), (["--state", "kept"], "kept")], ids=["default", "given"]
)
def test_source_and_target_need_no_config(sandbox: Sandbox, flags: list[str], state: str) -> None:
    Folder(sandbox.home / "in").put("a.csv", csv_of([1]))
    command = ["run", "--source", "in", "--target", "out", "--json", *flags]

    assert Run.of(sandbox.lakemark(*command)).files == counts(ingested=1)
    assert Run.of(sandbox.lakemark(*command)).files == counts(skipped=1)
    assert (sandbox.home / state).is_dir()
    assert Table(str(sandbox.home / "out")).ids() == [1]


def test_paths_are_relative_to_the_config_file(sandbox: Sandbox) -> None:
    project = Folder(sandbox.home / "project")
    project.put("jobs.toml", b'[jobs.sales]\nsource = "in"\ntarget = "out"\n')
    project.put("in/a.csv", csv_of([1]))

    sandbox.lakemark("run", "sales", "--config", "project/jobs.toml").expect(0)

    assert Table(str(project.path / "out")).ids() == [1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "refunds"], "refunds"),
        (["run", NAME, "--bookmark", "sometimes"], "sometimes"),
        (["run", NAME, "--config", "absent.toml"], "absent.toml"),
        (["run", "--source", "in"], "--target"),
    ],
    ids=["job", "mode", "config", "target"],
)
def test_a_bad_argument_is_named(folder_job: Job, arguments: list[str], named: str) -> None:
    assert named in folder_job.sandbox.lakemark(*arguments).expect(2).stderr


def test_a_misspelt_option_gets_a_suggestion(folder_job: Job) -> None:
    folder_job.configure(max_concurent_runs=2)

    stderr = folder_job.start().expect(2).stderr

    assert "max_concurent_runs" in stderr
    assert "max_concurrent_runs" in stderr


def test_show_agrees_with_an_independent_reader(job: Job) -> None:
    for n in (1, 2):
        job.source.put(f"{n}.csv", csv_of([n]))
        job.run()

    shown = job.show()

    assert shown["version"] == job.table.version()
    assert shown["data_files"] == len(job.table.data_files())
    assert shown["count"] == 2
    assert {column["name"]: column["type"] for column in shown["columns"]} == job.table.types()
    assert sorted((row["id"], row["item"]) for row in shown["rows"]) == [
        (1, "item-1"),
        (2, "item-2"),
    ]


def test_show_limits_the_rows_but_not_the_count(folder_job: Job) -> None:
    folder_job.source.put("a.csv", csv_of(range(50)))
    folder_job.run()

    shown = folder_job.show("--limit", "3")

    assert (len(shown["rows"]), shown["count"]) == (3, 50)


def test_show_takes_a_location_without_a_config(job: Job) -> None:
    job.source.put("a.csv", csv_of([1]))
    job.run()
    by_name = job.show()
    (job.sandbox.home / "lakemark.toml").unlink()

    process = job.sandbox.lakemark("show", job.target.location, "--json").expect(0)

    assert json.loads(process.stdout) == by_name


def test_show_prints_rows_and_count_for_people(folder_job: Job) -> None:
    folder_job.source.put("a.csv", csv_of([7, 8]))
    folder_job.run()

    stdout = folder_job.sandbox.lakemark("show", NAME).expect(0).stdout

    assert "item-7" in stdout
    assert "item-8" in stdout
    assert "2 rows" in stdout


def test_show_before_any_run_names_the_table(folder_job: Job) -> None:
    stderr = folder_job.sandbox.lakemark("show", NAME).expect(1).stderr

    assert folder_job.target.location in stderr


def test_help_groups_the_commands_by_task(sandbox: Sandbox) -> None:
    overview = sandbox.lakemark("--help").expect(0).stdout

    assert "\nLoad:\n  run " in overview
    assert "\nChange a table:\n  schema " in overview
    assert "--config <FILE>" in overview


def test_a_run_with_nothing_new_says_only_its_summary(folder_job: Job) -> None:
    folder_job.source.put("a.csv", csv_of([1]))
    folder_job.run()

    again = folder_job.sandbox.lakemark("run").expect(0)

    assert (again.stderr, len(again.stdout.splitlines())) == ("", 1)


def test_verify_and_compact_take_every_job_when_none_is_named(project: Project) -> None:
    total = '[jobs.total]\nsql = "select count(*) as n from shop.a"\ntarget = "total"\n'
    project.configure(FOLDERS + total)
    project.put("a/1.csv", "id\n1\n")
    project.cli("run")

    assert [job["job"] for job in project.json("compact")["jobs"]] == ["shop", "total"]
    assert project.json("verify")["failed"] == []
    next((project.sandbox.home / "lake/a").glob("*.parquet")).unlink()
    verified = project.json("verify", exit_code=1)
    assert [job["job"] for job in verified["failed"]] == ["shop"]
    assert verified["jobs"][0]["failed"][0]["job"] == "shop.a"


def test_the_advice_for_a_held_file_can_be_run_as_it_is(project: Project) -> None:
    project.configure(FOLDERS)
    project.put("a b/1.csv", "id\n1\n")
    project.run()
    project.put("a b/2.csv", "id\nx\n")

    [advice] = re.findall("`lakemark (schema .*?)`", project.cli("run", exit_code=1).stderr)[:1]
    project.cli(*shlex.split(advice.replace("TYPE", "string")), "--yes")

    assert project.table("a b").tuples("id") == [("1",), ("x",)]


def test_explain_knows_that_a_run_does_not_look_that_far_back(folder_job: Job) -> None:
    folder_job.configure(path_pattern="{year}/{month}/{day}/*", look_back="2d")
    folder_job.source.put("2020/01/01/a.csv", csv_of([1]))

    said = folder_job.sandbox.lakemark("explain", NAME, "2020/01/01/a.csv").expect(0).stdout
    [advice] = re.findall("`lakemark (run .*?)`", said)
    folder_job.sandbox.lakemark(*advice.split()).expect(0)

    assert folder_job.table.ids() == [1]


def test_doctor_and_a_dry_run_refuse_what_a_run_would(project: Project) -> None:
    project.configure('[jobs.shop]\nsource = "in"\ntarget = "lake"\n')
    project.put("a.csv", "id\n1\n")
    project.run()

    project.configure('[jobs.copy]\nsource = "lake"\ntarget = "copy"\n')
    assert "is a Delta table" in project.cli("doctor", exit_code=1).stdout
    project.configure('[jobs.other]\nsource = "in"\ntarget = "lake"\n')
    assert (
        project.cli("run", "--dry-run", exit_code=1).stderr
        in project.cli("run", exit_code=1).stderr
    )


def test_a_renamed_family_answers_to_its_old_name(project: Project) -> None:
    project.configure(FOLDERS)
    project.put("a/1.csv", "id\n1\n")
    project.run()
    project.configure(FOLDERS.replace("shop", "store") + 'renamed_from = "shop"\n')

    assert project.json("run", "shop")["job"] == "store"
    assert project.json("verify", "shop.a")["job"] == "store.a"


@pytest.mark.parametrize("source", ["in/{table}/", "postgres://reader@db/shop"])
def test_init_says_where_to_find_a_config_that_it_cannot_write(
    sandbox: Sandbox, source: str
) -> None:
    [page] = re.findall(r"docs/\w+\.md", sandbox.lakemark("init", source).expect(2).stderr)

    assert "```toml" in (ROOT / page).read_text("utf-8")
