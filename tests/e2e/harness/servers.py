"""Real PostgreSQL and MariaDB servers on loopback, each in a temporary folder."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.process import PATIENCE_SECONDS, ROOT, wait_until

HOST = "127.0.0.1"
# The servers listen here too, but their certificates do not name it.
UNCERTIFIED_HOST = "127.0.0.2"
ADMIN = "admin"
PASSWORD = "s3cr3t p@ss:/'word"

# PostgreSQL refuses to run as root.
_OWNER = "nobody" if os.geteuid() == 0 else None


@dataclass(frozen=True)
class Server:
    scheme: str
    port: int
    authority: Path
    """The certificate of the throw-away authority that signed the server's."""


def write_certificates(folder: Path) -> Path:
    """Writes server.pem and server.key for `HOST`, and returns their new authority's file."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = x509.Name.from_rfc4514_string("CN=Test authority"), datetime.now(UTC)

    def certify(
        file: str, name: x509.Name, own: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
    ) -> None:
        day, serial = timedelta(days=1), x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, name, own.public_key(), serial, now - day, now + day
        )
        signed = builder.add_extension(extension, False).sign(authority_key, hashes.SHA256())
        (folder / file).write_bytes(signed.public_bytes(serialization.Encoding.PEM))

    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))])
    certify("authority.pem", issuer, authority_key, x509.BasicConstraints(True, None))
    certify("server.pem", x509.Name.from_rfc4514_string("CN=Test server"), key, addresses)
    (folder / "server.key").touch(0o600)
    (folder / "server.key").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    return folder / "authority.pem"


def program_path(name: str) -> Path:
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    found = shutil.which(name, path=os.pathsep.join([*debian, os.environ["PATH"], "/usr/sbin"]))
    assert found, f"{name} is missing: run scripts/databases"
    return Path(found)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _folder(files: dict[str, str]) -> Iterator[Path]:
    """Not under pytest's folder, which only its owner may enter."""
    subprocess.run([ROOT / "scripts/databases"], check=True)
    with tempfile.TemporaryDirectory(prefix="lakemark-server-") as name:
        folder = Path(name)
        write_certificates(folder)
        for file, text in files.items():
            (folder / file).write_text(text, "utf-8")
        if _OWNER:
            for path in [folder, *folder.iterdir()]:
                shutil.chown(path, _OWNER)
        yield folder


def _start(folder: Path, program: str, *arguments: Any) -> "subprocess.Popen[bytes]":
    with (folder / "log").open("ab") as log:
        return subprocess.Popen(
            [program_path(program), *map(str, arguments)],
            cwd=folder,
            user=_OWNER,
            env={"PATH": os.environ["PATH"], "TZ": "UTC", "PGPASSWORD": PASSWORD},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _log(folder: Path) -> str:
    return (folder / "log").read_text("utf-8", "replace")


def _run(folder: Path, program: str, *arguments: Any) -> None:
    assert _start(folder, program, *arguments).wait(PATIENCE_SECONDS) == 0, _log(folder)


@contextlib.contextmanager
def _serve(folder: Path, ready: str, program: str, *arguments: Any) -> Iterator[None]:
    server = _start(folder, program, *arguments)
    try:
        wait_until(lambda: server.poll() is not None or ready in _log(folder), program)
        assert server.poll() is None, _log(folder)
        yield
    finally:
        # The quickest end for each. PostgreSQL has children to stop.
        server.send_signal(signal.SIGQUIT if program == "postgres" else signal.SIGKILL)
        server.wait(PATIENCE_SECONDS)


@contextlib.contextmanager
def postgres(replica_of: Server | None = None) -> Iterator[Server]:
    with _folder({"password": PASSWORD}) as folder:
        if replica_of:
            primary = ["-h", HOST, "-p", replica_of.port, "-U", ADMIN]
            _run(folder, "pg_basebackup", *primary, "-D", "data", "-RN", "-c", "fast")
        else:
            login = ["-U", ADMIN, "--pwfile=password", "--auth=scram-sha-256"]
            _run(folder, "initdb", *login, "-D", "data", "-N", "-E", "UTF8", "--no-locale")
        port = _free_port()
        settings = {
            "listen_addresses": f"{HOST},{UNCERTIFIED_HOST}",
            "port": port,
            "unix_socket_directories": "",
            "fsync": "off",
            "wal_level": "logical",
            "autovacuum": "off",
            "ssl": "on",
            "ssl_cert_file": folder / "server.pem",
            "ssl_key_file": folder / "server.key",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        with _serve(folder, "ready to accept", "postgres", "-D", "data", *options):
            yield Server("postgres", port, folder / "authority.pem")


@contextlib.contextmanager
def mariadb() -> Iterator[Server]:
    password = PASSWORD.replace("'", "''")
    grant = f"GRANT ALL ON *.* TO {ADMIN}@'{HOST}' IDENTIFIED BY '{password}' WITH GRANT OPTION;\n"
    with _folder({"init.sql": grant}) as folder:
        shared = [
            "--no-defaults",
            f"--datadir={folder}/data",
            "--skip-name-resolve",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        _run(folder, "mariadb-install-db", *shared, "--skip-test-db")
        port = _free_port()
        settings = {
            "bind-address": f"{HOST},{UNCERTIFIED_HOST}",
            "port": port,
            "socket": folder / "socket",
            "init-file": folder / "init.sql",
            "character-set-server": "utf8mb4",
            "ssl-cert": folder / "server.pem",
            "ssl-key": folder / "server.key",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        with _serve(folder, "ready for connections", "mariadbd", *shared, *options):
            yield Server("mysql", port, folder / "authority.pem")
