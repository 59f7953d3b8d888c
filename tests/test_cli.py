import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tvm_ffi

import metasched
import simulated
from metasched import testing
from metasched.rules import Schedule

SMALL = "matmul:m=32,n=64,k=16"


@pytest.mark.parametrize(
    "args", [["--help"], ["tune", "--help"], ["sample", "--help"], ["--version"]]
)
def test_help_imports_nothing_heavy(args):
    script = (
        "import sys, atexit; from metasched.cli.main import main\n"
        "atexit.register(lambda: print({'tvm', 'tvm_ffi', 'numpy'} & set(sys.modules)))\n"
        f"main({args})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0
    assert "metasched" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_help_lists_the_commands_of_quick_plugins(cli):
    listed = re.findall(r"^  ([a-z-]+)  ", cli("--help").out, re.MULTILINE)
    assert {"tune", "report", "ablate", "sample", "new-plugin", "schema"} <= set(listed)


def test_tune_resume_build_and_show(cli, monkeypatch):
    device = simulated.Device(monkeypatch)
    first = cli("tune", SMALL, "--trials", 10, "-o", "out", "--json")
    report = first.json
    assert first.status == 0
    assert (report["trials"], report["reused"], report["failures"]) == (10, 0, {})
    assert report["latency_s"] == min(device.latencies)
    assert report["untuned_latency_s"] == simulated.UNTUNED_LATENCY
    assert report["artifact"] == "out"
    times, latencies = zip(*report["history"], strict=True)
    assert list(times) == sorted(times) and times[-1] < report["wall_s"]
    assert list(latencies) == sorted(latencies, reverse=True)
    assert re.search(r"best [\d.]+ us, [\d.]+ GFLOP/s \| 1 trials \| 0 failed", first.err)
    assert "\x1b" not in first.err and "\r" not in first.err

    second = cli("tune", SMALL, "--trials", 12, "--json").json
    assert (second["trials"], second["reused"]) == (2, 10)

    built = cli("build", SMALL, "-o", "again", "--json").json
    assert (built["sources"], built["latency_s"]) == (["records"], second["latency_s"])
    a, b = np.ones((32, 16), "f"), np.ones((16, 64), "f")
    np.testing.assert_array_equal(metasched.load("again")(a, b), a @ b)

    assert cli("show").out == cli("show", SMALL).out == cli("show", "again").out
    assert "def schedule(sch):" in cli("show").out
    assert "T.sblock" in cli("show", SMALL, "--loops").out
    cli("build", SMALL, "--db", "empty.db", "-o", "default")  # At this size, any kernel may win.
    assert "T.vectorized" in cli("show", "default", "--loops").out
    assert "__tvm_ffi_run" in cli("show", "out", "--asm").out


@pytest.mark.parametrize(("seconds", "seconds_a_trial"), [(8, 0.25), (40, 1), (600, 20)])
def test_time_ends_the_search_and_shows_what_is_left(cli, monkeypatch, seconds, seconds_a_trial):
    device = simulated.Device(monkeypatch, seconds_a_trial)
    started = device.monotonic()
    outcome = cli("tune", SMALL, "--time", f"{seconds}s", "--strategy", "random", "-o", "out")
    assert outcome.status == 0 and outcome.out.startswith("latency")
    assert 0.9 * seconds - 3 < device.monotonic() - started <= seconds
    assert f"| {seconds - 1} s left" in outcome.err


@pytest.mark.parametrize("spec", ["matmul:m=61,n=67,k=16", "softmax:m=8,n=64"])
def test_a_shown_schedule_is_python_that_runs(spec, tmp_path):
    drawn = testing.draw(spec)
    path = tmp_path / "shown.py"
    path.write_text(metasched.as_python(drawn.trace()))
    sch = Schedule(drawn.workload, drawn.target)
    runpy.run_path(str(path))["schedule"](sch)
    assert tvm_ffi.structural_equal(sch.func.body, drawn.func.body, map_free_vars=True)


def test_sample_keeps_sources(cli, tmp_path):
    outcome = cli("sample", SMALL, "-n", 3, "--check", "-o", "drawn", "--json")
    assert outcome.status == 0
    assert outcome.json.items() >= {"sampled": 3, "valid": 3, "correct": 3, "failures": {}}.items()
    assert len(list(tmp_path.glob("drawn/*.s"))) == len(list(tmp_path.glob("drawn/*.py"))) == 3


FILES = {
    "rule.yaml": "version: 1\nrules:\n  - use: auto-inline\n  - use: vectorise\n",
    "option.yaml": "version: 1\nrules:\n  - use: unroll\n    with:\n      max_body: 4\n",
    "plugin.yaml": "version: 1\nrequires: [tile, quantum]\n",
    "broken.yaml": "version: 1\nrules:\n  - use: [unroll\nname: x\n",
    "ops.py": """from tvm import te
def dynamic():
    x = te.placeholder((te.var("batch"), 4), name="x")
    return [x, te.compute(x.shape, lambda i, j: x[i, j])]
def buggy():
    return 1 / 0
number = 3
""",
    "file": "",
}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([SMALL, "--space", "rule.yaml"], r"rule.yaml:4: unknown rule 'vectorise'.*'vectorize'"),
        ([SMALL, "--space", "option.yaml"], r"option.yaml:5: .*'max_body'.*'max_bodies'"),
        ([SMALL, "--space", "plugin.yaml"], r"plugin.yaml:2: .*metasched-plugin-quantum"),
        ([SMALL, "--space", "broken.yaml"], r"broken.yaml:4: this is not valid YAML"),
        ([SMALL, "--space", "gone.yaml"], r"cannot read the manifest gone.yaml"),
        ([SMALL, "--space", "cpuu"], r"unknown space 'cpuu'.*'cpu'"),
        ([SMALL, "--disable-plugin", "tile"], r"cpu.yaml:\d+: .*Drop --disable-plugin tile"),
        ([SMALL, "--disable-plugin", "tiles"], r"unknown plugin 'tiles'"),
        (["matmul:m=0,n=4,k=4"], r"m=0: .*greater than 0"),
        (["matmul:m=x,n=4,k=4"], r"m=x: .*valid integer"),
        (["matmul:m=4,n=4"], r"k must be given"),
        (["matmul:m=4,n=4,k=4,dtype=float"], r"dtype=float: .*'float32'"),
        (["matmul:m=4,n=4,k=4,q=1"], r"unknown parameter 'q'"),
        (["matmul:m=900000,n=900000,k=4"], r"GiB of tensors"),
        (["matmull:m=4,n=4,k=4"], r"Did you mean 'matmul'"),
        (["conv2d:h=2,w=2,ci=1,co=1,k=5"], r"larger than the padded input"),
        (["paper:C4D"], r"unknown operator 'C4D'"),
        (["einsum:ij,jk->iq:i=2,j=2,k=2"], r"each index after '->'"),
        (["einsum:ij,jk->ik:i=2,j=2"], r"add k=N"),
        (["ops.py:dynamic", "--dim", "bach=1..8"], r"bach.*'batch'"),
        (["ops.py:buggy"], r"ops.py:6: ZeroDivisionError"),
        (["ops.py:number"], r"gives a int"),
        (["ops.py:dinamic"], r"Did you mean 'dynamic'"),
        (["gone.py:op"], r"no file gone.py"),
        (["what is this?"], r"Write it like one of"),
        ([SMALL, "--const", "w"], r"unknown input 'w'. Choose from: a, b"),
        ([SMALL, "--target", "cpu:haswel"], r"unknown processor 'haswel'.*'haswell'"),
        ([SMALL, "--target", "tpu"], r"unknown target 'tpu'"),
        ([SMALL, "--threads", "0"], r"--threads must be 1 or more"),
        ([SMALL, "--threads", "9999"], r"may use only"),
        ([SMALL, "--trials", "0"], r"trials must be 1 or more"),
        ([SMALL, "--strategy", "evolve"], r"unknown strategy 'evolve'"),
        ([SMALL, "-o", "file/out"], r"cannot write an artifact to file/out"),
        ([SMALL, "--db", "rule.yaml"], r"cannot use the store rule.yaml"),
    ],
)
def test_bad_input_gets_one_message_before_any_tuning(cli, tmp_path, args, message):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    outcome = cli("tune", *args)
    assert (outcome.status, outcome.out) == (2, "")
    assert re.fullmatch(rf"error: .*{message}.*\n", outcome.err)
    assert all((tmp_path / name).read_text() == text for name, text in FILES.items())


@pytest.mark.parametrize("duration", ["soon", "0s", "-3", "5 days", ""])
def test_a_bad_duration(cli, duration):
    outcome = cli("tune", SMALL, f"--time={duration}")
    assert outcome.status == 2
    assert "like 30s, 10m or 1h30m" in outcome.err


def test_no_c_compiler(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    outcome = cli("tune", SMALL)
    assert outcome.status == 2
    assert re.fullmatch(r"error: no C compiler.*apt install gcc.*\n", outcome.err)
    assert cli("doctor").status == 1
