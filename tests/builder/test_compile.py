"""Running ninja."""

from types import SimpleNamespace

import pytest

from dsprebuild.builder import compile
from dsprebuild.errors import BuildError


def test_a_compiler_that_hangs_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(compile, "_LOOK_SECONDS", 0.2)
    monkeypatch.setattr(compile, "_SILENT_LOOKS", 1)
    (tmp_path / "build.ninja").write_text("rule make\n  command = /bin/sleep 600\nbuild op.o: make\n")
    graph = SimpleNamespace(write=lambda jobs: "build.ninja", folder=tmp_path, scratch=".", edges={})
    with pytest.raises(BuildError, match="no compiler had finished"):
        compile.compile_all(graph, tmp_path / "log", 1, {})
