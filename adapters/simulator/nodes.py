"""Lists of nodes: equal ones, our node CSV, and Alibaba's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final, TypeAlias

from apportion.adapters.simulator import cells
from apportion.adapters.simulator.files import read_files
from apportion.adapters.simulator.screening import AMOUNT, NAME
from apportion.adapters.simulator.table import Row, Table, find_table
from apportion.adapters.simulator.trace import InputError
from apportion.core.messages import AddNode
from apportion.core.resources import UNIT, VCORE, Resources

GPU: Final = "gpu"
MODEL: Final = "model"
MAX_FILE_BYTES: Final = 8 << 20
MAX_NODES: Final = 100_000
MAX_GPUS: Final = 1_000_000
"""In all. Each is a named unit with an entry of its own."""
MAX_AMOUNT: Final = 10**12

_TOO_MANY_GPUS: Final = f"there are more than {MAX_GPUS:,} GPUs in all"
_LABEL: Final = "label:"
_WELL_KNOWN: Final = (GPU, VCORE, "memory", "processors")

_Described: TypeAlias = Iterator[tuple[Row, str, Resources, dict[str, str]]]


def equal_nodes(capacity: Resources, count: int = 1) -> list[AddNode]:
    """`node-1`, `node-2` and so on, padded so that the order of names is that of numbers. Raises `ValueError`."""
    if not 1 <= count <= MAX_NODES:
        raise ValueError(f"the number of nodes must be from 1 to {MAX_NODES:,}")
    _check_capacity(capacity)
    if capacity.get(GPU, 0) * count > MAX_GPUS * UNIT:
        raise ValueError(_TOO_MANY_GPUS)
    return [_node(f"node-{index:0{len(str(count))}}", capacity, {}) for index in range(1, count + 1)]


def read_nodes(path: Path, notes: list[str] | None = None) -> list[AddNode]:
    """Raises `InputError`. What was left out is appended to `notes`."""
    layouts = {_read_own: ("node",), _read_alibaba: ("sn", "cpu_milli", "memory_mib", GPU)}
    tables = [find_table(file, layouts) for file in read_files(path, MAX_FILE_BYTES, MAX_NODES + 1)]
    for read, table in tables:  # Only for its errors, which need not wait for all the rows before them.
        list(read(table.sample(_plain_cells(table)), []))
    _count_gpus([table for _, table in tables if GPU in table.columns])
    nodes: dict[str, AddNode] = {}
    for read, table in tables:
        for row, name, capacity, labels in read(table, [] if notes is None else notes):
            try:
                _check_name(name, nodes)
                _check_capacity(capacity)
            except ValueError as error:
                raise table.error(row.line, str(error)) from None
            nodes[name] = _node(name, capacity, {key: value for key, value in labels.items() if value})
    if not nodes:
        raise InputError(str(path), None, "the file holds no nodes")
    return list(nodes.values())


def alibaba_cpu_and_memory(table: Table, row: Row) -> Resources:
    millicores, mebibytes = (table.whole(row, column, 0, MAX_AMOUNT) for column in ("cpu_milli", "memory_mib"))
    return Resources.from_base({VCORE: millicores, "memory": mebibytes << 20}).without_zeros()


def _read_own(table: Table, notes: list[str]) -> _Described:
    # Types and labels are case-sensitive, but a header that has "Node" or "NODE" was capitalised for looks.
    as_written = table.columns["node"] == "node"
    spelling = {key: text if as_written and key not in _WELL_KNOWN else key for key, text in table.columns.items()}
    labels = {key: text[len(_LABEL) :].strip() for key, text in spelling.items() if key.startswith(_LABEL)}
    columns, left_out = table.resource_columns(["node", *labels], _WELL_KNOWN)
    notes += left_out
    kinds = {column: spelling[column] for column in columns}
    for row in table:
        values = {label: table.name(row, column) for column, label in labels.items()}
        yield row, table.name(row, "node"), table.resources(row, kinds, round_up=False), values


def _read_alibaba(table: Table, notes: list[str]) -> _Described:
    for row in table:
        capacity = alibaba_cpu_and_memory(table, row) + {GPU: table.whole(row, GPU, 0, MAX_GPUS) * UNIT}
        yield row, table.name(row, "sn"), capacity, {MODEL: table.name(row, MODEL)}


def _plain_cells(table: Table) -> dict[str, str]:
    names = ["node", "sn", MODEL, *(column for column in table.columns if column.startswith(_LABEL))]
    return dict.fromkeys(_WELL_KNOWN, f"{AMOUNT}|") | dict.fromkeys(names, NAME)


def _count_gpus(tables: Sequence[Table]) -> None:
    """Before any node is made."""
    gpus = 0
    for table in tables:
        for row in table:
            gpus += table.amount(row, GPU, GPU, round_up=False)
            if gpus > MAX_GPUS * UNIT:
                raise table.error(row.line, _TOO_MANY_GPUS)


def _check_name(name: str, earlier: dict[str, AddNode]) -> None:
    if not name:
        raise ValueError("the node has no name")
    if name in earlier:
        raise ValueError(f"node {cells.quoted(name)} is listed twice")


def _check_capacity(capacity: Resources) -> None:
    if not any(capacity.values()):
        raise ValueError("a node needs some of at least one resource")
    if capacity.get(GPU, 0) % UNIT:
        raise ValueError("a node has a whole number of GPUs")


def _node(name: str, capacity: Resources, labels: dict[str, str]) -> AddNode:
    gpus = capacity.get(GPU, 0) // UNIT
    return AddNode(name, capacity.without_zeros(), labels, units={GPU: tuple(range(gpus))} if gpus else {})
