"""Counts the requests that the real functions make for an idle family, and prices a month of them.

cargo build --release --workspace
"$(scripts/venv tests/bench)/bin/python" tests/bench/idle_family.py [--tables 200]

AWS is the stand-in of lambda_path.py, with its prices. One family is of folders, and one captures
the log of a real PostgreSQL. It takes over five minutes, since it waits for the members to rest.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg

from capture import CONFIG
from database import url_of
from lambda_path import HOURS_PER_MONTH, Function, Measure, Stack
from peers import HERE, RELEASE
from stand_in import Object

sys.path.append(str(HERE.parent / "e2e"))
from harness import events
from harness.servers import ADMIN, HOST, PASSWORD, postgres

MEMORY_MB = {"ingest": 1769, "tick": 512, "compact": 1769}
MINUTES, DAYS = 60 * HOURS_PER_MONTH, HOURS_PER_MONTH / 24
# Every tick looks at a member for this long after it was written to.
BUSY_MINUTES = 4
# Triggers that never fire, so that each measure has only the work that it is about.
QUIET = 'schedule = "0 0 29 2 *"\ncompaction.min_age = "0s"\n'
FOLDERS = '[jobs.shop]\nsource = "s3://landing/{table}"\ntarget = "s3://lake/{table}"\n'


class Family:
    def __init__(self, config: str, options: argparse.Namespace, cleanup: ExitStack) -> None:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "lakemark.toml"
        path.write_text(config + QUIET, "utf-8")
        self.stack = Stack(options, cleanup)
        self.stack.environment |= {"LAKEMARK_CONFIG": str(path), "DB_PASSWORD": PASSWORD}
        self.functions: dict[str, Function] = {name: self.stack.start(name) for name in MEMORY_MB}

    def invoke(self, name: str, event: object) -> list[tuple[str, Measure]]:
        """Also has `ingest` do whatever that puts in the queue, ten messages at a time."""
        measures, queue = [(name, self.functions[name].invoke(event))], self.stack.aws.messages
        while queue:
            bodies = {f"m{n}": queue.pop(0) for n in range(min(10, len(queue)))}
            measures.append(("ingest", self.functions["ingest"].invoke(events.sqs(**bodies))))
        return measures


def report(title: str, lines: list[tuple[str, float, list[tuple[str, Measure]]]]) -> None:
    print(f"\n| {title} | Times a month | Requests each | Seconds each | A month |")
    print("|---|--:|--:|--:|--:|")
    total = 0.0
    for work, times, measures in lines:
        dollars = times * sum(one.dollars(MEMORY_MB[name]) for name, one in measures)
        requests = sum(len(one.calls) for _, one in measures)
        seconds = sum(one.seconds for _, one in measures)
        print(f"| {work} | {times:,.0f} | {requests:,} | {seconds:.2f} | ${dollars:.2f} |")
        total += dollars
    print(f"| In all | | | | ${total:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("--binaries", type=Path, default=RELEASE, help="default: the release build's folder")
    option("--tables", type=int, default=200, help="default: 200")
    option("--latency", type=float, default=10, help="milliseconds for a request (default: 10)")
    options = parser.parse_args(namespace=argparse.Namespace(cores=1))

    with ExitStack() as cleanup:
        address = f"{HOST}:{cleanup.enter_context(postgres()).port}/postgres"
        admin = cleanup.enter_context(psycopg.connect(url_of(address), autocommit=True))
        config = CONFIG.format(user=ADMIN, address=address).replace("lake/", "s3://lake/")
        folders, log = (Family(text, options, cleanup) for text in (FOLDERS, config))
        for number in range(options.tables):
            folders.stack.aws.objects[f"landing/t{number}/a.csv"] = Object(b"id\n1\n")
            admin.execute(f"CREATE TABLE t{number} (id int PRIMARY KEY, note text)")
            admin.execute(f"INSERT INTO t{number} VALUES (1, 'a')")
        admin.execute("CREATE PUBLICATION lakemark FOR ALL TABLES; CREATE SCHEMA other")

        def run(family: Family) -> list[tuple[str, Measure]]:
            # Other tables go on writing to the log.
            admin.execute("DROP TABLE IF EXISTS other.noise; SELECT 1 INTO other.noise")
            return family.invoke("tick", {"job": "shop"})

        daily = {}
        for family in (log, folders):
            run(family)
            family.invoke("tick", {})
            scan, compaction = run(family), family.invoke("compact", {})
            daily[family] = scan, compaction, family.invoke("tick", {})
        time.sleep(60 * BUSY_MINUTES + 5)

        for family, title in [(folders, "Folders"), (log, "A log")]:
            family.invoke("tick", {})
            scan, compaction, busy_tick = daily[family]
            reading = ("A run", MINUTES / 5, run(log)) if family is log else ("A scan", DAYS, scan)
            busy_ticks = DAYS * BUSY_MINUTES * (1 if family is log else 2)
            lines = [
                ("An idle tick", MINUTES, family.invoke("tick", {})),
                reading,
                ("An idle compaction", HOURS_PER_MONTH, family.invoke("compact", {})),
                ("Clean-up of every table", DAYS, compaction),
                ("A tick that looks at every table", busy_ticks, busy_tick),
            ]
            report(f"{title}, {options.tables} tables", lines)


if __name__ == "__main__":
    main()
