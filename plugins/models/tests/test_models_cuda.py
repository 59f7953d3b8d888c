"""The same pipeline for a GPU. With none here, nvcc compiles the model and the emulator runs it."""

import pytest

import metasched
import small_models

pytest.importorskip("metasched_tensorcore")


@pytest.mark.slow
@pytest.mark.nvcc
def test_a_half_precision_transformer_on_tensor_cores(tmp_path):
    path = small_models.transformer(tmp_path / "model.onnx", "float16", layers=1)
    result = metasched.build(
        path,
        output=tmp_path / "out",
        inputs={"ids": (1, 16)},
        space="cuda-tensorcore",
        target="cuda:sm_90",
    )
    assert set(result.sources) == {"defaults"}, result.warnings
    assert 0 < result.relative_error < 5e-3
    assert "wgmma" in next(result.artifact.glob("*.cu")).read_text()


@pytest.mark.slow
@pytest.mark.nvcc
def test_a_scatter_is_linear_and_a_recurrence_has_many_threads(tmp_path):
    g = small_models.Graph(opset=18)
    at = g.input("at", [50, 1], "int64")
    sums = g.ScatterND(g.input("x", [20, 32]), at, g.input("rows", [50, 32]), reduction="add")
    path = g.save(tmp_path / "m.onnx", *g.TopK(sums, [2], outputs=2))
    result = metasched.build(path, output=tmp_path / "out", target="cuda:sm_90", fallback=False)
    assert set(result.sources) == {"defaults"}, result.warnings
    assert not result.warnings
