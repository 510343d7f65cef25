"""The files of a store, on this machine or on a server, by way of TensorStore."""

import json
import os
from pathlib import Path
from typing import Any

import tensorstore as ts

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address
from synapse_detect.io.files import check_size, natural_key
from synapse_detect.io.limits import MAX_HEADER_BYTES

RETRIES = {"max_retries": 6, "initial_delay": "0.2s", "max_delay": "5s"}
# For the indices of shards.
INDEX_CACHE_BYTES = 32 << 20
# Without these, a server that stops sending is waited for without end.
STALL_LIMITS = {
    "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "30",
    "TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES": "1",
}


class Keys:
    def __init__(self) -> None:
        for name, value in STALL_LIMITS.items():
            os.environ.setdefault(name, value)
        retries = {f"{service}_request_retries": RETRIES for service in ("http", "s3", "gcs")}
        self.context = ts.Context(retries | {"cache_pool": {"total_bytes_limit": INDEX_CACHE_BYTES}})

    def folder(self, path: Path) -> ts.KvStore:
        spec: Any = f"{path}/" if isinstance(path, Address) else {"driver": "file", "path": f"{path}/"}
        if str(path).startswith("s3:") and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            region = os.environ.get("AWS_REGION", "us-east-1")
            spec = ts.KvStore.Spec(spec).to_json() | {"endpoint": endpoint, "aws_region": region}
        return ts.KvStore.open(spec, context=self.context).result()

    def header(self, path: Path) -> dict[str, Any] | None:
        """A JSON file, or None if there is none."""
        if not isinstance(path, Address):
            if not path.is_file():
                return None
            check_size(path, path.stat().st_size, MAX_HEADER_BYTES)
            return json.loads(path.read_bytes())
        try:
            found = self.folder(path.parent).read(path.name).result()
        except ValueError as error:
            if str(error).startswith("PERMISSION_DENIED"):  # A bucket that cannot be listed says so too.
                return None
            raise unreachable(path.parent, error) from error
        return json.loads(found.value) if found.state == "value" else None


def subfolders(path: Path) -> list[str]:
    """None on a server, which may not list them."""
    names = (below.name for below in path.iterdir() if below.is_dir()) if path.is_dir() else ()
    return sorted((name for name in names if not name.startswith(".")), key=natural_key)


def cause_of(error: Exception) -> str:
    """Without TensorStore's list of source lines."""
    return " ".join(str(error).partition(" [")[0].split())[:240]


def unreachable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path}: could not be fetched ({cause_of(error)}); check the address and the network, and run again"
    )
