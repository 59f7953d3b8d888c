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
