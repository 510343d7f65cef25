"""One volume in each format, written without our code, and a server for them."""

import gzip
import itertools
import json
import re
import struct
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import h5py
import numpy as np
import tensorstore as ts
import zarr

CHUNK = 32


def chunks_of(shape):
    for corner in itertools.product(*(range(0, side, CHUNK) for side in shape)):
        yield tuple(slice(at, min(at + CHUNK, side)) for at, side in zip(corner, shape, strict=True))


def binned(pixels, factor):
    layers, height, width = pixels.shape
    whole = pixels[:, : height // factor * factor, : width // factor * factor]
    return (
        whole.reshape(layers, -1, factor, width // factor, factor).mean((2, 4)).round().astype(pixels.dtype)
    )


def ome(path, pixels, voxel_nm, offset_nm=(0, 0, 0), factors=(1,), **options):
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": np.multiply(voxel_nm, (1, factor, factor)).tolist()},
                {"type": "translation", "translation": list(offset_nm)},
            ],
        }
        for number, factor in enumerate(factors)
    ]
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    group = zarr.create_group(
        path, attributes={"ome": {"multiscales": [{"axes": axes, "datasets": datasets}]}}
    )
    for number, factor in enumerate(factors):
        group.create_array(str(number), data=binned(pixels, factor), **{"chunks": (CHUNK,) * 3} | options)
    return path


def sharded(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    return ome(path, pixels, voxel_nm, offset_nm, shards=(2 * CHUNK,) * 3)


def funlib(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    attributes = {"voxel_size": list(voxel_nm), "offset": list(offset_nm), "units": ["nm"] * 3}
    attributes["axis_names"] = ["c^", "z", "y", "x"]
    group = zarr.create_group(path, zarr_format=2).create_group("volumes")
    group.create_array("raw", data=pixels[None], chunks=(1, *[CHUNK] * 3), attributes=attributes)
    return path


def webknossos(path, pixels, voxel_nm, offset_nm=None):
    """x comes first, and the array is padded."""
    padded = np.pad(pixels.T[None], ((0, 0), (0, 9), (0, 5), (0, 3)))
    zarr.create_array(path / "color/1", data=padded, chunks=(1, *[CHUNK] * 3))
    box = {"topLeft": [0, 0, 0], **dict(zip(("depth", "height", "width"), pixels.shape, strict=True))}
    layer = {"name": "color", "category": "color", "boundingBox": box, "dataFormat": "zarr3"}
    layer["mags"] = [{"mag": [1, 1, 1], "path": "./color/1", "axisOrder": {"c": 0, "x": 1, "y": 2, "z": 3}}]
    properties = {"scale": {"factor": voxel_nm[::-1], "unit": "nanometer"}, "dataLayers": [layer]}
    (path / "datasource-properties.json").write_text(json.dumps(properties))
    return path


def n5(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    """By hand, from the format's description."""
    for chunk in chunks_of(pixels.shape):
        file = path.joinpath("s0", *(str(at.start // CHUNK) for at in chunk[::-1]))
        file.parent.mkdir(parents=True, exist_ok=True)
        head = struct.pack(">HH3I", 0, 3, *pixels[chunk].shape[::-1])
        file.write_bytes(head + gzip.compress(pixels[chunk].tobytes(), 1))
    array = {"dimensions": pixels.shape[::-1], "blockSize": [CHUNK] * 3, "dataType": "uint8"}
    (path / "s0/attributes.json").write_text(json.dumps(array | {"compression": {"type": "gzip"}}))
    group = {"pixelResolution": {"dimensions": voxel_nm[::-1], "unit": "nm"}, "offset": offset_nm[::-1]}
    (path / "attributes.json").write_text(json.dumps(group))
    return path


def precomputed(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    """By hand too. Chunks are named by their place in the dataset."""
    (path / "full").mkdir(parents=True)
    first = np.divide(offset_nm, voxel_nm).round().astype(int).tolist()
    for chunk in chunks_of(pixels.shape):
        spans = [f"{at.start + start}-{at.stop + start}" for at, start in zip(chunk, first, strict=True)]
        (path / "full" / "_".join(spans[::-1])).write_bytes(pixels[chunk].tobytes())
    scale = {"key": "full", "size": pixels.shape[::-1], "resolution": voxel_nm[::-1], "encoding": "raw"}
    scale |= {"voxel_offset": first[::-1], "chunk_sizes": [[CHUNK] * 3]}
    info = {"type": "image", "data_type": "uint8", "num_channels": 1, "scales": [scale]}
    (path / "info").write_text(json.dumps(info))
    return path


def cloudvolume(path, *scene):
    for file in list((precomputed(path, *scene) / "full").iterdir()):
        file.rename(packed := file.with_name(f"{file.name}.gz"))
        packed.write_bytes(gzip.compress(packed.read_bytes(), 1))
    return path


def precomputed_shards(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    sharding = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", "preshift_bits": 1}
    scale = {"size": pixels.shape[::-1], "resolution": voxel_nm[::-1], "encoding": "raw"}
    scale |= {"chunk_size": [CHUNK] * 3, "sharding": sharding | {"minishard_bits": 1, "shard_bits": 1}}
    scale["voxel_offset"] = np.divide(offset_nm, voxel_nm).round().astype(int).tolist()[::-1]
    spec = {"driver": "neuroglancer_precomputed", "kvstore": f"file://{path}/", "scale_metadata": scale}
    spec["multiscale_metadata"] = {"type": "image", "data_type": "uint8", "num_channels": 1}
    array = ts.open(spec, create=True).result().translate_to[0]
    with ts.Transaction() as transaction:
        array.with_transaction(transaction).write(pixels.T[..., None]).result()
    return path


def cremi(path, pixels, voxel_nm, offset_nm=(0, 0, 0)):
    with h5py.File(path, "w") as file:
        chunks = tuple(np.minimum(pixels.shape, CHUNK).tolist())
        raw = file.create_dataset("volumes/raw", data=pixels, chunks=chunks, compression="gzip")
        raw.attrs.update(resolution=voxel_nm, offset=offset_nm)
        file["volumes/labels/neuron_ids"] = np.zeros((5, 5, 5), np.uint64)
    return path


WRITERS = {
    "ome.zarr": ome,
    "shards.zarr": sharded,
    "funlib.zarr": funlib,
    "webknossos": webknossos,
    "fiji.n5": n5,
    "precomputed": precomputed,
    "precomputed-shards": precomputed_shards,
    "cremi.hdf": cremi,
}


@contextmanager
def serving(folder):
    """As a web server, and as S3 and GCS with the bucket `bucket`. Set `fault` to answer otherwise."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            key = re.sub(
                r"^/((download/)?storage/v1/b/bucket/o/|bucket/)?", "", unquote(urlsplit(self.path).path)
            )
            server.asked[key] += 1
            status = server.fault(key, server.asked[key]) or (200 if (folder / key).is_file() else 404)
            content, extra = (folder / key).read_bytes() if status in (200, "cut") else b"", {}
            if status == 200 and (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
                size = len(content)
                first = int(span[1]) if span[1] else size - int(span[2])
                last = min(int(span[2]), size - 1) if span[1] and span[2] else size - 1
                status, content = 206, content[first : last + 1]
                extra = {"Content-Range": f"bytes {first}-{last}/{size}"}
            self.send_response(200 if status == "cut" else status)
            stamps = {"ETag": '"1"', "x-goog-generation": "1", "x-goog-metageneration": "1"}
            for name, value in (stamps | extra | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.close_connection = status == "cut"
            self.wfile.write(content[: len(content) // 2] if status == "cut" else content)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.fault = Counter(), lambda key, attempt: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
