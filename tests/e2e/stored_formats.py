"""Writes a fixture of what this version stores, for later versions to open and continue.

cargo build --bin lakemark
"$(scripts/venv tests)/bin/python" tests/e2e/emulator.py \\
  "$(scripts/venv tests)/bin/python" tests/e2e/stored_formats.py

It goes to tests/fixtures/format-N/, where N is the ledger's format. Once a format is released,
leave its fixture as it is.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import boto3

from harness.environment import EMULATOR_VARIABLE
from harness.ledger import DynamoLedger
from harness.places import Folder, Place, S3Prefix
from harness.process import ROOT
from harness.sandbox import Sandbox

FIXTURES = ROOT / "tests" / "fixtures"
JOBS = ("delta", "plain")
NAME = "lakemark-fixture"
"""Of the bucket and of the DynamoDB table."""

CONFIG = """\
state = "{state}"

[jobs.delta]
source = "{root}in"
target = "{root}lake/delta"
partition_by = ["region"]
max_rescued = 0.5
compaction = {{ min_files = 2, min_age = "0s" }}

[jobs.plain]
source = "{root}in"
target = "{root}lake/plain"
table_format = "parquet"
on_overwrite = "replace"
max_rescued = 0.5
compaction = {{ min_files = 2, min_age = "0s" }}
"""

# What format 2 added. It has a config of its own, beside the one that every format has.
FEATURES = """\
state = "{state}"

[jobs.people]
source = "{root}changes"
target = "{root}lake/people"
write_mode = "upsert"
primary_key = ["id"]
order_by = "version"
delete_when = "op = 'D'"

[jobs.sales]
source = "{root}sales"
target = "{root}lake/sales"
on_overwrite = "replace"
expect.small = {{ check = "amount < 100", action = "quarantine" }}

[jobs.doubled]
source = "table:sales"
target = "{root}lake/doubled"
on_upstream_removal = "follow"
sql = "select id, email, amount * 2 as twice from source"

[jobs.total]
target = "{root}lake/total"
sql = "select sum(twice) as twice from doubled"

[jobs.feeds]
source = "{root}feeds/{{table}}/"
target = "{root}lake/feeds/{{table}}/"
"""

# Iceberg's metadata has absolute locations, so only a bucket's table can be restored elsewhere.
ICEBERG = """
[jobs.ice]
source = "table:sales"
target = "{root}lake/ice"
table_format = "iceberg"
on_upstream_removal = "follow"
sql = "select id, email, amount from source"
"""

SALES_HEADER = b"id,email,amount,town,fax\n"


def empty_aws() -> tuple[S3Prefix, DynamoLedger]:
    """Bookmarks hold the bucket's name, so it is always the same."""
    bucket = S3Prefix(boto3.client("s3"), NAME, "")
    ledger = DynamoLedger(boto3.client("dynamodb"), NAME)
    bucket.s3.create_bucket(Bucket=NAME)
    bucket.clear()
    with suppress(ledger.dynamodb.exceptions.ResourceNotFoundException):
        ledger.drop()
    ledger.create()
    return bucket, ledger


def copy(source: Place, target: Place) -> None:
    for name in source.names():
        target.put(name, source.read(name))


def live_a_little(sandbox: Sandbox, files: Place) -> None:
    """Leaves loads, an added column, a rescued value, a compaction, an unload and a held file."""

    def each_job(command: str, *arguments: str, exit_code: int = 0) -> None:
        for job in JOBS:
            sandbox.lakemark(command, job, *arguments).expect(exit_code)

    files.put("in/a.csv", b"id,region,amount\n1,eu,1.5\n2,us,2.5\n")
    each_job("run")
    files.put("in/b.csv", "id,region,amount,note\n3,eu,many,抹茶\n4,eu,4.5,tea\n".encode())
    each_job("run")
    each_job("compact")
    files.put("in/unloaded.csv", b"id,region,amount\n5,jp,5.5\n")
    files.put("in/held.csv", b'id,region,amount\n6,"eu,6.5\n')
    each_job("run", exit_code=1)
    each_job("unload", "unloaded.csv", "--yes")


def use_the_features(sandbox: Sandbox, files: Place) -> None:
    """Leaves a tombstone, a quarantined row, a renamed and a dropped column, and an erasure."""

    def lakemark(line: str) -> None:
        sandbox.lakemark(*line.split(), "--config", "features.toml").expect(0)

    files.put("changes/1.csv", b"id,version,op,name\n1,1,I,Ana\n2,1,I,Bo\n")
    files.put("sales/a.csv", SALES_HEADER + b"1,ana@example.com,10,Oslo,x\n")
    files.put(
        "sales/b.csv", SALES_HEADER + b"2,bo@example.com,20,Rome,x\n3,cy@example.com,30,Bern,x\n"
    )
    files.put("sales/c.csv", SALES_HEADER + b"4,di@example.com,400,Graz,x\n")
    files.put("feeds/shops/a.csv", b"id\n1\n")
    lakemark("run")
    files.put("changes/2.csv", b"id,version,op,name\n1,5,U,Anna\n2,5,D,Bo\n")
    lakemark("schema sales --rename town=city --drop fax --yes")
    lakemark("run")
    lakemark("erase sales email=bo@example.com --yes")
    lakemark("run")


def main() -> None:
    if EMULATOR_VARIABLE not in os.environ:
        sys.exit(__doc__)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        draft, endpoint = scratch / "draft", os.environ[EMULATOR_VARIABLE]
        local, aws = Folder(scratch / "sqlite"), Folder(scratch / "dynamodb")

        local.put("lakemark.toml", CONFIG.format(state="state", root="").encode())
        live_a_little(Sandbox(local.path, endpoint, cleanup), local)
        local.put("features.toml", FEATURES.format(state="state", root="").encode())
        use_the_features(Sandbox(local.path, endpoint, cleanup), local)
        with closing(sqlite3.connect(local.path / "state/ledger.sqlite")) as database:
            database.execute("VACUUM")
            [version] = database.execute("SELECT max(format) FROM items").fetchone()

        bucket, ledger = empty_aws()
        config = CONFIG.format(state=ledger.location, root=bucket.location)
        aws.put("lakemark.toml", config.encode())
        live_a_little(Sandbox(aws.path, endpoint, cleanup), bucket)
        config = (FEATURES + ICEBERG).format(state=ledger.location, root=bucket.location)
        aws.put("features.toml", config.encode())
        use_the_features(Sandbox(aws.path, endpoint, cleanup), bucket)
        items = sorted(map(json.dumps, ledger.dynamodb.scan(TableName=NAME)["Items"]))
        aws.put("items.json", ("[\n" + ",\n".join(items) + "\n]\n").encode())
        copy(bucket, Folder(aws.path / "bucket"))

        for folder in (local, aws):
            for name in folder.names():
                assert bytes(scratch) not in folder.read(name), f"{name} has this machine's path"
            copy(folder, Folder(draft / folder.path.name))
        shutil.rmtree(FIXTURES / f"format-{version}", ignore_errors=True)
        print(shutil.copytree(draft, FIXTURES / f"format-{version}"))


if __name__ == "__main__":
    main()
