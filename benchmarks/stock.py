"""Tune one workload with TVM's own MetaSchedule, set up as fairly as we know how.

python benchmarks/stock.py FOLDER   reads FOLDER/job.json, and writes FOLDER/result.json
"""

import json
import os
import sys
import time
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms


def build(module: tvm.IRModule, target: tvm.target.Target, _params: object) -> tvm.runtime.Module:
    """Its default builder, less an import of tensor intrinsics that outlasts its own deadline."""
    strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    return tvm.tirx.build(strip(module), target=target)


def tune(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    os.environ.update(TVM_NUM_THREADS=str(job["target"]["num-cores"]), TVM_BIND_THREADS="0")
    func, target = tvm.ir.load_json(job["func"]), tvm.target.Target(job["target"])
    if job["constants"]:  # So that it may pack them ahead of time, as metasched does.
        func = func.with_attr("layout_free_buffers", job["constants"])
    trials: list[tuple[float, float | None]] = []

    @derived_object
    class Note(ms.measure_callback.PyMeasureCallback):
        def apply(self, _scheduler, _task, _candidates, _builds, runs):
            for run in runs:
                latency = min(map(float, run.run_secs)) if run.run_secs else None
                trials.append((time.time() - job["started"], latency))

    database = ms.tune_tir(
        func,
        target,
        str(folder / "work"),
        job["trials"],
        builder=ms.builder.LocalBuilder(max_workers=job["target"]["num-cores"], f_build=build),
        measure_callbacks=[*ms.MeasureCallback.create("default"), Note()],
        num_tuning_cores=job["target"]["num-cores"],
        seed=0,
    )
    winner = ms.tir_integration.compile_tir(database, func, target).mod["main"]
    result = {"trials": trials, "winner": tvm.ir.save_json(winner)}
    (folder / "result.json").write_text(json.dumps(result | {"wall": time.time() - job["started"]}))


if __name__ == "__main__":
    tune(Path(sys.argv[1]))
