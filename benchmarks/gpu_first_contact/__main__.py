"""Check and time everything that needs a GPU, in under ten minutes and with no network.

    python benchmarks/gpu_first_contact --prepare     here: writes build/gpu-kit.xz
    python3 benchmarks/gpu_first_contact -o results   there, in a copy of the checkout and the kit
    metasched records merge results/records.db        here again

steps.py lists what it does, and README.md what the machine needs.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import kit
from running import Runner


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prepare", action="store_true", help="write the kit, and do no more")
    parser.add_argument("--python", default="3.12", help="the GPU machine's, for --prepare")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="for the results")
    parser.add_argument("--seconds", type=float, default=560, help="for the whole command")
    parser.add_argument("--only", nargs="+", default=[""], help="steps with one of these words")
    parser.add_argument("--small", action="store_true", help="few and tiny, for a rehearsal")
    options = parser.parse_args()
    if options.prepare:
        kit.prepare(options.python)
        return 0
    output = options.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # A step that is killed cannot clear up.
        if not importlib.util.find_spec("metasched"):
            if not kit.KIT.exists():
                parser.error(f"metasched is not installed, and there is no {kit.KIT}: --prepare it")
            kit.install(Path(scratch, "site"))
        import steps

        setting = steps.Setting(output / "records.db", Path(scratch), options.small)
        chosen = [s for s in steps.plan(setting) if any(word in s.name for word in options.only)]
        if not chosen:
            parser.error(f"--only: no step has {' or '.join(options.only)} in its name")
        report = {}
        with contextlib.closing(Runner(started + options.seconds)) as runner:
            for step in chosen:
                report[step.name] = outcome = runner.run(step)
                (output / "report.json").write_text(json.dumps(report, indent=1))
                print(_line(step.name, outcome), flush=True)
    print(f"{time.monotonic() - started:.0f} s in all. {output / 'report.json'} has the details.")
    return any(outcome["status"] == "failed" for outcome in report.values())


def _line(name: str, outcome: dict) -> str:
    figures = ", ".join(f"{key} {value}" for key, value in outcome["figures"].items())
    errors = "".join(f"\n    {error[:300].strip()}" for error in outcome["errors"][:1])
    return f"{outcome['status']:8}{name} ({outcome['seconds']} s): {figures}{errors}"


if __name__ == "__main__":
    sys.exit(main())
