"""Use-Dot-Product. A kernel runs the real instruction wherever this processor has it.

Elsewhere the same schedule runs with portable arithmetic in the instruction's place, and the
instruction itself is looked for in the assembly.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

import metasched
from dotprod_cases import channels_first, clipped, dense
from metasched import testing
from metasched.backends import stage
from metasched.commands import Registry, make_builder, schedules_of
from metasched.searching import open_session
from metasched_dotprod.instructions import INSTRUCTIONS, runs_on
from metasched_runtime.artifact import Artifact

SPACE, RULE = "cpu-dotprod", "use-dot-product"
X86 = testing.target().machine == "x86_64"


def conforms(workload, target, space=SPACE):
    testing.assert_conforms(workload, space, applies=RULE, target=target, samples=2)
    steps = testing.draw(workload, space, testing.target(target)).trace().steps
    assert any(step.op == "tensorize" for step in steps)


def target_for(arch):
    """This processor if it has the instructions of `arch`, so that they run."""
    host, wanted = testing.target(), testing.processor(arch)
    rows = [row for row in INSTRUCTIONS if runs_on(row, wanted)]
    if wanted.machine != host.machine:
        pytest.skip(f"needs an {wanted.machine} machine")
    return "host" if all(runs_on(row, host) for row in rows) else f"cpu:{arch}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "definition", "constants"),
    [
        ("cascadelake", "dense:m=29,n=53,k=41,act=relu,dtype=int8", ["w"]),
        ("cascadelake", "conv2d:h=9,w=9,ci=3,co=24,k=3,pad=1,stride=2,dtype=int8", ["w"]),
        ("cascadelake", dense("int8", "int8"), ["b"]),
        ("cascadelake", dense("uint8", "uint8", is_transposed=True), []),
        ("alderlake", dense("int8", "uint8", k=48), []),
        ("alderlake", channels_first(), ["w"]),
        ("haswell", clipped("uint8", "int8", -64, 64), ["b"]),
        ("skylake-avx512", clipped("int8", "int8", -64, 64), ["b"]),
        ("cooperlake", "conv2d:h=9,w=9,ci=8,co=32,k=3,pad=1,dtype=bfloat16", ["w"]),
        ("cooperlake", "einsum:bki,bjk->bij:b=3,i=17,j=48,k=19,dtype=bfloat16", []),
        ("cooperlake", dense("bfloat16", "bfloat16", k=31, stored_as="float32"), ["b"]),
    ],
)
def test_it_conforms(arch, definition, constants):
    conforms(testing.workload(definition, constants), target_for(arch))


def test_it_conforms_when_it_widens():
    conforms(testing.workload(dense("uint8", "int8", k=51)), target_for("haswell"))


@pytest.mark.slow
@pytest.mark.parametrize(("left", "right"), [(255, -128), (255, 127), (0, -128)])
def test_the_extremes_do_not_saturate(left, right, tmp_path):
    workload = "matmul:m=7,n=32,k=4099,dtype=int8"
    metasched.build(workload, output=tmp_path / "out")
    a, b = np.full((7, 4099), left, "uint8"), np.full((4099, 32), right, "int8")
    assert (metasched.load(tmp_path / "out")(a, b) == left * right * 4099).all()


@pytest.mark.skipif(not X86, reason="needs an x86_64 machine")
@pytest.mark.parametrize(
    ("left", "right", "least", "most", "is_safe"),
    [
        ("uint8", "int8", -64, 64, True),
        ("uint8", "int8", -65, 64, False),
        ("uint8", "int8", -64, 65, False),
        ("int8", "int8", -64, 64, True),
        ("int8", "uint8", 0, 127, True),
        ("uint8", "uint8", 0, 128, False),
    ],
)
def test_pairs_are_summed_in_16_bits_only_if_they_fit(left, right, least, most, is_safe, cli):
    workload = clipped(left, right, least, most)
    metasched.build(workload, output="out", constants=["b"], target="cpu:haswell")
    assert ("\tvpmaddubsw\t" in cli("show", "out", "--asm").out) == is_safe
    a = np.resize([np.iinfo(left).min, np.iinfo(left).max], 7).repeat(50).reshape(7, 50)
    b = np.tile(np.resize([least, most], 37), (50, 1))
    y = metasched.load("out", {"b": b.astype(right)})(a.astype(left))
    np.testing.assert_array_equal(y, a @ b)


def test_small_numbers_that_wrap_into_large_ones_do_not_saturate(tmp_path):
    workload = clipped("int8", "uint8", -5, 5, stored_as="int8")
    metasched.build(workload, output=tmp_path / "out", constants=["b"])
    kernel = metasched.load(tmp_path / "out", {"b": np.full((50, 37), -1, "int8")})
    assert (kernel(np.full((7, 50), -128, "int8")) == -128 * 255 * 50).all()


def test_it_is_in_the_default_space_and_takes_open_rows(tmp_path):
    result = metasched.build("matmul:m=20..90,n=32,k=64,dtype=int8", output=tmp_path / "out")
    assert (result.sources, result.warnings) == (["defaults"], [])
    ((_, trace),) = schedules_of(Artifact.read(tmp_path / "out"))
    assert "tensorize" in [step.op for step in trace.steps]
    a, b = np.full((37, 64), 255, "uint8"), np.full((64, 32), -128, "int8")
    assert (metasched.load(tmp_path / "out")(a, b) == 255 * -128 * 64).all()


def test_without_it_a_quantised_product_says_what_to_install(tmp_path):
    workload, settings = "matmul:m=8,n=32,k=64,dtype=int8", {"disable_plugins": ["dotprod"]}
    (warning,) = metasched.build(workload, output=tmp_path / "out", **settings).warnings
    assert "pip install ./plugins/dotprod" in warning


def inner_loops(assembly, mnemonic):
    """The instructions of each innermost loop that has `mnemonic`."""
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:(?!\.LBB\w+:).*\n)*?)\s+(?:j\w+|b\.\w+)\s+\1$", assembly, re.M
    )
    bodies = [re.findall(r"^\s+(?:\{vex\}\s+)?([a-z]\w*)\s+(.*)", body, re.M) for _, body in loops]
    return [body for body in bodies if any(name == mnemonic for name, _ in body)]


def assembly(definition, arch, constants=("b",)):
    sch = testing.draw(testing.workload(definition, constants), SPACE, testing.processor(arch))
    with open_session(sch.workload, {"target": f"cpu:{arch}"}, compiles=False) as session:
        staged = stage(sch.workload, sch.func)
        return session.bench.builder.backend.source(staged, sch.target)


@pytest.mark.parametrize(
    ("arch", "dtype", "mnemonic", "chains"),
    [
        ("cascadelake", "int8", "vpdpbusd", 16),
        ("alderlake", "int8", "vpdpbusd", 10),
        ("znver5", "bfloat16", "vdpbf16ps", 16),
        ("neoverse-n1", "int8", "sdot", 16),
        ("neoverse-v1", "bfloat16", "bfdot", 16),
    ],
)
def test_the_default_inner_loop_only_loads_and_multiplies(arch, dtype, mnemonic, chains):
    loops = inner_loops(assembly(f"matmul:m=1024,n=1024,k=1024,dtype={dtype}", arch), mnemonic)
    assert loops
    for loop in loops:
        products = [re.split(r",\s*", operands) for name, operands in loop if name == mnemonic]
        totals = {operands[0 if "neoverse" in arch else -1] for operands in products}
        assert len(totals) >= chains
        assert not [operands for _, operands in loop if re.search(r"%rsp|\[sp", operands)]
        others = {name for name, operands in loop if re.search(r"%[xyz]mm|\b[vq]\d", operands)}
        assert all(re.match(r"vp?broadcast|vmov|ld", name) for name in others - {mnemonic})


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_vpdpbusd_gets_the_unsigned_operand_in_its_place(left, right):
    code = assembly(dense(left, right, 24, 128, 256), "cascadelake")
    (loop, *_) = inner_loops(code, "vpdpbusd")
    is_left = {}  # For each register, by what last loaded it: only the left is broadcast.
    for name, operands in loop:
        *sources, destination = re.split(r",\s+", operands)
        if name == "vpdpbusd":
            assert is_left[sources[1]] == (left == "uint8")  # AT&T order: signed, unsigned, total.
        else:
            is_left[destination] = "broadcast" in name


def test_casts_and_packing_are_vector_code():
    definition = dense("bfloat16", "bfloat16", 128, 256, 256, stored_as="float32")
    code = assembly(definition, "znver5", constants=())
    kernel = code.partition("__truncsfhf2")[0]  # TVM appends its float16 helpers to every module.
    assert "vdpbf16ps" in kernel
    assert not re.search(r"__trunc|__extend|vpextr|vpinsr|vextractps", kernel)


@pytest.mark.parametrize(
    ("definition", "arch"),
    [
        (None, "znver5"),
        ("matmul:m=32,n=32,k=32", "znver5"),
        ("matmul:m=32,n=32,k=32,dtype=float16", "znver5"),
        ("matmul:m=32,n=32,k=4,dtype=int8", "znver5"),
        ("matmul:m=32,n=1,k=32,dtype=int8", "znver5"),
        ("depthwise_conv2d:h=8,w=8,c=32,k=3,dtype=int8", "znver5"),
        ("matmul:m=32,n=32,k=32,dtype=bfloat16", "cascadelake"),
        ("matmul:m=32,n=32,k=32,dtype=int8", "sandybridge"),
        ("matmul:m=32,n=32,k=32,dtype=int8", "cortex-a53"),
    ],
)
def test_it_declines(definition, arch):
    testing.assert_declines(RULE, definition, SPACE, target=testing.processor(arch), samples=1)


@pytest.mark.slow
@pytest.mark.skipif(not X86, reason="needs an x86_64 machine")
@pytest.mark.parametrize(
    "command", [["build", "-o", "out"], ["tune", "--trials", 1], ["sample", "-n", 1]]
)
def test_a_missing_feature_is_named(command, cli):
    workload = "matmul:m=32,n=32,k=32,dtype=int8"
    outcome = cli(*command, workload, "--space", SPACE, "--target", "cpu:x86-64")
    assert outcome.status == 0
    assert "declined: uint8 times int8 needs avx512vnni or avxvnni, which cpu:x86-64" in outcome.err


def test_explain_gives_the_other_reasons(cli):
    outcome = cli("sample", "matmul:m=8,n=8,k=8", "--space", SPACE, "-n", 1, "--explain")
    assert "no instruction sums float32 times float32" in outcome.out
    assert "declined" not in outcome.err


def test_without_the_plugin_the_space_says_what_is_needed():
    with pytest.raises(metasched.UsageError, match="plugin 'dotprod' is needed"):
        metasched.sample("paper:GMM", space=SPACE, disable_plugins=["dotprod"])


def test_weights_that_vary_are_read_in_place_for_one_row_and_as_words_for_more():
    def linear(rows):
        return f"einsum:ik,jk->ij:i={rows},j=96,k=64,dtype=bfloat16"

    target = testing.processor("cooperlake")
    one, many = (testing.draw(linear(rows), SPACE, target) for rows in (1, 32))
    assert not any(step.op == "tensorize" for step in one.trace().steps)
    builder = make_builder(Registry.discover(), "cpu:cooperlake", 2)
    staged = replace(stage(many.workload, many.func), lowerings=builder.lowerings)
    code = builder.backend.source(staged, target)
    assert "vdpbf16ps" in code and len(re.findall("vpinsr[wd]", code)) < 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_words_that_are_loaded_whole_are_right(dtype):
    conforms(f"einsum:ik,jk->ij:i=9,j=40,k=136,dtype={dtype}", target_for("cooperlake"))
