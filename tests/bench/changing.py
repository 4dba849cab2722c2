"""Recovers a ledger of many bookmarks, and repartitions a large table. Each result is checked.

cargo build --release --bin lakemark
"$(scripts/venv tests/bench)/bin/python" tests/bench/changing.py
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from deltalake import DeltaTable

from peers import RELEASE, measure
from workloads import CACHE, connect

MIB = 1024 * 1024


def command(binary: Path, folder: Path, options: str, *words: str) -> list[str]:
    config = folder / "lakemark.toml"
    config.write_text(f'state = "state"\n[jobs.t]\nsource = "in"\ntarget = "t"\n{options}\n')
    return [str(binary), *words, "t", "--config", str(config), "--json"]


def report(work: str, timed: list[str]) -> None:
    seconds, _, peak_bytes = measure(timed, {})
    print(f"{work}: {seconds:.2f} s, {peak_bytes / MIB:,.0f} MiB", flush=True)


def recover(binary: Path, folder: Path, files: int) -> None:
    for n in range(files):
        (folder / f"in/{n:07}.csv").write_text(f"id\n{n}\n")
    run = command(binary, folder, "", "run")
    subprocess.run(run, check=True, capture_output=True)
    shutil.rmtree(folder / "state")

    report(f"recover {files:,} bookmarks", command(binary, folder, "", "recover", "--yes"))

    counts = json.loads(subprocess.check_output(run))["files"]
    if (counts["ingested"], counts["skipped"]) != (0, files):
        sys.exit(f"the next run has {counts}")


def totals(table: Path) -> list[tuple[object, ...]]:
    with connect() as database:
        rows = database.read_parquet(DeltaTable(table).file_uris(), hive_partitioning=True)
        return rows.aggregate("shop, count(*), sum(id), sum(hash(note))").order("shop").fetchall()


def repartition(binary: Path, folder: Path, rows: int, shops: int) -> None:
    with connect() as database:
        columns = f"range id, 's' || hash(range) % {shops} shop, md5(range::text) note"
        made = database.sql(f"select {columns}, range % 9973 / 100 cost from range({rows})")
        made.write_parquet(str(folder / "in/rows.parquet"))
    subprocess.run(command(binary, folder, "", "run"), check=True, capture_output=True)
    before = totals(folder / "t")

    timed = command(binary, folder, 'partition_by = ["shop"]', "repartition", "--yes")
    report(f"repartition {rows:,} rows into {shops:,} partitions", timed)

    if totals(folder / "t") != before or len(list(folder.glob("t/shop=*"))) != shops:
        sys.exit("the table does not have each row in its partition")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--binary", type=Path, default=RELEASE / "lakemark")
    binary = parser.parse_args().binary.resolve()
    if not binary.exists():
        parser.error(f"{binary} is missing: run `cargo build --release --bin lakemark`")

    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:

        def new_folder() -> Path:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            (folder / "in").mkdir()
            return folder

        for files in (10_000, 100_000):
            recover(binary, new_folder(), files)
        for rows, shops in [(1_000_000, 30), (10_000_000, 30), (10_000_000, 1000)]:
            repartition(binary, new_folder(), rows, shops)


if __name__ == "__main__":
    main()
