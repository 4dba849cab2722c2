"""`lakemark stack` turns a config into parameters under which the template grants what it needs."""

import json
import subprocess
import sys
import uuid
import zipfile
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

import boto3
import pytest

from harness.data import csv_of
from harness.deployment import Deployment
from harness.job import Job
from harness.ledger import DynamoLedger
from harness.places import S3Prefix
from harness.process import ROOT, Process
from harness.sandbox import Sandbox
from harness.table import Table
from harness.template import INFRA, Stack, arn, needs, overrides_as_sam_reads_them

FUNCTIONS = ("ingest", "tick", "compact")
HERE = ("--account", "123456789012", "--region", "us-east-1")
ORDERS = '[jobs.orders]\nsource = "s3://land/orders/"\ntarget = "s3://lake/orders/"\n'


def start(sandbox: Sandbox, config: str, *arguments: str) -> Process:
    (sandbox.home / "lakemark.toml").write_text(config, "utf-8")
    return sandbox.lakemark("stack", *arguments)


def stack_of(sandbox: Sandbox, config: str, *arguments: str) -> tuple[Stack, list[str]]:
    """The stack, and the warnings. AWS would accept its parameters, policies and rule."""
    answer = json.loads(start(sandbox, config, "--json", *arguments).expect(0).stdout)
    stack = Stack(**answer["parameters"])

    assert stack.broken_rules() == []
    assert max(len(value.encode()) for value in answer["parameters"].values()) <= 4096
    assert len(stack["SourceRule"]["EventPattern"]) <= 2048
    for policy in stack.of_type("AWS::IAM::ManagedPolicy"):
        assert len(json.dumps(stack[policy]["PolicyDocument"], separators=(",", ":"))) <= 6144
    return stack, answer["warnings"]


def s3(*places: str) -> set[str]:
    return {f"arn:aws:s3:::{place}" for place in places}


def test_each_job_is_granted_its_own_places_and_no_more(sandbox: Sandbox) -> None:
    stack, warnings = stack_of(
        sandbox,
        f"""{ORDERS}glue_table = "sales.orders"
        notify = [{{ sns = "{arn("sns", "ops")}" }}, {{ eventbridge = "default" }}]
        [jobs.nightly]
        source = "s3://partner/a, b*/"
        target = "s3://other/nightly/"
        work_folder = "s3://scratch/nightly/"
        schedule = "every 1h"
        sql = 'select source.* from source join "s3://theirs/shops/" using (shop)'
        [jobs.people]
        source = "postgres://reader@db/shop"
        table = "people"
        password = "secretsmanager:prod/db#password"
        target = "s3://lake/people/"
        schedule = "every 1h"
        """,
        *HERE,
    )

    written = s3("lake/orders/*", "lake/orders.lakemark/*", "other/nightly/*", "scratch/nightly/*")
    written |= s3("lake/people/*", "lake/people.lakemark/*")
    read = s3("land/orders/*", "partner/a? b?/*", "theirs/shops/*")
    ingest, compact = stack.grants("ingest"), stack.grants("compact")
    assert warnings == []
    assert ingest["s3:PutObject"] == compact["s3:GetObject"] == written
    assert stack.policy_grants("RepairPolicyArn")["s3:DeleteObject"] == written
    assert ingest["s3:GetObject"] == written | read
    assert stack.policy_grants("ReadOnlyPolicyArn")["s3:GetObject"] == written | read
    assert ingest["glue:UpdateTable"] == {
        arn("glue", name) for name in ("catalog", "database/sales", "table/sales/orders")
    }
    assert "glue:UpdateTable" not in compact
    assert ingest["secretsmanager:GetSecretValue"] == {
        arn("secretsmanager", "secret:prod/db-??????")
    }
    assert ingest["sns:Publish"] == {arn("sns", "ops")}
    assert ingest["events:PutEvents"] == {arn("events", "event-bus/default")}
    assert stack.of_type("AWS::S3::Bucket") == {}
    assert json.loads(stack["SourceRule"]["EventPattern"])["detail"] == {
        "bucket": {"name": ["land"]},
        "object": {"key": [{"prefix": "orders/"}]},
    }


def test_a_family_is_granted_its_future_tables_and_its_overrides(sandbox: Sandbox) -> None:
    stack, _ = stack_of(
        sandbox,
        """[jobs.dms]
        source = "s3://land/dms/{schema}/{table}/"
        target = "s3://lake/raw/t_{schema}/{table}/"
        glue_table = "raw_{schema}.dms_{table}"
        table_format = "iceberg"
        overrides.people = { target = "s3://vault/people/" }
        """,
        "--region=cn-north-1",
    )

    compact = stack.grants("compact")
    assert compact["s3:PutObject"] == {
        f"arn:aws-cn:s3:::{place}*"
        for place in ("lake/raw/t_", "vault/people/", "vault/people.lakemark/")
    }
    assert "arn:aws-cn:glue:cn-north-1:*:table/raw_*/dms_*" in compact["glue:UpdateTable"]
    assert stack.of_type("AWS::Glue::Database") == {}


@pytest.mark.parametrize("count", [10, 30, 300])
def test_many_jobs_are_granted_the_folders_above_them(sandbox: Sandbox, count: int) -> None:
    config = "".join(
        f'[jobs.t{n}]\nsource = "s3://land/in/table-{n}/"\ntarget = "s3://lake/out/table-{n}/"\n'
        f'glue_table = "sales.table_{n}"\n'
        for n in range(count)
    )

    stack, warnings = stack_of(sandbox, config, *HERE)

    written = stack.grants("ingest")["s3:PutObject"]
    if count == 10:
        assert (len(written), warnings) == (20, [])
    else:
        assert written == s3("lake/out/*")
        assert "the folders above them are granted" in warnings[-1]


def test_what_cannot_be_granted_exactly_is_said(sandbox: Sandbox) -> None:
    config = """[jobs.feeds]
        source = "s3://one/landing/{table}/"
        target = "s3://one/{table}/"
        [jobs.copy]
        source = "table:glue:theirs.shops"
        target = "s3://lake/shops/"
        """

    _, warnings = stack_of(sandbox, config)
    stack, fewer = stack_of(sandbox, config, "--also-read", "s3://theirs/shops/")

    assert "--also-read" in warnings[0]
    assert "also covers the input s3://one/landing/" in warnings[1]
    assert fewer == warnings[1:]
    tick = stack.grants("tick")
    assert "arn:aws:s3:::theirs/shops/*" in tick["s3:GetObject"] - tick["s3:PutObject"]
    assert "arn:aws:glue:*:*:table/theirs/shops" in tick["glue:GetTable"]
    assert "glue:UpdateTable" not in tick


def test_a_stack_keeps_the_buckets_that_it_created(sandbox: Sandbox) -> None:
    config = ORDERS.replace("//land", "//lakemark-landing-123456789012-us-east-1")
    config = config.replace("//lake/", "//lakemark-lake-123456789012-us-east-1/")

    stack, _ = stack_of(sandbox, config)

    assert stack.of_type("AWS::S3::Bucket").keys() == {"NewSourceBucket", "NewLakeBucket"}
    senders = stack["WorkQueuePolicy"]["PolicyDocument"]["Statement"]
    assert [it["Principal"]["Service"] for it in senders] == [
        "s3.amazonaws.com",
        "events.amazonaws.com",
    ]


@pytest.mark.parametrize(
    ("config", "arguments", "advice"),
    [
        (ORDERS.replace("s3://land", "/land"), [], 'job "orders": /land/orders/ is a folder'),
        (f'state = "dynamodb://mine"\n{ORDERS}', [], "sets `state`"),
        (f'[local_buckets]\nland = "x"\n{ORDERS}', [], "sets `local_buckets`"),
        (f'{ORDERS}hash = ["a"]\nhash_key = "env:KEY"', [], "no variable KEY"),
        (f'[vars]\na = ""\n{ORDERS}', ["--var", "a=1,2"], "at commas"),
        (ORDERS, ["--account", "prod"], "twelve digits"),
    ],
)
def test_what_would_not_work_on_lambda_is_refused(
    sandbox: Sandbox, config: str, arguments: list[str], advice: str
) -> None:
    refused = start(sandbox, config, *arguments).expect(2)

    assert advice in refused.stderr
    assert refused.stdout == ""


def test_a_variable_must_reach_the_functions(sandbox: Sandbox) -> None:
    config = '[vars]\nstage = "dev"\n' + ORDERS.replace("//lake", "//lake-${stage}")
    sandbox.environment["LAKEMARK_VAR_STAGE"] = "prod"

    assert "--var stage=VALUE" in start(sandbox, config).expect(2).stderr
    stack, _ = stack_of(sandbox, config, "--var", "stage=prod")

    assert stack.variables("tick")["LAKEMARK_VARS"] == "stage=prod"
    assert "arn:aws:s3:::lake-prod/orders/*" in stack.grants("tick")["s3:PutObject"]


def test_sam_reads_the_output_as_it_is_meant(sandbox: Sandbox) -> None:
    config = ORDERS.replace("land/orders", "land/注文 'a=b' \\\"c\\\"")
    file = sandbox.home / "parameters.yaml"
    file.write_text(start(sandbox, config).expect(0).stdout, "utf-8")
    meant = json.loads(start(sandbox, config, "--json").expect(0).stdout)["parameters"]

    read = overrides_as_sam_reads_them(
        ["--parameter-overrides", f"file://{file}", "CreateGlueDatabase=false"]
    )

    assert read == meant | {"CreateGlueDatabase": "false"}
    assert read["SecretArns"] == ""


def test_jobs_in_several_buckets_load_by_events_within_their_grants(
    aws_job: Job,
    landing: S3Prefix,
    lake: S3Prefix,
    ledger: DynamoLedger,
    emulator: str,
    cleanup: ExitStack,
) -> None:
    name, client, events = uuid.uuid4().hex, landing.s3, boto3.client("events")
    client.create_bucket(Bucket=name)
    boto3.client("glue").create_database(DatabaseInput={"Name": name})
    stack, _ = stack_of(
        aws_job.sandbox,
        f"""[jobs.orders]
        source = "{landing.location}"
        target = "{lake.location}"
        glue_table = "{name}.orders"
        [jobs.feeds]
        source = "s3://{name}/in/{{table}}/"
        target = "s3://{name}/out/{{table}}/"
        table_format = "iceberg"
        glue_table = "{name}.feed_{{table}}"
        [jobs.total]
        sql = 'select count(*) as id from orders cross join "feeds.shops"'
        target = "s3://{lake.bucket}/total/"
        """,
        *HERE,
    )
    deployment = Deployment(aws_job, emulator, cleanup)
    deployment.variables["LAKEMARK_STATE"] = ledger.location
    events.put_rule(Name=name, EventPattern=stack["SourceRule"]["EventPattern"])
    events.put_targets(Rule=name, Targets=[{"Id": "ingest", "Arn": deployment.queue.arn}])
    for bucket in (landing.bucket, name):
        subprocess.run([sys.executable, INFRA / "enable_eventbridge.py", bucket], check=True)
    ingest, tick, compact = map(deployment.function, FUNCTIONS)

    landing.put("a.csv", csv_of([1, 2]))
    for key in ("in/shops/a.csv", "elsewhere/a.csv"):
        client.put_object(Bucket=name, Key=key, Body=csv_of([1, 2, 3]))
    assert deployment.queue.depth() == 2
    deployment.drain(ingest)
    assert Table(lake.location).ids() == [1, 2]
    for _ in range(2):
        tick.invoke({})
        deployment.drain(ingest)
    compact.invoke({})

    assert Table(f"s3://{lake.bucket}/total/").ids() == [6]
    for call in (call for call in deployment.calls if call.service in ("s3", "glue")):
        grants = stack.grants(call.caller)
        for action, resource in needs(call):
            assert any(fnmatchcase(resource, it) for it in grants[action]), (action, resource)


@pytest.mark.parametrize("architecture", ["x86_64", "arm64"])
def test_sam_packages_the_bundle_with_no_build(
    tmp_path: Path, lake: S3Prefix, architecture: str
) -> None:
    for name in FUNCTIONS:
        (tmp_path / name).write_text(name, "utf-8")
    bundle = [INFRA / "bundle.py", architecture, tmp_path, tmp_path]
    subprocess.run([sys.executable, *map(str, bundle)], check=True)
    (tmp_path / "config").mkdir()
    (tmp_path / "config/lakemark.toml").write_text(ORDERS, "utf-8")

    template = f"--template={tmp_path}/template-{architecture}.yaml"
    packaged = subprocess.check_output(
        [ROOT / "scripts/sam", "package", template, f"--s3-bucket={lake.bucket}"], text=True
    )

    assert packaged.count(f"CodeUri: s3://{lake.bucket}/") == len(FUNCTIONS)
    assert f"Default: {architecture}\n" in packaged
    assert "cargolambda" not in packaged
    for name in FUNCTIONS:
        with zipfile.ZipFile(tmp_path / f"{name}-{architecture}.zip") as archive:
            assert archive.read("bootstrap") == name.encode()
            assert archive.getinfo("bootstrap").external_attr >> 16 & 0o111 == 0o111


def test_inputs_and_secrets_are_granted_however_they_are_named(sandbox: Sandbox) -> None:
    secret, bucket = arn("secretsmanager", "secret:prod-orders"), arn("s3tables", "bucket/theirs")
    stack, warnings = stack_of(
        sandbox,
        f"""[jobs.a]
        source = "table:s3://theirs/t/metadata/v1.metadata.json"
        target = "s3://lake/a/"
        hash = ["id"]
        hash_key = "secretsmanager:{secret}"
        [jobs.b]
        source = "table:{bucket}/sales/shops"
        target = "s3://lake/b/"
        """,
    )

    ingest = stack.grants("ingest")
    assert "arn:aws:s3:::theirs/t/*" in ingest["s3:GetObject"]
    assert ingest["secretsmanager:GetSecretValue"] == {secret, f"{secret}-??????"}
    assert [f"the jobs only read {bucket}" in warning for warning in warnings] == [True]
