"""Which GPUs a process finds, and which of them are built for. The driver is a stand-in."""

import json
import sys

import pytest

from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.accelerators.cuda.devices import Gpus
from dsprebuild.builder import targets
from support import driver
from support.artifacts import STACK, stand_in_environment
from support.driver import CUDA, NVML
from support.processes import run

FINDS = """
import ctypes, json, sys
from dsprebuild.errors import DsprebuildError
from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.devices import find_gpus
children = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and children.append(1))
try:
    archs = format_archs(find_gpus().archs)
except DsprebuildError:
    archs = "refused"
print(json.dumps([archs, len(children), ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "started").value]))
"""


@pytest.mark.parametrize(
    ("libraries", "gpus", "variables", "archs", "children"),
    [
        ((NVML, CUDA), (75, 90), {}, "7.5;9.0", 0),
        ((NVML, CUDA), (), {}, "", 0),
        ((CUDA,), (75, 90), {}, "7.5;9.0", 1),
        ((CUDA,), (75, 90), {"CUDA_VISIBLE_DEVICES": "GPU-11111111-1111"}, "9.0", 1),
        ((CUDA,), (), {}, "", 1),
        ((CUDA,), (-1,), {}, "refused", 1),
        ((NVML, CUDA), (90,), {"TEST_NVML_STATUS": 18}, "9.0", 1),
    ],
)
def test_cuda_is_asked_in_a_child_only_where_nvml_cannot_tell(tmp_path, libraries, gpus, variables, archs, children):
    node = driver.gpus(tmp_path, *gpus, libraries=libraries) | variables
    assert json.loads(run(sys.executable, "-c", FINDS, variables=node).stdout) == [archs, children, 0]


@pytest.mark.parametrize(
    ("listed", "visible", "built"),
    [
        ("7.0;8.0", "9.0", {"7.0", "8.0", "9.0"}),
        ("", "7.5;9.0", {"7.5", "9.0", "7.5;9.0"}),
        ("7.0;7.5;8.0", "7.5;8.6", {"7.0", "7.5", "8.0", "7.5;8.0"}),
        ("9.0a", "9.0", {"9.0a"}),
        ("8.0", "12.0", {"8.0"}),
    ],
)
def test_the_default_archs_are_the_lists_and_the_visible_gpus(tmp_path, monkeypatch, listed, visible, built):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(targets, "find_gpus", lambda: Gpus(parse_archs(visible)))
    chosen = targets.choose_targets(stand_in_environment(tmp_path), "cuda", (3,), (), mixed=False)
    assert {format_archs(target.gpus) for target in chosen} == built


@pytest.mark.parametrize(("cuda", "built"), [("12.8", "10.0;12.0+PTX"), ("13.0", "10.0;10.3;12.0;12.1+PTX")])
def test_a_generation_is_built_as_far_as_torchs_cuda_knows_it(tmp_path, cuda, built):
    environment = stand_in_environment(tmp_path, STACK._replace(cuda=cuda))
    chosen = targets.choose_targets(environment, "cuda", (3,), parse_archs("Blackwell"), mixed=False)
    assert format_archs(arch for target in chosen for arch in target.gpus) == built
