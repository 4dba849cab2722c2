"""Loads TPC-H lineitem into Delta and into Iceberg, in turns.

cargo build --release --bin lakemark
"$(scripts/venv tests/bench)/bin/python" tests/bench/iceberg.py
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from peers import RELEASE, Sample, expected_totals, measure
from workloads import CACHE, WORKLOADS, connect

CASES = {
    "Delta": "",
    "Delta, plain encodings": 'parquet_encodings = "plain"',
    "Iceberg": 'table_format = "iceberg"',
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    option = parser.add_argument
    option("--binary", type=Path, default=RELEASE / "lakemark", help="default: the release build")
    option("--scale", type=float, default=1)
    option("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    workload = WORKLOADS["lineitem"]
    folder = workload.folder(arguments.scale)
    expected = expected_totals(workload, folder)

    samples: dict[str, list[Sample]] = {case: [] for case in CASES}
    for case, options in [*CASES.items()] * arguments.rounds:
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch, connect() as database:
            config = Path(scratch) / "lakemark.toml"
            config.write_text(f'[jobs.t]\nsource = "{folder}"\ntarget = "t"\n{options}\n')
            taken = measure([str(arguments.binary), "run", "--config", str(config)], {})
            files = list(Path(scratch).glob("t/**/*.parquet"))
            if workload.totals(database.read_parquet([str(file) for file in files])) != expected:
                sys.exit(f"{case} has other rows than its input")
            samples[case].append(Sample(*taken, sum(file.stat().st_size for file in files)))

    print(
        "| Table | Median s | CPU s | Peak MiB | Output MB |\n| --- | ---: | ---: | ---: | ---: |"
    )
    for case, runs in samples.items():
        print(
            f"| {case} | {median(run.seconds for run in runs):.2f} "
            f"| {median(run.cpu_seconds for run in runs):.2f} "
            f"| {max(run.peak_bytes for run in runs) / 2**20:.0f} "
            f"| {runs[0].output_bytes / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
