"""Reads a run back from TensorBoard's event files, and from W&B's offline files."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

from tests.support.runs import lines_of

_BLOCK = 32768


def points_of(lines):
    """Each metric's steps and values, in their order."""
    points = {}
    for line in lines:
        for name in line.keys() - {"step"}:
            points.setdefault(name, []).append((line["step"], line[name]))
    return points


def in_fp32(points):
    def rounded(value):
        return struct.unpack("f", struct.pack("f", value))[0]

    return {name: [(step, rounded(v)) for step, v in pairs] for name, pairs in points.items()}


def tensorboard_shows(run):
    """The curves and the config, as the dashboard's own reader has them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(Path(run, "tensorboard")), size_guidance={"tensors": 0}).Reload()
    points = {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
    }
    config = points.pop("config/text_summary")[-1][1].decode()
    return {name: pairs for name, pairs in points.items() if pairs}, config


def assert_tensorboard_has_every_metric_once(run):
    assert tensorboard_shows(run)[0] == in_fp32(points_of(lines_of(run)))


class WandbRun(NamedTuple):
    folder: Path
    info: object  # W&B's RunRecord
    config: dict
    points: dict
    exit_code: int


def wandb_runs(run):
    """One for each start, the oldest first."""
    folders = Path(run, "wandb").absolute().glob("offline-run-*")
    runs = [_wandb_run(folder) for folder in folders]
    return sorted(runs, key=lambda found: found.info.start_time.ToNanoseconds())


def _wandb_run(folder):
    [path] = folder.glob("*.wandb")
    kinds = {}
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        kinds.setdefault(kind, []).append(getattr(record, kind))
    config = {}
    for change in kinds["config"]:
        config |= _values(change.update)
    lines = []
    for row in kinds["history"]:
        logged = {key: value for key, value in _values(row.item).items() if key[0] != "_"}
        lines.append({"step": row.step.num, **logged})
    return WandbRun(folder, kinds["run"][0], config, points_of(lines), kinds["exit"][0].exit_code)


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(content):
    """The file is a LevelDB log after a header of 7 bytes. wandb has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    at = 7
    message = b""
    while at + 7 <= len(content):
        if (left := _BLOCK - at % _BLOCK) < 7:
            at += left
            continue
        _, size, part = struct.unpack_from("<IHB", content, at)
        message += content[at + 7 : at + 7 + size]
        at += 7 + size
        if part in (1, 4):  # a whole record, or its last part
            yield Record.FromString(message)
            message = b""
