"""The traffic between devices, read from a compiled program's text."""

import collections
import math
import re

COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")
# Over a mesh axis of size 1, in the two ways that XLA prints it.
WITHIN_ONE_DEVICE = re.compile(r"replica_groups=(\{\{0\},\{1\}|mesh\[\S*('\w+')=1\b\S* \{\2\})")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
CALL = re.compile(r"(?:body|calls|to_apply)=%([\w.-]+)")
TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def collective_bytes(hlo: str) -> dict[str, int]:
    """Returns the bytes that each collective operation yields in an HLO program. A loop counts once per trip."""
    by_computation: dict[str, collections.Counter[str]] = {}
    current: collections.Counter[str] = collections.Counter()
    for line in hlo.split("\n"):  # a computation is printed after those that it calls, and the entry last
        if header := COMPUTATION.match(line):
            current = by_computation[header[1]] = collections.Counter()
        elif WITHIN_ONE_DEVICE.search(line):
            continue
        elif collective := COLLECTIVE.search(line):
            result_type, operation = collective.groups()
            current[operation] += _bytes_of(result_type)
        elif call := CALL.search(line):
            trip_count = TRIP_COUNT.search(line)
            trips = int(trip_count[1]) if trip_count else 1
            for operation, size in by_computation[call[1]].items():
                current[operation] += trips * size
    return dict(current)


def _bytes_of(hlo_type: str) -> int:
    """Returns the size of a type such as `f32[4]` or `(f32[4], bf16[2,3])`."""
    total = 0
    for bits, shape in ARRAY.findall(hlo_type):
        element_bytes = int(bits) // 8 if bits else 1  # a `pred` names no size
        total += element_bytes * math.prod(int(size) for size in shape.split(",") if size)
    return total
