"""The command line's JSON as typed values."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import date, datetime
from decimal import Decimal
from typing import Any


def _time(text: str) -> datetime:
    # Before 3.11, Python reads neither `Z` nor nanoseconds.
    return datetime.fromisoformat(re.sub(r"(\.\d{6})\d+", r"\1", text).replace("Z", "+00:00"))


def _time_or_none(text: str | None) -> datetime | None:
    return None if text is None else _time(text)


@dataclass(frozen=True)
class Files:
    """What a run did with its source's files."""

    listed: int
    ingested: int
    skipped: int
    failed: int
    held: int
    ignored: int


@dataclass(frozen=True)
class Rows:
    written: int
    rescued: int


@dataclass(frozen=True)
class Run:
    run_id: str
    job: str
    outcome: str
    started_at: datetime | None
    finished_at: datetime | None
    files: Files
    rows: Rows
    quarantined: int
    failures: dict[str, str]
    """The reasons of the first 50 files that failed."""
    warnings: list[str]
    error: str | None
    json: dict[str, Any] = field(repr=False)
    """Every field that the command line gives."""

    @classmethod
    def of(cls, json: dict[str, Any]) -> Run:
        return cls(
            run_id=json["run_id"],
            job=json["job"],
            outcome=json["outcome"],
            started_at=_time_or_none(json["started_at"]),
            finished_at=_time_or_none(json["finished_at"]),
            files=Files(*(json["files"][count.name] for count in fields(Files))),
            rows=Rows(json["rows"]["written"], json["rows"]["rescued"]),
            quarantined=json["quarantined"],
            failures={failure["file"]: failure["reason"] for failure in json["failures"]},
            warnings=json["warnings"],
            error=json["error"],
            json=json,
        )


@dataclass(frozen=True)
class HeldFile:
    """A file whose rows are not in the table."""

    file: str
    reason: str


@dataclass(frozen=True)
class Status:
    job: str
    suspended: bool
    stale: bool
    last_run: Run | None
    next_run: datetime | None
    loaded_at: datetime | None
    running: list[str]
    queued: list[str]
    held: list[HeldFile]
    json: dict[str, Any] = field(repr=False)
    """Every field that the command line gives."""

    @classmethod
    def of(cls, jobs: list[dict[str, Any]]) -> Status:
        """The first of `jobs` is meant, and any others are its members."""
        json = jobs[0]
        loads = [_time(job["loaded_at"]) for job in jobs if job["loaded_at"]]
        return cls(
            job=json["job"],
            suspended=json["suspended"],
            stale=any(job["stale"] for job in jobs),
            last_run=json["last_run"] and Run.of(json["last_run"]),
            next_run=_time_or_none(json["next_run"]),
            loaded_at=max(loads, default=None),
            running=[run for job in jobs for run in job["running"]],
            queued=[run for job in jobs for run in job["queued"]],
            held=[HeldFile(held["file"], held["reason"]) for job in jobs for held in job["held"]],
            json=json,
        )


# By a column's type, without what follows it in brackets. JSON has the other types right.
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "double": float,
    "decimal": Decimal,
    "date": date.fromisoformat,
    "timestamp": _time,
    "timestamp_ntz": _time,
    "binary": lambda text: bytes.fromhex(text.removeprefix("\\x")),
}


@dataclass(frozen=True)
class Column:
    name: str
    type: str


@dataclass(frozen=True)
class QueryResult:
    columns: list[Column]
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, json: dict[str, Any]) -> QueryResult:
        """Raises `ValueError` for what Python cannot hold, such as a date after the year 9999."""
        columns = [Column(column["name"], column["type"]) for column in json["columns"]]
        for column in columns:
            if convert := _CONVERSIONS.get(column.type.partition("(")[0]):
                for row in json["rows"]:
                    value = row[column.name]
                    try:
                        row[column.name] = None if value is None else convert(value)
                    except (AttributeError, TypeError, ValueError) as cause:
                        raise ValueError(
                            f"column {column.name!r} has the {column.type} {value}, which Python "
                            "cannot hold. Cast it to text in the query"
                        ) from cause
        return cls(columns, json["rows"])
