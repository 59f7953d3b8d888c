"""A tied embedding: a table of rows that is, transposed, also the right operand of a matmul.

Each kernel would keep a copy in its own layout. So both get one that neither packs again:

    matrix[k, j] = table[j, k] = panels[j // 64, k, j % 64]
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from metasched import Array

from ..graph.nodes import Dequantise, MatMul, Node, Take, in_order
from ..kernels.elements import Index

PANEL = 64

_LEAST_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Panels:
    """How one constant of a tied pair is stored."""

    matrix: Node
    is_table: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        depth, columns = self.matrix.fixed_shape
        return -(-columns // PANEL), depth, PANEL

    def index(self, index: Index) -> Index:
        k, j = index[::-1] if self.is_table else index
        return j // PANEL, k, j % PANEL

    def content(self) -> Array:
        assert self.matrix.value is not None
        padded = np.pad(self.matrix.value, ((0, 0), (0, -self.matrix.fixed_shape[1] % PANEL)))
        return padded.reshape(len(padded), -1, PANEL).transpose(1, 0, 2)


Storage = Mapping[Node, Panels]


def tied_tables(outputs: Iterable[Node]) -> dict[Node, Node]:
    """For each such table, its matrix."""
    nodes = list(in_order(outputs))
    lookups = (x for x in nodes if isinstance(x.op, Take) and x.op.axis == 0)
    tables = [x.inputs[0] for x in lookups if _is_weight(x.inputs[0])]
    matrices = [x.inputs[1] for x in nodes if isinstance(x.op, MatMul) and _is_weight(x.inputs[1])]
    return {table: matrix for table in tables for matrix in matrices if _is_tied(table, matrix)}


def storage(outputs: Iterable[Node]) -> Storage:
    """For the constants of all tied pairs."""
    found: dict[Node, Panels] = {}
    for table, matrix in tied_tables(outputs).items():
        for rows, columns in zip(_constants(table), _constants(matrix), strict=True):
            if columns.size > 1:
                found |= {rows: Panels(columns, True), columns: Panels(columns, False)}
    return found


def is_in_panels(matrix: Node, stored: Storage) -> bool:
    panels = stored.get(_constants(matrix)[0])
    return panels is not None and not panels.is_table


def _constants(x: Node) -> tuple[Node, ...]:
    return x.inputs if isinstance(x.op, Dequantise) else (x,)


def _is_weight(x: Node) -> bool:
    return x.is_weight and x.rank == 2 and x.is_float and x.nominal_size >= _LEAST_ELEMENTS


def _is_tied(table: Node, matrix: Node) -> bool:
    if table is matrix or type(table.op) is not type(matrix.op):
        return False
    return all(map(_is_transpose, _constants(table), _constants(matrix)))


def _is_transpose(a: Node, b: Node) -> bool:
    assert a.value is not None and b.value is not None
    if a.dtype != b.dtype or a.shape != b.shape[::-1]:
        return False
    return np.array_equal(a.value[0], b.value.T[0]) and np.array_equal(a.value, b.value.T)
