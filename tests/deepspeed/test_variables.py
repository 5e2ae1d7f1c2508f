"""A variable that adds a flag to the JIT's compilers is never dropped in silence."""

import pytest

from dsprebuild.providers.deepspeed.variables import why_other_code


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
