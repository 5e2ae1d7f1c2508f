"""A variable that adds a flag to the JIT's compilers is never dropped in silence."""

import re

import pytest
from click.testing import CliRunner

from dsprebuild.cli import dsprebuild, scope
from dsprebuild.doctor.checkup.jobs import check_ops
from dsprebuild.providers.deepspeed.provider import why_other_code
from support.artifacts import open_cache, publish, settings, stand_in_environment


@pytest.mark.parametrize(
    ("name", "value", "for_cuda", "for_host"),
    [
        ("NVCC_APPEND_FLAGS", "-DK=7", True, False),
        ("NVCC_APPEND_FLAGS", "--threads 4 --fmad=false", True, False),
        ("NVCC_APPEND_FLAGS", "-Xptxas -O0", True, False),
        ("NVCC_APPEND_FLAGS", "'-DK=7'", True, False),
        ("NVCC_PREPEND_FLAGS", "-I/opt/include", True, False),
        ("PYTORCH_NVCC", "nvcc -DK=7", True, False),
        ("CXX", "g++ -ffast-math", True, True),
        ("NVCC_PREPEND_FLAGS", " -ccbin=/opt/conda/bin/x86_64-conda-linux-gnu-c++", False, False),
        ("NVCC_APPEND_FLAGS", "-allow-unsupported-compiler -ccbin g++-11 -t 8 -Xptxas -v", False, False),
        ("PYTORCH_NVCC", "ccache /usr/local/cuda-12/bin/nvcc", False, False),
        ("CXX", "ccache g++-12", False, False),
        ("DS_DEBUG_CUDA_BUILD", "1", False, False),
    ],
)
def test_which_values_can_change_an_ops_code(monkeypatch, name, value, for_cuda, for_host):
    monkeypatch.setenv(name, value)
    assert [name in (why_other_code(lambda cuda=cuda: cuda) or "") for cuda in (True, False)] == [for_cuda, for_host]


@pytest.mark.parametrize(("name", "hits"), [("CXX", []), ("NVCC_APPEND_FLAGS", ["cpu_adam"])])
def test_status_and_doctor_miss_where_the_job_would_stop(tmp_path, monkeypatch, name, hits):
    environment, cache = stand_in_environment(tmp_path / "env"), open_cache(tmp_path / "cache")
    monkeypatch.setattr(scope, "find_environment", lambda *_: environment)
    publish(cache, tmp_path, "cpu_adam", cpu=1)
    publish(cache, tmp_path, "fused_adam", arch="8.0+PTX")
    assert CliRunner().invoke(dsprebuild, ["status"]).exit_code == 0
    monkeypatch.setenv(name, "-ffast-math")
    result = CliRunner().invoke(dsprebuild, ["status"])
    assert (result.exit_code, re.findall(r"(?m)^(\w+) .* hit ", result.stdout)) == (1, hits)
    assert any(name in each.text for each in check_ops(environment, settings(cache=tmp_path / "cache"), "cuda"))
