"""Real packages, unchanged. The lab keeps their objects, so only the first run takes most of an hour."""

import pytest

import lab
from support import packages, stock
from support.processes import dsprebuild, run, without_toolchain

GROUPED_GEMM = "nv-grouped-gemm==1.1.4.post8"
SCATTER = """
import torch, torch_scatter
torch.manual_seed(0)
values, index = torch.randn(1000, 8, dtype=torch.float64, requires_grad=True), torch.randint(37, (1000,)).sort().values
pointers = torch.searchsorted(index, torch.arange(38))
for ours, theirs in {"sum": "sum", "mean": "mean", "min": "amin", "max": "amax"}.items():
    empty = values.new_zeros(37, 8)
    expected = empty.scatter_reduce(0, index[:, None].expand(-1, 8), values, theirs, include_self=False)
    gradient = torch.autograd.grad(expected.square().sum(), values)
    for found in (
        torch_scatter.scatter(values, index, dim=0, reduce=ours),
        torch_scatter.segment_coo(values, index, reduce=ours),
        torch_scatter.segment_csr(values, pointers, reduce=ours),
    ):
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found.square().sum(), values), gradient)
"""


def installed(stack, requirement, folder):
    """Another environment with that torch, which has got the package and none of its requirements."""
    wanted = ["--python", lab.environment(stack), "--package", requirement, "--arch", "8.0"]
    dsprebuild("build", *wanted)
    (folder / "pins.txt").write_text(dsprebuild("pin", *wanted).stdout)
    prefix = lab.clone(lab.environment(stack), folder / "env")
    run(prefix / "bin/python", "-m", "pip", "install", "--no-deps", "-r", folder / "pins.txt")
    return prefix


def with_no_compiler(prefix, script):
    return run(*without_toolchain(prefix), prefix / "bin/python", "-c", script).stdout.strip()


def test_torch_scatter_computes_what_torch_does(tmp_path):
    script = f"{SCATTER}\nprint(torch_scatter.cuda_version)"
    assert with_no_compiler(installed("cu124", "torch-scatter==2.1.2", tmp_path), script) == "12040"


def test_causal_conv1d_has_the_instructions_of_its_stock_build(tmp_path):
    prefix = installed("cu124", packages.CAUSAL_CONV1D, tmp_path)
    assert with_no_compiler(prefix, "import causal_conv1d; print(causal_conv1d.__version__)") == "1.7.0"
    run(
        "python3",
        "-m",
        "zipfile",
        "-e",
        packages.stock_wheel_for_8_0("cu124", packages.CAUSAL_CONV1D),
        tmp_path / "stock",
    )
    ours, theirs = (stock.kernels(*each.glob("causal*.so")) for each in (lab.site_packages(prefix), tmp_path / "stock"))
    assert sorted(name for name, _ in ours ^ theirs) == [] and ours and all(code for _, code in ours)
    print(f"\n{len(ours)} kernels and {sum(len(code) for _, code in ours) // 32} instructions are equal")


@pytest.mark.parametrize(
    ("stack", "requirement", "module", "function"),
    [
        ("cu130", GROUPED_GEMM, "grouped_gemm.backend", "gmm"),
        # Its Python half needs a newer Triton than this torch has.
        ("cu124", "mamba-ssm==2.3.2.post1", "selective_scan_cuda", "fwd"),
    ],
)
def test_it_imports_with_no_compiler(stack, requirement, module, function, tmp_path):
    script = f"import torch, {module}; print(callable({module}.{function}))"
    assert with_no_compiler(installed(stack, requirement, tmp_path), script) == "True"


def test_pip_cannot_build_a_package_that_pins_cxx17_on_torch_2_14(tmp_path):
    prefix = lab.environment("cu130")
    command, variables = packages.pip_wheel(prefix, GROUPED_GEMM, tmp_path)
    headers = ":".join(map(str, lab.site_packages(prefix).glob("nvidia/cu1*/include")))
    variables |= {"TORCH_CUDA_ARCH_LIST": "8.0", "CPLUS_INCLUDE_PATH": headers}
    assert "C++20" in run(*command, "--verbose", variables=variables, status=1).stderr
