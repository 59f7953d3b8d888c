import dataclasses

import numpy as np
import pytest
from tvm import te, tirx, topi

import metasched
from metasched import testing
from metasched.rules import Schedule, Space, find
from metasched.searching import Recipe


def products(sch):
    return sum(
        info.iterations for info in map(sch.info, sch.blocks()) if info and info.is_reduction
    )


def gradient_in_one_block(size=5, k=3, stride=2):
    """A transposed convolution as people write it by hand: channels first, taps backwards."""
    x, w = te.placeholder((4, size, size)), te.placeholder((4, 16, k, k))
    c, r, s = (te.reduce_axis((0, n)) for n in (4, k, k))

    def body(o, i, j):
        lands = [t for p in (i - r, j - s) for t in (p >= 0, p % stride == 0, p // stride < size)]
        term = x[c, (i - r) // stride, (j - s) // stride] * w[c, o, r, s]
        return te.sum(tirx.if_then_else(tirx.all(*lands), term, 0.0), [c, r, s])

    side = (size - 1) * stride + k
    return [x, w, te.compute((16, side, side), body)]


def from_topi():
    x, w = te.placeholder((1, 4, 5, 6)), te.placeholder((4, 8, 4, 4))
    return [x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0))]


TRANSPOSED = {
    "even": "conv2d_transpose:h=4,w=4,ci=8,co=32,k=4,stride=2,pad=1",
    "taps left over": "conv2d_transpose:h=5,w=3,ci=3,co=16,k=5,stride=3,pad=2,n=2",
    "no overlap": "conv2d_transpose:h=3,w=4,ci=8,co=16,k=2,stride=2",
    "one block": gradient_in_one_block(),
    "topi": from_topi(),
}


@pytest.mark.slow
@pytest.mark.parametrize("definition", TRANSPOSED.values(), ids=TRANSPOSED)
def test_a_transposed_convolution_skips_its_zeros(definition):
    naive = Schedule(testing.workload(definition), testing.processor())
    alone = Space("alone", "cpu", (testing.load_space("cpu").library["skip-zeros"](),))
    assert products(testing.draw(definition, alone)) < 0.7 * products(naive)
    testing.assert_conforms(definition, samples=3)


def test_an_infinite_input_reaches_only_the_outputs_that_depend_on_it(tmp_path):
    spec = "conv2d_transpose:h=4,w=4,ci=4,co=16,k=3,stride=2,pad=1"
    assert metasched.build(spec, output=tmp_path / "out").sources == ["defaults"]
    x = np.ones((1, 4, 4, 4), "f")
    x[0, 1, 1, 0] = np.inf
    y = metasched.load(tmp_path / "out")(x, np.ones((3, 3, 4, 16), "f"))
    assert (np.isinf(y).sum(), np.isnan(y).sum()) == (9 * 16, 0)


def winograd_sites(spec, constants=("w",), space="cpu"):
    decisions = testing.draw(testing.workload(spec, constants), space).trace().decisions
    return [decision for decision in decisions if decision.site.startswith("winograd")]


@dataclasses.dataclass(frozen=True)
class Forced(Space):
    """Always takes one tile size."""

    size: int = 0

    def run(self, workload, target, recipe=None):
        site = super().run(workload, target).trace().decisions[0].site
        recipe = recipe or Recipe()
        return super().run(
            workload, target, dataclasses.replace(recipe, pinned={**recipe.pinned, site: self.size})
        )


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:h=16,w=16,ci=32,co=32,k=3,pad=1",
        "conv2d:h=11,w=9,ci=17,co=24,k=3,n=2",
        "conv2d_bn_relu:h=8,w=12,ci=16,co=48,k=3,pad=1",
    ],
)
def test_winograd_needs_fewer_products_and_stays_in_tolerance(spec, size):
    workload, space = (
        testing.workload(spec, ["w"]),
        Forced(**vars(testing.load_space("cpu")), size=size),
    )
    drawn = testing.draw(workload, space)
    assert products(drawn) < 0.7 * products(testing.draw(workload))
    assert 0 < drawn.trace().error <= 2e-5
    result = metasched.sample(workload, 2, check=True, space=space)
    assert result.correct and set(result.failures) <= {"rejected"}


def test_winograd_is_never_the_default_and_declines_what_it_cannot_serve():
    spec = "conv2d:h=56,w=56,ci=32,co=32,k=3"
    assert [site.value for site in winograd_sites(spec)] == [1]
    assert not winograd_sites(spec, constants=())
    for change in ("stride=2", "dilation=2", "groups=2", "dtype=float64"):
        assert not winograd_sites(f"{spec},{change}")


def test_max_error_bounds_the_tile_size(tmp_path):
    manifest = tmp_path / "careful.yaml"
    manifest.write_text(
        "version: 1\nextends: cpu\nrules: [{use: winograd, with: {max_error: 5.0e-6}}]"
    )
    (site,) = winograd_sites("conv2d:h=56,w=56,ci=32,co=32,k=3", space=str(manifest))
    assert site.choices == 2


@pytest.mark.parametrize(
    "spec",
    ["conv3d:d=4,h=6,w=20,ci=3,co=32,k=5,stride=2,pad=2", "conv2d:h=5,w=12,ci=8,co=32,k=3,pad=1"],
)
def test_taps_in_the_padding_are_skipped(spec):
    workload = testing.workload(spec, ["w"])
    assert find(testing.draw(workload).func.body, tirx.IfThenElse)
    testing.assert_conforms(workload, applies="skip-padding", samples=3)


def test_a_thin_border_is_not_worth_a_branch():
    workload = testing.workload("conv2d:h=64,w=64,ci=4,co=16,k=3,pad=1", ["w"])
    assert not find(testing.draw(workload).func.body, tirx.IfThenElse)
