"""What a version does when a program drives it.

Released records are compared with these same steps. So add steps at the end, and change none.
"""

import json
import shlex
import shutil
import uuid
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import boto3
import pyarrow
from pyarrow import parquet

from harness.destinations import SIGNING_KEY, Receiver, is_signed
from harness.places import Folder
from harness.process import wait_until
from harness.sandbox import Sandbox
from promises.shapes import shape

CONFIG = """\
[jobs.orders]
source = "in"
target = "lake/orders"
schedule = "daily 06:00"
notify = [{{ webhook = "{webhook}", signing_key = "env:KEY" }}]

[jobs.adopted]
source = "in"
target = "lake/adopted"
"""

# For the commands that 0.1.0 lacks.
LATER = (
    "sql 'select id from orders'",
    "quarantine orders",
    "reload orders --yes",
    "repartition orders --yes",
    "erase orders id=1 --yes",
    "repair orders --yes",
    "recover orders --yes",
    "stack",
    "slot orders",
    "recopy orders --yes",
)


class _Session:
    def __init__(self, sandbox: Sandbox) -> None:
        self.answers: dict[str, Any] = {}
        self._sandbox = sandbox

    def ask(self, line: str, **values: str) -> Any:
        process = self._sandbox.lakemark(*shlex.split(line.format(**values)), "--json")
        exit_code = process.wait()
        answer = json.loads(process.stdout) if process.stdout else None
        self.note(line, exit_code, answer)
        return answer

    def note(self, line: str, exit_code: int, answer: Any) -> None:
        fields = {} if answer is None else shape(answer)
        self.answers[f"{len(self.answers) + 1:02} {line}"] = {"exit code": exit_code} | fields


def _queue() -> str:
    sqs, name = boto3.client("sqs"), uuid.uuid4().hex
    dead = sqs.create_queue(QueueName=f"{name}-dead")["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=dead, AttributeNames=["All"])["Attributes"]["QueueArn"]
    policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 5})
    return str(sqs.create_queue(QueueName=name, Attributes={"RedrivePolicy": policy})["QueueUrl"])


def session(sandbox: Sandbox, cleanup: ExitStack, commands: Collection[str]) -> dict[str, Any]:
    """The job sets next to nothing, so its counts and types are those of the defaults."""
    files, receiver, said = Folder(sandbox.home), Receiver(cleanup), _Session(sandbox)
    ask = said.ask
    sandbox.environment["KEY"] = SIGNING_KEY

    files.put("in/a.csv", b"id,amount,day\n1,10,2026-10-17\n2,20,2026-10-18\n")
    ask("check")
    ask("init in")
    files.put("lakemark.toml", CONFIG.format(webhook=receiver.webhook()["webhook"]).encode())
    for line in ("check", "doctor orders", "preview in/a.csv", "run orders --dry-run"):
        ask(line)
    first = ask("run orders")["run_id"]

    files.put("in/copy.csv", files.read("in/a.csv"))
    files.put("in/wider.csv", b"id,amount,note\n3,30,tea\n")
    files.put("in/rescued.csv", b"id,amount\n4,many\n" + b"5,50\n" * 39)
    files.put("in/held.csv", b"id,amount\n6,1.5\n")
    files.put("in/_hidden.csv", b"id\n7\n")
    ask("run orders")
    files.put("in/a.csv", b"id,amount,day\n1,11,2026-10-17\n")
    for line in (
        "verify orders",
        "run orders",
        "show orders",
        "show lake/orders --limit 1",
        "status",
        "runs orders",
        "explain orders wider.csv",
        "explain orders held.csv",
        "retry orders",
        "schema orders",
        "schema orders --retype amount=double --dry-run",
        "schema orders --retype amount=double --yes",
        "retry orders",
        "compact orders --dry-run",
        "compact orders",
        "report",
        "suspend orders",
        "resume orders",
        "cancel orders",
        "unload orders wider.csv",
        "unload orders wider.csv --yes",
        "verify orders",
        "run missing",
        "run orders --no-such-flag",
        "run --source in --target lake/bare --state bare --max-files 1",
    ):
        ask(line)
    ask("runs orders {run}", run=first)
    ask("run orders --bookmark pause --to {run} --target replay", run=first)
    ask("rewind orders --to {run} --dry-run", run=first)
    ask("rewind orders --to {run} --yes --force", run=first)
    ask("reset orders --yes --force")
    ask("skip orders --prefix rescued --yes")
    ask("run orders --prefix a.csv")

    (sandbox.home / "lake/adopted").mkdir()
    parquet.write_table(pyarrow.table({"id": [1]}), sandbox.home / "lake/adopted/old.parquet")
    ask("adopt adopted --yes")

    watch = sandbox.lakemark("watch", "--source", "in", "--target", "lake/watched", "--json")
    wait_until(lambda: watch.exited or "\n" in watch.stdout, "the first run of `watch`")
    said.note("watch", watch.terminate(), json.loads(watch.stdout.splitlines()[0]))

    sandbox.environment["LAKEMARK_QUEUE_URL"] = _queue()
    for line in ("redrive --dry-run", "status orders", "run orders --remote"):
        ask(line)
    del sandbox.environment["LAKEMARK_QUEUE_URL"]

    files.put("other.toml", b'[jobs.other]\nsource = "in"\ntarget = "lake/other"\n')
    sandbox.environment |= {"LAKEMARK_CONFIG": "other.toml", "LAKEMARK_STATE": "dynamodb://named"}
    assert ask("check")["state"] == "dynamodb://named"
    del sandbox.environment["LAKEMARK_CONFIG"], sandbox.environment["LAKEMARK_STATE"]

    notifications = {
        json.loads(request.body)["occasion"]: shape(json.loads(request.body))
        | {name: "header" for name in request.headers if name.startswith("lakemark-")}
        | {"is signed": is_signed(request, SIGNING_KEY)}
        for request in reversed(receiver.accepted)
    }
    for line in LATER:
        if line.split()[0] in commands:
            ask(line)
    return {"answers": said.answers, "notifications": notifications}


def functions(sandbox: Sandbox, events: Path) -> dict[str, Any]:
    """The answers to a release's own samples, which `events` holds with the files they name."""
    shutil.copytree(events, sandbox.home / "events")
    samples = {path.name: json.loads(path.read_bytes()) for path in sorted(events.glob("*.json"))}
    answers = {}
    for name in ("ingest", "tick", "compact"):
        function = sandbox.function(name, LAKEMARK_CONFIG="events/lakemark.toml")
        for sample, event in samples.items():
            if name == _receiver_of(sample):
                answers[sample] = shape(function.invoke(event))

    # As the stack sets up a job that has no config.
    tick = sandbox.function(
        "tick",
        LAKEMARK_SOURCE="events/landing/orders",
        LAKEMARK_TARGET="lake/bare",
        LAKEMARK_STATE="state",
        LAKEMARK_JOB="named",
        LAKEMARK_OPTIONS="max_files = 1",
        LAKEMARK_STACK="stack",
    )
    answers["a job from variables"] = shape(tick.invoke({"job": "named"}))
    return answers


def _receiver_of(sample: str) -> str:
    return next((name for name in ("tick", "compact") if sample.startswith(name)), "ingest")
