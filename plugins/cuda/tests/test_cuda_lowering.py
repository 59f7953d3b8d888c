"""Lowering describes each launch, and refuses what would not run on the GPU."""

import pytest
import tvm
from tvm import te

from cuda_schedules import matmul, prepare_and_run, schedule_of, simt_matmul, spread, two_kernels
from metasched_cuda.lowering import LoweringError, UnboundLoopError, lower
from metasched_cuda.module import Launch, Parameter, Workspace


def test_launches_and_workspaces():
    (run,) = lower(two_kernels(), "sm_90").functions
    assert run.parameters == (
        Parameter("x", "float32", (100,), 400),
        Parameter("scale", "float32", None, 4),
        Parameter("y", "float32", (100,), 400),
    )
    assert run.workspaces == (Workspace("shifted", 400),)
    assert run.launches == (
        Launch("run_kernel", (4, 1, 1), (32, 1, 1), 0, (3, 0)),
        Launch("run_kernel_1", (2, 1, 1), (64, 1, 1), 0, (3, 2, 1)),
    )


def test_dynamic_shared_memory():
    (run,) = lower(simt_matmul(scope="shared.dyn"), "sm_80").functions
    assert run.launches[0].dynamic_shared_bytes == 2 * 32 * 16 * 4


def test_each_function_has_its_own_kernels():
    functions = lower(prepare_and_run(), "sm_90").functions
    kernels = {function.name: function.launches[0].kernel for function in functions}
    assert kernels == {"prepare": "prepare_kernel", "run": "run_kernel"}


def test_unscheduled_function_is_refused():
    with pytest.raises(UnboundLoopError, match="`run` is bound to no GPU thread"):
        lower(schedule_of(matmul(8, "float32")).mod, "sm_90")


def test_one_unbound_nest_is_refused():
    with pytest.raises(UnboundLoopError, match=r"y\[i\] = "):
        lower(two_kernels(bind_second=False), "sm_90")


def test_host_loop_around_a_kernel_is_refused():
    sch = schedule_of(matmul(8, "float32"))
    sch.bind(sch.get_loops(sch.get_sblock("c"))[1], "threadIdx.x")
    with pytest.raises(UnboundLoopError):
        lower(sch.mod, "sm_90")


def test_dynamic_shape_is_refused():
    x = te.placeholder((te.var("n"),), "float32", "x")
    sch = schedule_of([x, te.compute(x.shape, lambda i: x[i] + 1, "y")])
    spread(sch, "y")
    with pytest.raises(LoweringError, match="shape of `x` must be a constant"):
        lower(sch.mod, "sm_90")


def test_other_function_names_are_refused():
    with pytest.raises(LoweringError, match="expected `run`"):
        lower(tvm.IRModule({"main": two_kernels()["run"]}), "sm_90")


def test_malformed_architecture_is_refused():
    with pytest.raises(ValueError, match="sm_90"):
        lower(two_kernels(), "hopper")
