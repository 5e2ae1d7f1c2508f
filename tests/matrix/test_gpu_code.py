"""Our GPU code against what stock JIT makes on the same GPU. It is read, not run."""

import os
import re

import lab
from support import driver
from support.processes import dsprebuild, run
from support.scripts import BUILDERS_ONLY

ARCHS = ["--arch", "7.0;7.5;8.0", "--cpu", "v3", "--toolchain", "managed"]

# Stock JIT on an A100, stopped once it has compiled the kernel.
STOCK = f"""
{BUILDERS_ONLY}
import subprocess, torch
from torch.utils import cpp_extension
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_capability = lambda device=0: (8, 0)
ninja = ["ninja", "multi_tensor_adam.cuda.o"]
cpp_extension._run_ninja_build = lambda folder, *_, **__: exit(subprocess.call(ninja, cwd=folder))
from deepspeed.ops.op_builder import FusedAdamBuilder
FusedAdamBuilder().load()
"""


def kernels(binary):
    """The machine code of each sm_80 kernel."""
    tools = lab.conda_package("cuda-cuobjdump 12.4.*") / "bin"
    path = f"{lab.conda_package('cuda-nvdisasm 12.4.*')}/bin"
    listing = run(tools / "cuobjdump", "-sass", "-arch", "sm_80", binary, variables={"PATH": path}).stdout
    return sorted(re.findall(r"0x[0-9a-f]{16}", kernel) for kernel in listing.split("Function :")[1:])


def test_fused_adam_has_the_instructions_of_stock_jit(tmp_path):
    base = lab.environment("cu124")
    dsprebuild("build", "--python", base, "--ops", "fused_adam", *ARCHS)
    dsprebuild("fetch", "--python", base)
    variables = {
        "DS_ACCELERATOR": "cuda",
        "CUDA_HOME": lab.BUILD_DIR / "toolchains/nvcc-12.4",
        "CPATH": ":".join(map(str, lab.site_packages(base).glob("nvidia/cu[bs]*/include"))),
        "PATH": f"{base}/bin:{os.environ['PATH']}",
    }
    prefix = lab.clone(base, tmp_path / "env", copy=["deepspeed"])
    header = lab.site_packages(prefix) / "deepspeed/ops/csrc/adam/multi_tensor_apply.cuh"
    header.write_text(header.read_text().replace("int sizes[", "int64_t sizes["))  # This is the mend.
    run(prefix / "bin/python", "-c", STOCK, variables=variables)
    ours = kernels(next(tmp_path.glob("store/**/fused_adam.so")))
    assert ours == kernels(tmp_path / "jit/fused_adam/multi_tensor_adam.cuda.o")
    assert len(ours) >= 4
    print(f"\n{len(ours)} kernels, {sum(map(len, ours)) // 2} instructions, all equal")


def test_an_a100_keeps_bf16_beside_older_archs(own_wheel, tmp_path):
    prefix = lab.install(lab.clone(lab.environment("cu124"), tmp_path / "env"), own_wheel)
    dsprebuild("build", "--python", prefix, "--ops", "transformer_inference", *ARCHS)
    program = "from deepspeed.ops.op_builder import InferenceBuilder as B; print(hasattr(B().load(), 'softmax_bf16'))"
    for gpu, has_bf16 in [(80, True), (70, False)]:
        variables = {"DS_ACCELERATOR": "cuda", **driver.gpus(tmp_path, gpu)}
        assert run(prefix / "bin/python", "-c", BUILDERS_ONLY + program, variables=variables).stdout == f"{has_bf16}\n"
