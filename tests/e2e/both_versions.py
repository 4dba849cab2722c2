"""Upgrades a busy job: an older release and this version load one table at the same time.

cargo build --workspace
"$(scripts/venv tests)/bin/python" tests/e2e/emulator.py \\
  "$(scripts/venv tests)/bin/python" tests/e2e/both_versions.py BINARIES [SEED...]

BINARIES is a folder with the older lakemark, ingest, tick and compact. The older release must have
an earlier ledger format. Six seeds in a row meet every mishap.
"""

import io
import itertools
import json
import os
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import boto3
from pyarrow import parquet

from harness import events, loopback
from harness.data import csv_of
from harness.environment import EMULATOR_VARIABLE
from harness.job import NAME, Job
from harness.ledger import DynamoLedger
from harness.loopback import Request
from harness.places import S3Prefix
from harness.process import wait_until
from harness.proxy import Match, Proxy, is_commit, is_data_upload, is_ledger_call, is_write
from harness.release import ReleaseSandbox
from harness.sandbox import Sandbox

REFUSAL = "written by a newer Lakemark"
READERS = ("check", "doctor", "status", "runs", "show", "schema", "verify", "run --dry-run")
MISHAPS = list(itertools.product(("at", "after", "before"), ("stalled", "killed")))


def around_the_commit(moment: str) -> Match:
    committed = False

    def follows_it(request: Request) -> bool:
        nonlocal committed
        committed |= is_commit(request)
        return committed and is_ledger_call(request) and is_write(request)

    return {"before": is_data_upload, "at": is_commit, "after": follows_it}[moment]


class Version:
    """One version's workers. Each method says whether its work was done."""

    def __init__(self, name: str, sandbox: Sandbox, tally: Counter[str]) -> None:
        self.name, self.sandbox, self._tally = name, sandbox, tally
        self.functions = {
            function: sandbox.function(function, LAKEMARK_CONFIG="lakemark.toml")
            for function in ("ingest", "tick", "compact")
        }

    def invoke(self, name: str, event: Any) -> bool:
        function = self.functions[name]
        logged = len(function.process.stdout), len(function.process.stderr)
        call = function.finish(function.send(event))
        said = function.process.stdout[logged[0] :] + function.process.stderr[logged[1] :]
        is_done = not (call.failed or call.payload.get("batchItemFailures"))
        return self._count(name, is_done, said + str(call.payload))

    def deliver(self, url: str) -> bool:
        return self.invoke("ingest", events.sqs(message=events.s3(url)))

    def run(self) -> bool:
        process = self.sandbox.lakemark("run", NAME)
        return self._count("run", process.wait() == 0, process.stderr)

    def _count(self, what: str, is_done: bool, said: str) -> bool:
        outcome = "done" if is_done else "refused" if REFUSAL in said else "failed"
        self._tally[f"{self.name} {what} {outcome}"] += 1
        if outcome == "failed":
            print(f"  {self.name} {what} failed: {said[-600:]}")
        return is_done


class Upgrade:
    def __init__(self, binaries: Path, table_format: str, seed: int, cleanup: ExitStack) -> None:
        self.tally: Counter[str] = Counter()
        self._format, self._random = table_format, random.Random(seed)
        self._ids: list[int] = []
        self._queue: list[str] = []

        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "home"
        home.mkdir()
        s3, name, emulator = boto3.client("s3"), uuid.uuid4().hex, os.environ[EMULATOR_VARIABLE]
        s3.create_bucket(Bucket=name)
        self._ledger = DynamoLedger(boto3.client("dynamodb"), name)
        self._ledger.create()
        self._bucket = S3Prefix(s3, name, "")
        source, target = S3Prefix(s3, name, "in/"), S3Prefix(s3, name, "orders/")
        self._job = Job(Sandbox(home, emulator, cleanup), source, target, self._ledger)
        self._job.configure(table_format=table_format, lease="3s")
        with (home / "lakemark.toml").open("a") as config:
            config.write('compaction = { min_files = 2, min_age = "0s" }\n')

        self._old = Version("old", ReleaseSandbox(binaries, home, emulator, cleanup), self.tally)
        self._new = Version("new", self._job.sandbox, self.tally)
        self._proxy = Proxy(emulator)
        proxied = cleanup.enter_context(loopback.serve(self._proxy.respond))
        self._unlucky = ReleaseSandbox(binaries, home, proxied, cleanup).function(
            "ingest", LAKEMARK_CONFIG="lakemark.toml"
        )

    def play(self, moment: str, fate: str) -> None:
        self._work(self._old)
        self._look_without_writing()

        url = self._arrive()
        with self._proxy.delaying(around_the_commit(moment)) as delay:
            call = self._unlucky.send(events.sqs(message=events.s3(url)))
            wait_until(delay.caught.is_set, "the old worker to reach its commit")
            if fate == "killed":
                self._unlucky.process.kill()
            else:
                self._unlucky.process.freeze()
            self._work(self._old, self._new)
            # The kept request lands when the block ends: either in a race, or long after the lease.
            if self._random.random() < 0.5:
                self._drain()
        if fate == "stalled":
            self._unlucky.process.thaw()
        self._work(self._old, self._new)
        if fate == "stalled":
            answer = self._unlucky.finish(call)
            self.tally[f"stalled worker answered {answer.payload}"[:120]] += 1

        self._drain()
        self._check()
        refusal = self._old.sandbox.lakemark("run", NAME).expect(1)
        assert REFUSAL in refusal.stderr, str(refusal)
        assert self._new.invoke("compact", {"job": NAME})
        self._check()

    def _arrive(self) -> str:
        ids = range(len(self._ids), len(self._ids) + self._random.randint(1, 4))
        self._ids += ids
        self._job.source.put(f"{ids[0]}.csv", csv_of(ids))
        self._queue.append(self._job.url(f"{ids[0]}.csv"))
        return self._queue[-1]

    def _work(self, *versions: Version) -> None:
        """Every worker of these versions at once, while files arrive."""

        def consume(version: Version) -> None:
            for _ in range(2):
                url = waiting.pop()
                if version.deliver(url):
                    self._queue.remove(url)

        def start(delay: float, task: Any, *arguments: Any) -> None:
            time.sleep(delay)
            task(*arguments)

        waiting = [self._arrive() for _ in range(2 * len(versions))]
        tasks: list[tuple[Any, ...]] = [(self._random.random(), self._arrive)]
        for version in versions:
            own: list[tuple[Any, ...]] = [(consume, version), (version.run,)]
            own += [(version.invoke, name, {"job": NAME}) for name in ("tick", "compact")]
            # Without a head start, old workers would be refused before they had begun.
            late = self._random.uniform(0.5, 4) if version is self._new else 0
            tasks += [(late + self._random.random() / 2, *task) for task in own]
        with ThreadPoolExecutor(len(tasks)) as pool:
            started = [pool.submit(start, *task) for task in tasks]
            # A run that a tick has queued waits for the next tick, and so do those behind it.
            while wait(started, timeout=3).not_done:
                versions[-1].invoke("tick", events.sample("tick.json"))
            for task in started:
                task.result()

    def _drain(self) -> None:
        """Delivers each message that no worker has acknowledged, as the queue would."""

        def is_empty() -> bool:
            self._queue = [url for url in self._queue if not self._new.deliver(url)]
            return not self._queue

        wait_until(is_empty, "the new function to take every message")

    def _look_without_writing(self) -> None:
        def stored() -> Any:
            items = self._ledger.dynamodb.scan(TableName=self._ledger.name)["Items"]
            return sorted(map(json.dumps, items)), self._bucket.names()

        before = stored()
        for command in READERS:
            self._new.sandbox.lakemark(*command.split()).expect(0, 1)
            assert stored() == before, f"`{command}` wrote something"
        self._work(self._old)
        assert all(outcome.endswith(" done") for outcome in self.tally), self.tally

    def _check(self) -> None:
        job = self._job
        if self._format == "delta":
            ids = job.table.ids()
        else:
            files = (io.BytesIO(job.target.read(name)) for name in job.target.names())
            ids = sorted(n for file in files for n in parquet.read_table(file)["id"].to_pylist())
        assert ids == self._ids, f"expected 0 to {self._ids[-1]}, and found {ids}"
        [status] = json.loads(job.sandbox.lakemark("status", "--json").expect(0).stdout)["jobs"]
        assert not status["held"], status
        job.sandbox.lakemark("verify").expect(0)


def main(binaries: Path, seeds: list[int]) -> None:
    for seed, table_format in itertools.product(seeds, ("delta", "parquet")):
        moment, fate = MISHAPS[seed % len(MISHAPS)]
        print(f"seed {seed}, {table_format}: an old worker is {fate} {moment} its commit")
        with ExitStack() as cleanup:
            upgrade = Upgrade(binaries, table_format, seed, cleanup)
            upgrade.play(moment, fate)
            print("  exact;", dict(sorted(upgrade.tally.items())), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or EMULATOR_VARIABLE not in os.environ:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]] or list(range(len(MISHAPS))))
