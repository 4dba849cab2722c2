"""The Python package, over the built binary."""

import logging
import math
import os
import pickle
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest
from lakemark import Column, ConfigError, LakemarkError, Project, RunError

from harness.data import broken, csv_of
from harness.places import Folder
from harness.process import binary
from harness.sandbox import Sandbox
from harness.table import Table

CONFIG = """
[vars]
stage = "dev"

[jobs.orders]
source = "in"
target = "${stage}/orders"

[jobs.total]
sql = "select count(*) as n from orders"
target = "${stage}/total"
"""


@pytest.fixture
def source(sandbox: Sandbox) -> Iterator[Folder]:
    (sandbox.home / "lakemark.toml").write_text(CONFIG, "utf-8")
    Folder(sandbox.home / "in").put("a.csv", csv_of([1, 2]))
    environment = sandbox.environment | {"PATH": str(binary("lakemark").parent)}
    with mock.patch.dict(os.environ, environment, clear=True):
        yield Folder(sandbox.home / "in")


@pytest.fixture
def jobs(source: Folder, home: Path) -> Project:
    return Project(home / "lakemark.toml", state=home / "state", variables={"stage": "-a b=c"})


def test_a_job_is_run_and_its_status_read(jobs: Project, source: Folder, home: Path) -> None:
    assert jobs.status("orders").last_run is None
    source.put("b.csv", csv_of([3]))

    run = jobs.run("orders", prefix="a", max_files=1)

    assert (run.outcome, run.files.ingested, run.rows.written) == ("succeeded", 1, 2)
    assert run.started_at is not None
    assert run.started_at.tzinfo == UTC
    assert jobs.status("orders").last_run == run
    assert Table(str(home / "-a b=c/orders")).ids() == [1, 2]
    assert [run.job for run in jobs.run_all()] == ["orders", "total"]
    assert jobs.sql("-- a comment\nselect n from total").rows == [{"n": 3}]


def test_a_query_gives_each_type_its_exact_value(jobs: Project) -> None:
    exact = "12345678901234567890.123456789012345678"
    result = jobs.sql(
        f"""select 9007199254740993 as big, cast('{exact}' as decimal(38,18)) as exact,
        cast(7 as decimal(9,0)) as whole, cast('0.1' as double) as tenth,
        cast('NaN' as double) as nan, date '2026-02-28' as day, cast(null as date) as never,
        timestamp '2026-02-28 01:02:03.004' as moment, X'00ff' as bytes, '抹茶\u2028' as word,
        cast('2026-02-28T01:02:03+01:00' as timestamp with time zone) as instant, [1, 2] as list"""
    )

    [row] = result.rows
    assert math.isnan(row.pop("nan"))
    assert row == {
        "big": 9007199254740993,
        "exact": Decimal(exact),
        "whole": 7,
        "tenth": 0.1,
        "day": date(2026, 2, 28),
        "never": None,
        "moment": datetime(2026, 2, 28, 1, 2, 3, 4000, UTC),
        "bytes": b"\x00\xff",
        "word": "抹茶\u2028",
        "instant": datetime(2026, 2, 28, 0, 2, 3, tzinfo=UTC),
        "list": [1, 2],
    }
    assert isinstance(row["whole"], Decimal)
    assert result.columns[1] == Column("exact", "decimal(38,18)")


def test_a_value_that_python_cannot_hold_is_named(jobs: Project) -> None:
    with pytest.raises(LakemarkError, match=r"column 'day' .* Cast it to text"):
        jobs.sql("select date '9999-12-31' + interval '2 days' as day")


def test_columns_of_one_name_do_not_hide_each_other(jobs: Project) -> None:
    result = jobs.sql("select * from (select 1 as id) a cross join (select 2 as id) b")

    assert [list(row.values()) for row in result.rows] == [[1, 2]]


def test_a_failed_run_raises_with_the_message_and_what_was_loaded(
    jobs: Project, source: Folder, caplog: pytest.LogCaptureFixture
) -> None:
    source.put("b.csv", broken(csv_of([3])))

    with pytest.raises(RunError, match=r"^in/b\.csv: .*never closed") as raised:
        jobs.run("orders")

    [run] = pickle.loads(pickle.dumps(raised.value)).runs
    assert (run.outcome, run.rows.written, list(run.failures)) == ("failed", 2, ["in/b.csv"])
    assert ("lakemark", logging.ERROR, str(raised.value)) in caplog.record_tuples
    assert [held.file for held in jobs.status("orders").held] == ["in/b.csv"]
    assert jobs.run("orders").files.held == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "ordres"), 'did you mean "?`?orders'),
        (("run", "--no-such-flag"), "unexpected argument '--no-such-flag'"),
        (("sql", "selec 1"), "selec"),
    ],
)
def test_a_mistake_of_the_caller_is_a_config_error(
    jobs: Project, arguments: tuple[str, ...], message: str
) -> None:
    with pytest.raises(ConfigError, match=f"(?i){message}"):
        jobs.command(*arguments)


def test_a_failed_check_raises_with_its_findings(jobs: Project, home: Path) -> None:
    jobs.run_all()
    [file] = (home / "-a b=c/orders").glob("*.parquet")
    file.unlink()

    with pytest.raises(LakemarkError, match=file.name) as raised:
        jobs.command("verify")

    assert "{" not in str(raised.value)
    assert raised.value.answer["jobs"][0]["ok"] is False


def test_a_family_has_the_held_files_of_its_tables(jobs: Project, home: Path) -> None:
    config = '[vars]\nstage = ""\n[jobs.feeds]\nsource = "f/{table}"\ntarget = "lake/{table}"\n'
    (home / "lakemark.toml").write_text(config, "utf-8")
    Folder(home / "f").put("shops/a.csv", broken(csv_of([1])))

    with pytest.raises(RunError, match="never closed"):
        jobs.run("feeds")

    assert [held.file for held in jobs.status("feeds").held] == ["f/shops/a.csv"]
