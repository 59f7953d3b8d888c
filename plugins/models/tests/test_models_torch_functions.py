"""Plain PyTorch functions, given to `build` and to the command line."""

from pathlib import Path

import numpy as np
import pytest

import metasched

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SMOOTH = """
import torch

def smooth(image):
    rows = (image[:, :-2] + image[:, 2:]).tanh()
    return rows[:-2] + rows[1:-1] + rows[2:]
"""


def pull(points, others):
    away = points[:, None] - others
    return (away / (1 + (away * away).sum(-1, keepdim=True))).sum(1)


def test_a_function_is_one_fused_task(tmp_path):
    inputs = torch.randn(300, 3), torch.randn(200, 3)
    result = metasched.tune(pull, example_inputs=inputs, trials=1, output=tmp_path / "out")
    (trace,) = result.traces
    assert any(step.rule == "fuse-stages" for step in trace.steps)
    kernel = metasched.load(result.artifact)
    torch.testing.assert_close(
        kernel(points=inputs[0], others=inputs[1]), pull(*inputs), atol=1e-4, rtol=0
    )


def test_a_function_in_a_file_takes_its_inputs_by_name(cli):
    Path("ops.py").write_text(SMOOTH)
    np.savez("x.npz", image=(image := np.random.default_rng(0).random((300, 400), "f")))
    assert "give --sample-inputs" in cli("build", "ops.py:smooth", "-o", "out").err
    assert cli("build", "ops.py:smooth", "--sample-inputs", "x.npz", "-o", "out").status == 0
    assert "# fuse-stages" in cli("show", "out").out
    rows = np.tanh(image[:, :-2] + image[:, 2:])
    np.testing.assert_allclose(
        metasched.load("out")(image), rows[:-2] + rows[1:-1] + rows[2:], atol=1e-5
    )


def test_a_function_without_an_example_says_so(tmp_path):
    with pytest.raises(metasched.UsageError, match="pull needs example_inputs"):
        metasched.build(pull, output=tmp_path / "out")


def test_a_loop_in_a_function_is_one_scan(tmp_path):
    def smooth(x):
        state, rows = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            state = torch.tanh(state / 2 + x[t])
            rows.append(state)
        return torch.stack(rows)

    result = metasched.build(
        smooth, example_inputs=(x := torch.randn(40, 50),), output=tmp_path / "o"
    )
    assert (list(result.sources), result.warnings) == (["defaults"], [])
    torch.testing.assert_close(metasched.load(result.artifact)(x), smooth(x))
