"""Where installing DeepSpeed is what failed, `doctor` prints a line that installs it."""

import json
import os
import sys
from pathlib import Path

import pytest

import lab
from support.processes import dsprebuild, run

LOGS = {
    "pip": "Using cached deepspeed-0.20.3.tar.gz\nERROR: Failed building wheel for deepspeed",
    "uv": "Failed to build `deepspeed==0.20.3`",
}


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=pytest.mark.matrix)])
def test_the_line_installs_into_the_named_environment_whichever_is_active(cpu_base, tmp_path, installer):
    prefix = lab.clone(cpu_base, tmp_path / "my env", without=["deepspeed"])
    lab.uv("venv", "--python", sys.executable, active := tmp_path / "active")
    log = f"{LOGS[installer]}\nMissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)"
    line = json.loads(dsprebuild("doctor", "--log", "-", "--python", prefix, "--json", input=log).stdout)["install"]
    path = f"{active}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "VIRTUAL_ENV": active, "DS_BUILD_OPS": 1, "UV_SYSTEM_CERTS": 1, "PIP_NO_COMPILE": 0}
    assert str(prefix) in line
    run("sh", "-c", line, variables=variables, cwd=tmp_path)
    assert (lab.site_packages(prefix) / "deepspeed-0.20.3.dist-info").is_dir()
    assert not list(lab.site_packages(active).glob("deepspeed*"))
