"""Reads a trace of any format, which is known by its content."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from apportion.adapters.simulator.csv_traces import LAYOUTS, plain_cells
from apportion.adapters.simulator.files import read_files
from apportion.adapters.simulator.swf import is_swf, read_swf
from apportion.adapters.simulator.table import find_table
from apportion.adapters.simulator.trace import InputError, Trace
from apportion.core.messages import AddNode


def read_trace(path: Path, nodes: Sequence[AddNode] = ()) -> Trace:
    """Raises `InputError`. The nodes give the spelling of resource types, and the size of an ITP gang's members."""
    files = read_files(path)
    if len(files) == 1 and (".swf" in map(str.lower, path.suffixes) or is_swf(files[0])):
        trace = read_swf(files[0])
    else:
        plain = plain_cells(nodes)
        tables = [find_table(file, LAYOUTS) for file in files]
        for read, table in tables:  # Only for its errors, which need not wait for all the rows before them.
            read(table.sample(plain), nodes, Trace())
        trace = Trace()
        for read, table in tables:
            read(table, nodes, trace)
    if not trace.jobs and not trace.skipped:
        raise InputError(str(path), None, "the file holds no jobs")
    return trace
