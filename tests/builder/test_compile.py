"""Running ninja."""

from types import SimpleNamespace

import pytest

from dsprebuild.builder import compile
from dsprebuild.builder.cuda.nvcc import thread_flags
from dsprebuild.errors import BuildError


def test_a_compiler_that_hangs_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(compile, "_LOOK_SECONDS", 0.2)
    monkeypatch.setattr(compile, "_SILENT_LOOKS", 1)
    (tmp_path / "build.ninja").write_text("rule make\n  command = /bin/sleep 600\nbuild op.o: make\n")
    graph = SimpleNamespace(write=lambda jobs: "build.ninja", folder=tmp_path, scratch=".", edges={})
    with pytest.raises(BuildError, match="no compiler had finished"):
        compile.compile_all(graph, tmp_path / "log", 1, {})


@pytest.mark.parametrize(
    ("nvcc", "spare_jobs", "cuda_units", "expected"),
    [
        ((12, 4), 1, 1, ("--threads=2",)),
        ((12, 4), 9, 4, ("--threads=3",)),
        ((12, 4), 3, 4, ()),
        ((12, 4), 0, 1, ()),
        ((12, 4), -5, 2, ()),
        ((11, 2), 3, 1, ("--threads=4",)),
        ((11, 1), 3, 1, ()),
    ],
)
def test_an_nvcc_that_has_threads_gets_an_equal_share_of_the_spare_jobs(nvcc, spare_jobs, cuda_units, expected):
    assert thread_flags(nvcc, spare_jobs, cuda_units) == expected
