"""No compiler is left running. Python and the shell stand in for one."""

import os
import select
import sys

import pytest

from metasched_cuda.toolchain import CompileError, run_compiler


def test_a_compiler_is_in_the_group_that_is_killed_with_its_worker(tmp_path):
    group = run_compiler([sys.executable, "-Sc", "import os; print(os.getpgrp())"], tmp_path)
    assert int(group) == os.getpgrp()


def test_a_timeout_ends_the_compilers_children(tmp_path):
    os.mkfifo(tmp_path / "held")
    with os.fdopen(os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        with pytest.raises(CompileError, match="did not finish"):
            run_compiler(["sh", "-c", "sleep 60 > held & wait"], tmp_path, timeout_s=1)
        assert select.select([pipe], [], [], 10)[0], "the child still holds the pipe open"
