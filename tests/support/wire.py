"""Calls as bytes, for the programs in plugins/tests/calls and plugins/tests/fuzz.

Run as a module, it writes the fuzzers' first inputs into the folder that is its argument.
"""

import struct
import sys
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings

from tests.support.bad_calls import BAD_CALLS
from tests.support.fusion import fusion_call, fusion_problems
from tests.support.nodes import Call, with_detections
from tests.support.problems import problems, voting_problems

_ELEMENT_TYPES = ["float32", "float16", "int32"]
_FLOAT32, _INT32, _CHAR, _INT64 = 1, 5, 6, 10  # TensorRT's PluginFieldType.


class Refused(Exception):
    pass


def _sized(data):
    return struct.pack("<I", len(data)) + data


def _attribute(name, value, as_stored):
    if isinstance(value, str):
        kind, data = _CHAR, value.encode() + b"\0" * as_stored
    elif isinstance(value, float):
        kind, data = _FLOAT32, struct.pack("<f", value)
    else:
        kind, data = (_INT32, struct.pack("<i", value)) if as_stored else (_INT64, _int64(value))
    return _sized(name.encode()) + bytes([kind]) + _sized(data)


def _int64(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _header(array):
    name = array.dtype.name
    return bytes([[*_ELEMENT_TYPES, name].index(name), array.ndim]) + _int64(*array.shape)


def encode(call, *, as_stored=False, most_bytes=None):
    """`as_stored` gives attributes the types that they have in an engine."""
    return b"".join(
        [
            _sized(call.op_type.encode()),
            bytes([len(call.attributes)]),
            *(_attribute(*pair, as_stored) for pair in call.attributes.items()),
            bytes([len(call.feeds)]),
            *map(_header, call.feeds.values()),
            *(_sized(array.tobytes()[:most_bytes]) for array in call.feeds.values()),
        ]
    )


def ask(process, call):
    """The outputs from a process of `run_calls`."""
    data = encode(call)
    process.stdin.write(b"%d\n" % len(data) + data)
    process.stdin.flush()
    outputs = {}
    for name in call.outputs:
        line = process.stdout.readline().decode()
        assert line, f"it died with status {process.wait()}"
        if line.startswith("error "):
            raise Refused(line)
        kind, size, *shape = map(int, line.split())
        values = np.frombuffer(process.stdout.read(size), _ELEMENT_TYPES[kind])
        outputs[name] = values.reshape(shape)
    return outputs


def write_seeds(folder):
    calls = (
        problems().map(lambda problem: Call.soft_nms(*problem))
        | voting_problems().map(lambda pair: Call.voting(with_detections(*pair), pair[1]))
        | fusion_problems().map(lambda problem: fusion_call(*problem))
    )
    seeds = [encode(call) for call, _ in BAD_CALLS]

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=300,
        suppress_health_check=list(HealthCheck),
    )
    @given(calls)
    def collect(call):
        # Short tensors leave more of the mutations to the attributes and the shapes.
        seeds.extend(encode(call, as_stored=way, most_bytes=404) for way in (False, True))

    collect()
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(seed)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
