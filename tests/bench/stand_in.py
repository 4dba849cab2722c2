"""S3, DynamoDB and SQS in memory, with only the calls that Lakemark's functions make.

Unlike moto it answers in parallel and at once, so the time measured is Lakemark's and the added
latency. It checks conditions, but not signatures, checksums or limits.
"""

import json
import math
import re
import threading
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import unescape

from harness.loopback import Reply, Request


@dataclass(frozen=True)
class Call:
    name: str
    subject: str
    charge: str
    """What it is billed as."""
    units: int
    started: float
    finished: float


@dataclass(frozen=True)
class Object:
    data: bytes
    etag: str = field(default_factory=lambda: f'"{uuid.uuid4().hex}"')
    modified: float = field(default_factory=time.time)


class StandIn:
    def __init__(self) -> None:
        self.latency = 0.0
        self.calls: list[Call] = []
        self.objects: dict[str, Object] = {}
        """By `bucket/key`."""
        self.messages: list[str] = []
        self._parts: dict[str, dict[int, bytes]] = {}
        self._items: dict[str, dict[str, Any]] = defaultdict(dict)
        self._lock = threading.Lock()

    def respond(self, request: Request) -> Reply:
        started = time.perf_counter()
        time.sleep(self.latency)
        service, _, name = request.headers.get("x-amz-target", "").partition(".")
        with self._lock:
            if not service:
                name, reply = self._s3(request)
                subject, units = unquote(request.target), 1
                charge = "s3 read" if name in ("GetObject", "HeadObject") else "s3 write"
            elif name == "SendMessage":
                self.messages.append(json.loads(request.body)["MessageBody"])
                reply, subject, charge, units = _json({}), "", "sqs", 1
            else:
                call = json.loads(request.body)
                reply, units = self._dynamodb(name, call)
                named = call.get("Key") or call.get("Item") or call.get("ExpressionAttributeValues")
                subject = " ".join(
                    value["S"] for key, value in sorted((named or {}).items()) if "k" in key
                )
                charge = "dynamodb write" if name in ("PutItem", "DeleteItem") else "dynamodb read"
            self.calls.append(Call(name, subject, charge, units, started, time.perf_counter()))
        return reply

    def _dynamodb(self, name: str, call: Any) -> tuple[Reply, int]:
        """The reply, and the request units that it costs."""
        values = call.get("ExpressionAttributeValues", {})
        if name == "GetItem":
            item = self._item(call["Key"])
            return _json({"Item": item} if item else {}), _units([item], 4096)
        if name == "BatchGetItem":
            [(table, wanted)] = call["RequestItems"].items()
            items = [self._item(key) for key in wanted["Keys"]]
            answer = {"Responses": {table: [item for item in items if item]}}
            return _json(answer), sum(_units([item], 4096) for item in items)
        if name == "Query":
            partition = self._items[values[":pk"]["S"]]
            keys = sorted(partition, reverse=not call["ScanIndexForward"])
            if ":first" in values:
                keys = [key for key in keys if values[":first"]["S"] <= key <= values[":last"]["S"]]
            items = [partition[key] for key in keys[: call.get("Limit")]]
            return _json({"Items": items}), _units(items, 4096)
        key = call["Item"] if name == "PutItem" else call["Key"]
        old = self._item(key)
        units = max(_units([old], 1024), _units([key], 1024))
        if (old["revision"] if old else None) != values.get(":expected"):
            refusal = {"__type": "dynamodb#ConditionalCheckFailedException", "Item": old or {}}
            return _json(refusal, 400), units
        if name == "PutItem":
            self._items[key["pk"]["S"]][key["sk"]["S"]] = key
        else:
            self._items[key["pk"]["S"]].pop(key["sk"]["S"], None)
        return _json({}), units

    def _item(self, key: Any) -> Any:
        return self._items[key["pk"]["S"]].get(key["sk"]["S"])

    def _s3(self, request: Request) -> tuple[str, Reply]:
        url = urlsplit(request.target)
        path, query = unquote(url.path[1:]), dict(parse_qsl(url.query, keep_blank_values=True))
        if "list-type" in query:
            return "ListObjectsV2", self._list(path.rstrip("/"), query)
        if "delete" in query:
            for key in re.findall("<Key>(.*?)</Key>", request.body.decode()):
                self.objects.pop(f"{path.rstrip('/')}/{unescape(key)}", None)
            return "DeleteObjects", _xml("DeleteResult")
        if "uploads" in query:
            self._parts[path] = {}
            started = _xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
            return "CreateMultipartUpload", started
        if "partNumber" in query:
            self._parts[path][int(query["partNumber"])] = _payload(request)
            return "UploadPart", Reply(200, {"etag": '"part"'})
        if request.method == "DELETE":
            del self._parts[path]
            return "AbortMultipartUpload", Reply(204)
        if "uploadId" in query:
            parts = self._parts.pop(path)
            self.objects[path] = Object(b"".join(parts[number] for number in sorted(parts)))
            return "CompleteMultipartUpload", _xml("CompleteMultipartUploadResult")
        if request.method != "PUT":
            return f"{request.method.title()}Object", self._read(path, request)
        if "if-none-match" in request.headers and path in self.objects:
            return "PutObject", Reply(412)
        self.objects[path] = Object(_payload(request))
        return "PutObject", Reply(200, {"etag": self.objects[path].etag})

    def _read(self, path: str, request: Request) -> Reply:
        found = self.objects.get(path)
        if not found:
            return Reply(404)
        if request.headers.get("if-match", found.etag) != found.etag:
            return Reply(412)
        headers = {"etag": found.etag, "last-modified": formatdate(found.modified, usegmt=True)}
        if request.method == "HEAD":
            return Reply(200, headers | {"content-length": str(len(found.data))})
        if "range" not in request.headers:
            return Reply(200, headers, found.data)
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        return Reply(206, headers, found.data[int(first) : int(last) + 1 if last else None])

    def _list(self, bucket: str, query: dict[str, str]) -> Reply:
        prefix = f"{bucket}/{query.get('prefix', '')}"
        after = query.get("continuation-token") or f"{bucket}/{query.get('start-after', '')}"
        paths = sorted(path for path in self.objects if path > after and path.startswith(prefix))
        body = "<EncodingType>url</EncodingType>"
        if "delimiter" in query:
            folders = {"".join(path[len(prefix) :].partition("/")[:2]) for path in paths}
            paths = [path for path in paths if path[len(prefix) :] in folders]
            for folder in sorted(name for name in folders if name.endswith("/")):
                spelt = quote(query.get("prefix", "") + folder)
                body += f"<CommonPrefixes><Prefix>{spelt}</Prefix></CommonPrefixes>"
        for path in paths[:1000]:
            found = self.objects[path]
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.modified))
            body += (
                f"<Contents><Key>{quote(path.partition('/')[2])}</Key><ETag>{found.etag}</ETag>"
                f"<Size>{len(found.data)}</Size><LastModified>{modified}</LastModified></Contents>"
            )
        if len(paths) > 1000:
            body += "<IsTruncated>true</IsTruncated>"
            body += f"<NextContinuationToken>{paths[999]}</NextContinuationToken>"
        return _xml("ListBucketResult", body)


def _payload(request: Request) -> bytes:
    """The body, without the framing that carries a trailing checksum."""
    if "aws-chunked" not in request.headers.get("content-encoding", ""):
        return request.body
    chunks: list[bytes] = []
    position = 0
    while True:
        start = request.body.index(b"\r\n", position) + 2
        length = int(request.body[position:start].split(b";")[0], 16)
        if not length:
            return b"".join(chunks)
        chunks.append(request.body[start : start + length])
        position = start + length + 2


def _units(items: list[Any], unit_bytes: int) -> int:
    attributes = (attribute for item in items if item for attribute in item.items())
    size = sum(len(name) + len(text) for name, value in attributes for text in value.values())
    return max(1, math.ceil(size / unit_bytes))


def _json(answer: Any, status: int = 200) -> Reply:
    return Reply(
        status, {"content-type": "application/x-amz-json-1.0"}, json.dumps(answer).encode()
    )


def _xml(root: str, content: str = "") -> Reply:
    return Reply(200, {"content-type": "application/xml"}, f"<{root}>{content}</{root}>".encode())
