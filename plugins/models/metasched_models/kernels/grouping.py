"""Joining the kernels of an attention or of a gated MLP, so that the search can fuse them."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..graph.nodes import Dequantise, Map, MatMul, Node, Reduce, is_fixed
from .fusion import Fusion, stored

_FEW_ROWS = 4


def group(kernels: Sequence[Fusion], outputs: Collection[Node]) -> list[Fusion]:
    readers = Counter(stored(x) for kernel in kernels for x in _operands(kernel))
    private = {k.root: k for k in kernels if readers[k.root] == 1 and k.root not in outputs}
    joined: dict[Fusion, Fusion] = {}
    absorbed: set[Fusion] = set()
    for kernel in filter(_is_float_product, kernels):
        earlier = _before_attention(kernel, private) or _gate(kernel, private)
        if earlier and not any(each in joined for each in earlier):
            parts = [*earlier, kernel]
            members = dict.fromkeys(x for part in parts for x in reversed(part.members))
            joined[kernel] = Fusion(kernel.root, list(members)[::-1], kernel.anchor, parts=parts)
            absorbed.update(earlier)
    return [joined.get(kernel, kernel) for kernel in kernels if kernel not in absorbed]


def _before_attention(product: Fusion, private: dict[Node, Fusion]) -> list[Fusion]:
    """The scores and the softmax, if `product` is by their weights."""
    assert product.anchor is not None
    weights = product.anchor.inputs[0]
    softmax = private.get(weights)
    if softmax is None or not softmax.reduces_rows or _has_few_rows(weights):
        return []
    reductions = [x.op for x in softmax.members if isinstance(x.op, Reduce)]
    last = (weights.rank - 1,)
    is_plain = weights.op == Map("div") or is_fixed(weights.shape)  # Else it has no online form.
    if reductions != [Reduce("sum", last), Reduce("peak", last)] or not is_plain:
        return []
    sources = (private.get(x) for x in _operands(softmax) if x.shape == weights.shape)
    scores = next((x for x in sources if x and _is_float_product(x)), None)
    return [scores, softmax] if scores else []


def _gate(product: Fusion, private: dict[Node, Fusion]) -> list[Fusion]:
    """Another product of the same input, which the epilogue of `product` reads."""
    assert product.anchor is not None
    for operand in _operands(product):
        other = private.get(operand)
        if other and other.anchor and _is_float_product(other):
            is_sibling = other.anchor.inputs[0] is product.anchor.inputs[0]
            if is_sibling and operand.shape == product.root.shape and not _has_few_rows(operand):
                return [other]
    return []


def _is_float_product(kernel: Fusion) -> bool:
    anchor = kernel.anchor
    if anchor is None or not isinstance(anchor.op, MatMul):
        return False
    values = kernel.root, *anchor.inputs
    return all(x.dtype == "float32" and not isinstance(x.op, Dequantise) for x in values)


def _has_few_rows(matrix: Node) -> bool:
    """As in a step of a decoder. Then nothing is used twice, and tiles have nothing to gain."""
    rows = matrix.shape[-2]
    return isinstance(rows, int) and rows < _FEW_ROWS


def _operands(kernel: Fusion) -> list[Node]:
    members = set(kernel.members)
    return list(dict.fromkeys(x for m in kernel.members for x in m.inputs if x not in members))
