"""What the bundled spaces make of the catalogue, on targets that are the same on every host.

After a change that is meant to alter schedules, run this file, and review what it has rewritten.
"""

import itertools
from pathlib import Path

from tvm import s_tir, tirx

from metasched import testing
from metasched.rules import Reject, find, fingerprint
from metasched.searching import Recipe

FOLDER = Path(__file__).with_name("fixtures") / "traces"

# Each with its constant inputs. The second group takes no dtype, or no narrow one.
CONTRACTIONS = {
    "matmul:m=127,n=200,k=96": (),
    "batch_matmul:b=3,m=64,n=64,k=48": (),
    "dense:m=128,n=768,k=256,act=relu": ("w", "bias"),
    "conv1d:l=64,ci=16,co=32,k=3,stride=2,pad=1": (),
    "conv2d:h=28,w=28,ci=64,co=64,k=3,pad=1": ("w",),
    "conv3d:d=4,h=8,w=8,ci=4,co=16,k=3,pad=1": (),
    "depthwise_conv2d:h=14,w=14,c=32,k=3,pad=1": (),
    "einsum:bki,bjk->bij:b=2,i=32,j=48,k=64": (),
}
OTHERS = {
    "conv2d_bn_relu:h=14,w=14,ci=3,co=32,k=7,stride=2,pad=3": (),
    "conv2d_transpose:h=4,w=4,ci=32,co=32,k=4,stride=2,pad=1": (),
    "attention_scores:s=64,h=2,d=32": (),
    "attention:h=2,s=64,d=32": (),
    "softmax:m=64,n=250": (),
    "layer_norm:m=32,n=384": (),
    "norm:m=64,n=128": (),
}
CASES = [
    ("cpu", "skylake-avx512", "float32"),
    ("cpu", "haswell", "float32"),
    ("cpu-dotprod", "cooperlake", "bfloat16"),
    ("cpu-dotprod", "neoverse-n1", "int8"),
    ("cuda", "sm_80", "float32"),
    ("cuda-tensorcore", "sm_90", "float16"),
]
DRAWS = {
    "default": Recipe(),
    "prior": Recipe(1, explore=1.0),
    "wide": Recipe(2, explore=1.0, wide=True),
}
LOOK_UPS = ("blocks", "loops", "children", "consumers", "producers")


def file_of(space, arch, dtype):
    return FOLDER / f"{space}.{arch}.{dtype}.txt"


def lines(space, arch, dtype):
    rules = testing.load_space(space)
    target = testing.processor(arch) if rules.target == "cpu" else testing.target(f"cuda:{arch}")
    specs = {f"{spec},dtype={dtype}": names for spec, names in CONTRACTIONS.items()} | OTHERS
    for spec, constants in specs.items():
        workload = testing.workload(spec, constants)
        for draw, recipe in DRAWS.items():
            yield f"{spec} {draw}"
            yield from (f"  {line}" for line in _outcome(rules, workload, target, recipe))


def _outcome(space, workload, target, recipe):
    """A line for each rule in turn: what it decides, or which primitives it applies."""
    try:
        sch = space.run(workload, target, recipe)
    except Reject as refusal:
        yield f"refused by {str(refusal).partition(':')[0]}"
        return
    free = (decision for decision in sch.trace().decisions if decision.choices > 1)
    for place, group in itertools.groupby(free, lambda x: x.site.rpartition("/")[0]):
        choices = (f"{x.site.rpartition('/')[2]} = {x.value} of {x.choices}" for x in group)
        yield f"{place}: {'; '.join(choices)}"
    changes = (step for step in sch.trace().steps if step.op not in LOOK_UPS)
    for rule, group in itertools.groupby(changes, lambda step: step.rule):
        yield f"{rule}: {'; '.join(map(_call, group))}"
    yield f"program {fingerprint(sch.func)}"  # For changes within a rewrite.


def _call(step):
    def shown(value):
        if not isinstance(value, tirx.PrimFunc):
            return repr(value)
        return " ".join(str(block.name_hint) for block in find(value.body, s_tir.SBlock))

    results = f"{', '.join(step.result_names)} = " if step.results and step.op != "rewrite" else ""
    return f"{results}{step.op}({', '.join(map(shown, step.args))})"


if __name__ == "__main__":
    for case in CASES:
        file_of(*case).write_text("".join(f"{line}\n" for line in lines(*case)))
