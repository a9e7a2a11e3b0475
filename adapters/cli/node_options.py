"""The options that describe nodes, which `simulate` and `serve` share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from apportion.adapters.cli.errors import printable
from apportion.adapters.simulator import cells
from apportion.adapters.simulator.nodes import equal_nodes, read_nodes
from apportion.adapters.simulator.trace import InputError
from apportion.core.messages import AddNode
from apportion.core.quantities import MAX_TYPES
from apportion.core.resources import Resources

CapacityOption = Annotated[
    str | None,
    typer.Option("--capacity", metavar="TYPE=AMOUNT,...", help="What each node has, such as gpu=8,memory=512Gi."),
]
NodesOption = Annotated[
    int | None, typer.Option("--nodes", metavar="N", help="The number of nodes with that capacity; 1 if not given.")
]
NodeFileOption = Annotated[
    Path | None,
    typer.Option("--node-file", metavar="FILE", help="A CSV of nodes: node, resources, and label:NAME columns."),
]


def nodes_from_options(capacity: str | None, nodes: int | None, node_file: Path | None) -> list[AddNode]:
    """Empty if no option is given. Raises `InputError`, which names the option or the file's line."""
    if node_file is not None:
        if capacity is not None or nodes is not None:
            raise InputError("--node-file", None, "it lists the nodes, so leave out --capacity and --nodes")
        notes: list[str] = []
        listed = read_nodes(node_file, notes)
        for note in notes:
            typer.echo(f"warning: {printable(note)}", err=True)
        return listed
    if capacity is None:
        if nodes is not None:
            raise InputError("--nodes", None, "say what each node has, as in --capacity gpu=8")
        return []
    try:
        return equal_nodes(_parse_capacity(capacity), 1 if nodes is None else nodes)
    except ValueError as error:
        raise InputError("--capacity" if nodes is None else "--capacity and --nodes", None, str(error)) from None


def _parse_capacity(text: str) -> Resources:
    amounts: dict[str, int] = {}
    for entry in filter(str.strip, text.split(",")):
        kind, equals, amount = map(str.strip, entry.partition("="))
        if not kind or not equals:
            raise ValueError(f"{cells.quoted(entry)} is not TYPE=AMOUNT, as in gpu=8,vcore=96")
        if kind in amounts:
            raise ValueError(f"{cells.quoted(kind)} is given twice")
        if len(amounts) == MAX_TYPES:
            raise ValueError(f"there are more than {MAX_TYPES} resource types")
        try:
            amounts[kind] = cells.amount(cells.name(kind), amount, round_up=False)
        except ValueError as error:
            raise ValueError(f"{cells.quoted(entry)} {error}") from None
    return Resources(amounts)
