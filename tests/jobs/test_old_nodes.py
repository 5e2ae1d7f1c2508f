"""The real `cpu_adam` on nodes that are older than the build host."""

import shutil

import pytest

import lab
from support.processes import dsprebuild, run
from support.scripts import BUILDERS_ONLY

STEP = (
    BUILDERS_ONLY
    + """
import torch
from deepspeed.ops.op_builder import CPUAdamBuilder
op = CPUAdamBuilder().load()
op.create_adam(0, 0.1, 0.9, 0.999, 1e-8, 0, True, False)
p, g, m, v = torch.ones(5000), torch.ones(5000), torch.zeros(5000), torch.zeros(5000)
op.adam_update(0, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, p, g, m, v)
assert torch.allclose(p, torch.full_like(p, 0.9))
try:
    op.adam_update(0, 2, 0.1, 0.9, 0.999, 1e-8, 0, True, *(tensor.int() for tensor in (p, g, m, v)))
except RuntimeError as error:
    print("caught:", error)
print(*{line.split("/")[-1].strip() for line in open("/proc/self/maps") if "libstdc++" in line})
"""
)


def test_under_an_old_libstdcxx(cpu_env, cpu_cache):
    variables = {"DSPREBUILD_CACHE": cpu_cache, "LD_LIBRARY_PATH": lab.conda_package("libstdcxx-ng 8.5.*") / "lib"}
    output = run(cpu_env / "bin/python", "-c", STEP, variables=variables).stdout
    assert "caught: Adam optimizer with param type Int" in output
    assert output.endswith("libstdc++.so.6.0.25\n")


@pytest.mark.matrix
def test_on_a_haswell_from_a_cache_that_also_has_avx512(cpu_env, cpu_cache, tmp_path):
    shutil.copytree(cpu_cache, tmp_path / "cache")
    dsprebuild("build", "--python", cpu_env, "--ops", "cpu_adam")
    assert len(list(tmp_path.glob("cache/wheels/*/dsprebuild_cpu_adam_v[34]_*.whl"))) == 2
    haswell = ["qemu-x86_64", "-cpu", "Haswell-v4"]
    process = run(*haswell, cpu_env / "bin/python", "-c", STEP, variables={"DSPREBUILD_LOG": "info"})
    assert "(x86-64-v3) from the store" in process.stderr
    assert "caught: Adam optimizer with param type Int" in process.stdout


def test_ops_link_only_symbols_that_an_old_libstdcxx_has(toolchains, tmp_path):
    def visible(library):
        listing = run("nm", "--dynamic", "--defined-only", library).stdout
        return {line.split()[-1].replace("@@", "@") for line in listing.splitlines() if "@@" in line or old == library}

    old = lab.conda_package("libstdcxx-ng 8.5.*") / "lib/libstdc++.so.6"
    for linked in toolchains.glob("g++-*/runtime/libstdc++_old.so"):
        assert len(visible(linked)) > 5000 and visible(linked) <= visible(old)
