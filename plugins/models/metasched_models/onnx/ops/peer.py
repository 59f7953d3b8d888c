"""What the installed ONNX Runtime makes of an attention window. Its releases and kernels differ.

A session may hand some calls to it, so the two have to agree.
"""

import functools
from typing import NamedTuple

import numpy as np

from metasched.runtime import open_part

_WIDTH = 8


class Windows(NamedTuple):
    extra_keys: int
    """Beyond `local_window_size`. Before 1.24 the query's own key did not count."""
    stop_at_padding: bool
    """Whether a row of padding has the last token's window. If not, its own may hold no key."""
    defines_padding: bool
    """Older releases compute those rows from uninitialised memory."""


@functools.cache
def windows(dtype: str, *, has_softcap: bool, outputs: int) -> Windows:
    """With equal scores and one-hot values, a result shows which keys its query has seen."""
    from onnx import helper  # PyTorch's models are read without these.

    values = np.tile(np.eye(_WIDTH, dtype=dtype), (2, 1, 1))
    feed = {"q": 0 * values, "v": values, "last": np.array([_WIDTH - 1, 2], "int32")}
    feed["total"] = np.array(_WIDTH, "int32")
    attention = helper.make_node(
        "GroupQueryAttention",
        ["q", "q", "v", "", "", "last", "total"],
        ["y", "keys", "values"][:outputs],
        domain="com.microsoft",
        num_heads=1,
        kv_num_heads=1,
        local_window_size=2,
        softcap=float(has_softcap),
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    results = list(map(helper.make_empty_tensor_value_info, attention.output))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([attention], "windows", inputs, results)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    try:
        (whole, padded), *_ = open_part("onnxruntime", model.SerializeToString(), 1)(
            list(feed.values())
        )
    except Exception:  # It has no such kernel, which the check will report.
        return Windows(0, False, True)
    extra_keys = int(np.count_nonzero(whole[-1])) - 2
    return Windows(extra_keys, bool(padded[-1, 2] > 0), bool(abs(padded[3].sum() - 1) < 0.01))
