"""`erase`: rows leave no trace, and stay out."""

import json
import shutil

import pytest

from harness.lake import Lake, every_format
from harness.project import Project
from harness.traces import traces

WHO = "aaa@example.com"
ERASE = [f"email={WHO}", "--yes"]
PEOPLE = f"id,email,name\n1,{WHO},Aaron\n2,keep@example.com,Kim\n"


def assert_no_trace(lake: Lake, *texts: str) -> None:
    for text in texts or [WHO, "Aaron"]:
        assert traces(lake.home, lake.home / "in", text) == []


@every_format
def test_no_version_and_no_statistic_keeps_the_row(project: Project, table_format: str) -> None:
    lake = Lake(project, table_format, 'compaction = { min_files = 2, min_age = "0s" }')
    lake.load("a.csv", PEOPLE)
    for number in range(3, 24):
        lake.load(f"{number}.csv", f"id,email\n{number},{number}@z.example.com\n")
    lake.do("compact")
    lake.load("alone.csv", f"id,email,name\n99,{WHO},Aaron\n")
    assert traces(lake.home, lake.home / "in", WHO)

    foretold, done = lake.do("erase", f"email={WHO}", "--dry-run"), lake.do("erase", *ERASE)

    [table] = done["tables"]
    assert foretold["tables"] == [table]
    assert [it["file"].rpartition("/")[2] for it in table["sources"]] == ["a.csv", "alone.csv"]
    assert_no_trace(lake)
    lake.assert_holds(*range(2, 24))
    assert project.source.read("a.csv") == PEOPLE.encode()


@every_format
def test_the_rows_stay_out(project: Project, table_format: str) -> None:
    lake = Lake(project, table_format)
    lake.load("a.csv", PEOPLE)
    lake.do("erase", *ERASE)

    lake.do("reload", "--yes")
    lake.do("schema", "--rename", "email=mail", "--yes")
    lake.lose_ledger()
    lake.do("recover", "--yes")
    lake.do("reset", "--yes")
    lake.load("b.json", json.dumps([{"id": 3, "mail": WHO}, {"id": 4}]))
    lake.do("run", "--target", "lake/other")

    lake.assert_holds(2, 4)
    assert_no_trace(lake)


def test_a_column_by_which_rows_are_erased_must_stay(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", PEOPLE)
    lake.do("erase", *ERASE)

    assert "an erasure" in lake.refusal("schema", "--drop", "email", "--yes")
    lake.configure('drop = ["email"]')
    project.put("b.csv", PEOPLE + "3,,\n")
    assert "would be loaded again" in lake.refusal("run")


def test_the_quarantine_and_the_ledger_lose_it_too(project: Project) -> None:
    rules = (
        'bad_records = "quarantine"\n[jobs.t.expect]\n'
        'low = {{ check = "id < {}", action = "quarantine" }}\n'
        'sane = {{ check = "id < 100 or email = \'\'", action = "hold" }}'
    )
    lake = Lake(project, options=rules.format(10))
    lake.load("a.csv", PEOPLE + f"11,{WHO},Aaron\n12,other@example.com,Ola\n")
    lake.load("b.json", f'{{"id":3}}\n{{"id":4,"email":"{WHO}",,}}\n{{"id":5}}\n')
    lake.load("held.csv", f"id,email\n100,{WHO}\n", exit_code=1)
    assert ".lakemark/ledger.sqlite" in " ".join(traces(lake.home, lake.home / "in", WHO))

    assert lake.do("erase", *ERASE)["tables"][0]["quarantined_rows"] == 2

    assert_no_trace(lake)
    lake.configure(rules.format(50))
    lake.do("retry")
    lake.do("quarantine", "--replay")
    lake.assert_holds(2, 3, 5, 12)


def test_an_upsert_forgets_a_deleted_key(project: Project) -> None:
    options = 'write_mode = "upsert"\nprimary_key = ["email"]\ndelete_when = "name is null"'
    lake = Lake(project, options=f'{options}\norder_by = "id"')
    lake.load("a.csv", PEOPLE)
    lake.load("b.csv", f"id,email,name\n5,{WHO},\n5,gone@example.com,\n")

    lake.do("erase", *ERASE)

    assert_no_trace(lake)
    lake.load("c.csv", f"id,email,name\n9,{WHO},Aaron\n4,gone@example.com,Late\n")
    lake.assert_holds(2)


def test_no_earlier_version_of_an_upserted_row_returns(project: Project) -> None:
    lake = Lake(project, options='write_mode = "upsert"\nprimary_key = ["id"]')
    lake.load("a.csv", "id,email,name\n1,old@example.com,Aaron\n")
    lake.load("b.csv", PEOPLE)

    lake.do("erase", *ERASE)
    lake.do("reload", "--yes")

    lake.assert_holds(2)
    assert_no_trace(lake)


@pytest.mark.parametrize(
    ("before", "column", "after"),
    [("", "email", 'rename = { email = "mail" }'), ('rename = { email = "mail" }', "mail", "")],
)
def test_the_rows_stay_out_under_another_name_in_the_config(
    project: Project, before: str, column: str, after: str
) -> None:
    lake = Lake(project, options=before)
    lake.load("a.csv", PEOPLE)
    lake.do("erase", f"{column}={WHO}", "--yes")

    lake.configure(after)
    lake.do("reload", "--yes")

    lake.assert_holds(2)


def test_a_query_must_keep_the_column_that_it_made(project: Project) -> None:
    query = 'sql = "select id, name, email as {} from source"'
    lake = Lake(project, options=query.format("mail"))
    lake.load("a.csv", PEOPLE)
    lake.do("erase", f"mail={WHO}", "--yes")

    lake.configure(query.format("address"))
    assert "would be loaded again" in lake.refusal("reload", "--yes")
    lake.do("schema", "--rename", "mail=address", "--yes")
    lake.do("reload", "--yes")

    lake.assert_holds(2)


def test_a_file_with_both_names_of_a_column_is_held(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", PEOPLE)
    lake.do("schema", "--rename", "email=mail", "--yes")

    [failure] = lake.load("b.csv", "id,email,mail\n3,c,c\n", exit_code=1)["failures"]
    lake.load("c.csv", "id,mail\n4,d\n")

    assert "twice" in failure["reason"]
    assert lake.rows("id", "mail")[2:] == [(4, "d")]


def test_the_quarantine_loses_what_only_the_query_tells(project: Project) -> None:
    options = (
        'sql = "select id, lower(email) as email, name from source"\nbad_records = "quarantine"\n'
        'expect.low = { check = "id < 10", action = "quarantine" }'
    )
    lake = Lake(project, options=options)
    lake.load("a.csv", PEOPLE + f"11,{WHO.upper()},Aaron\n")
    lake.load("b.json", '{"id":3}\n{"name":"Zo\\u00eb","note":"Private",,}\n{"id":4}\n')

    lake.do("erase", "name=Zoë", *ERASE)

    assert_no_trace(lake, "Aaron", "Private")


def test_an_erased_row_neither_holds_its_file_nor_is_quoted(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", PEOPLE)
    lake.do("erase", *ERASE)

    lake.load("b.csv", f"id,email\nPrivate,{WHO}\n3,\n")

    lake.assert_holds(2, 3)
    assert_no_trace(lake, "Private")


def test_a_recovery_does_not_forget_an_erasure_in_silence(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", PEOPLE)
    lake.do("erase", *ERASE)
    lake.lose_ledger()
    shutil.rmtree(lake.home / "lake/t.lakemark/erasures")

    assert "rows were erased" in lake.refusal("recover", "--yes", exit_code=1)
    assert "Repeat any erasure" in lake.do("recover", "--yes", "--force")["unknown"][-1]


@every_format
@pytest.mark.parametrize("value", ["name=Aaron", f"email={WHO}"])
def test_a_partition_of_that_name_goes(project: Project, table_format: str, value: str) -> None:
    lake = Lake(project, table_format, 'partition_by = ["name"]')
    lake.load("a.csv", PEOPLE)

    lake.do("erase", value, "--yes")

    assert_no_trace(lake)
    lake.assert_holds(2)


@pytest.mark.parametrize(
    ("options", "records", "value"),
    [
        ("", [{"n": 7}, {"n": 70}], "n=007"),
        ("", [{"n": 7.0}, {"n": 7.5}], "n=7"),
        ("", [{"to": [{"mail": "x"}, {"mail": WHO}]}, {"to": [{"mail": "x"}]}], f"to.mail={WHO}"),
        ("", [{"tags": ["x", WHO]}, {"tags": []}], f"tags={WHO}"),
        ('columns = { n = "long" }\nmax_rescued = 1.0', [{"n": WHO}, {"n": 1}], f"n={WHO}"),
        ('hash = ["mail"]\nhash_key = "env:KEY"', [{"mail": WHO}, {"mail": "x"}], f"mail={WHO}"),
        ('sql = "select id, lower(m) as mail from source"', [{"m": "A"}, {"m": "B"}], "mail=a"),
    ],
)
def test_a_value_is_found_however_it_is_stored(
    project: Project, options: str, records: list[dict[str, object]], value: str
) -> None:
    project.sandbox.environment["KEY"] = "0123456789abcdef0123456789abcdef"
    lake = Lake(project, options=options)
    lake.load("a.json", json.dumps([{"id": n, **it} for n, it in enumerate(records, start=1)]))

    lake.do("erase", value, "--yes")
    lake.assert_holds(2)
    lake.do("reload", "--yes")
    lake.assert_holds(2)


@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
def test_followers_lose_the_rows_and_go_on(project: Project, table_format: str) -> None:
    jobs = {
        "copy": 'source = "table:t"\nrename = { email = "mail" }',
        "second": 'source = "table:copy"',
        "names": 'source = "table:t"\nsql = "select id, name from source"\n'
        'on_upstream_removal = "follow"',
        "first": 'sql = "select min(id) as id, min(name) as name from t"',
    }
    config = "".join(f'[jobs.{name}]\ntarget = "lake/{name}"\n{it}\n' for name, it in jobs.items())
    lake = Lake(project, table_format, config)
    project.put("a.csv", PEOPLE)
    project.cli("run")
    lake.load("unread.csv", f"id,email\n3,{WHO}\n4,\n")

    assert len(lake.do("erase", *ERASE)["tables"]) == 5

    assert_no_trace(lake)
    project.put("b.csv", "id\n5\n")
    project.cli("run")
    assert [project.table(name).ids() for name in jobs] == [[2, 4, 5]] * 3 + [[2]]


def test_a_follower_whose_rows_cannot_be_told_is_named(project: Project) -> None:
    follower = '[jobs.copy]\nsource = "table:t"\ntarget = "lake/copy"\ndrop = ["email"]\n'
    lake = Lake(project, options=follower)
    project.put("a.csv", PEOPLE)
    project.cli("run")

    [missed] = lake.do("erase", *ERASE, exit_code=1)["not_erased"]
    assert (missed["job"], project.table("copy").ids()) == ("copy", [1, 2])

    lake.configure(follower + 'on_upstream_removal = "follow"')
    lake.do("erase", *ERASE)
    assert_no_trace(lake)


def test_what_another_engine_has_rewritten_goes(project: Project) -> None:
    lake = Lake(project)
    lake.load("a.csv", PEOPLE)
    for number in (3, 4):
        lake.load(f"{number}.csv", f"id\n{number}\n")
        project.table("t").delta().optimize.compact()

    lake.do("erase", *ERASE)

    assert_no_trace(lake)
    lake.assert_holds(2, 3, 4)


@pytest.mark.parametrize("renamed_in", ["the follower's config", "the upstream table"])
def test_a_follower_loses_the_rows_under_a_former_name(project: Project, renamed_in: str) -> None:
    config = '[jobs.t]\nsource = "in"\ntarget = "lake/t"\n'
    config += '[jobs.f]\nsource = "table:t"\ntarget = "lake/f"\non_upstream_removal = "skip"\n'
    project.configure(config)
    project.put("a.csv", PEOPLE)
    project.cli("run")
    if renamed_in == "the upstream table":
        project.cli("schema", "t", "--rename", "email=mail", "--yes")
    else:
        project.configure(config + 'rename = { email = "mail" }\n')
    project.put("b.csv", "id,email\n3,new@example.com\n")
    project.cli("run")

    project.cli("erase", "t", *ERASE)

    assert project.table("f").ids() == [2, 3]


@every_format
def test_the_rows_stay_out_of_a_table_that_is_begun_anew(
    project: Project, table_format: str
) -> None:
    lake = Lake(project, table_format)
    lake.load("a.csv", PEOPLE + "3,later@example.com,Lee\n")
    lake.do("erase", *ERASE)
    lake.lose_ledger()
    for folder in ("t", "t.lakemark/_delta_log"):
        shutil.rmtree(lake.home / "lake" / folder, ignore_errors=True)

    lake.do("run")
    lake.assert_holds(2, 3)

    lake.do("erase", "id=3", "--yes")
    lake.do("recover", "--force", "--yes")
    lake.do("reset", "--force", "--yes")
    lake.do("run")
    lake.assert_holds(2)


def test_a_table_that_is_restored_from_before_the_erasure_loses_the_rows_again(
    project: Project,
) -> None:
    lake = Lake(project, "delta")
    lake.load("a.csv", PEOPLE)
    table, backup = lake.home / "lake/t", lake.home / "backup"
    shutil.copytree(table, backup)
    lake.do("erase", *ERASE)
    shutil.rmtree(table)
    backup.rename(table)

    lake.do("recover", "--yes")

    lake.assert_holds(2)
    assert_no_trace(lake)
