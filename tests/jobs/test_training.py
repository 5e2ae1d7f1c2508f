"""Real jobs in the cpu environment."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import lab
from support.processes import TRAIN, dsprebuild, free_port, losses, run, start, torchrun, without_toolchain


@pytest.fixture(scope="module")
def torchs_losses(cpu_base):
    """Compiling DeepSpeed's stock JIT ops takes minutes, so tests/matrix compares with those."""
    return losses(run(cpu_base / "bin/python", Path(__file__).with_name("reference.py")).stdout)


def test_torchrun_trains_with_no_compiler_as_plain_torch_does(cpu_env, cpu_cache, torchs_losses, tmp_path):
    job = run(*without_toolchain(cpu_env), *torchrun(cpu_env), variables={"DSPREBUILD_CACHE": cpu_cache})
    assert losses(job.stdout) == pytest.approx(torchs_losses, rel=1e-5)
    assert torchs_losses[-1] < torchs_losses[0] * 0.7
    assert "dsprebuild:" not in job.stderr
    assert not (tmp_path / "jit").exists()


@pytest.mark.matrix
def test_the_deepspeed_launcher_needs_only_the_file_and_ignores_a_stale_lock(
    cpu_env, cpu_cache, torchs_losses, tmp_path
):
    prefix = lab.clone(cpu_env, tmp_path / "env")
    run(prefix / "bin/dsprebuild", "init", "--cache", cpu_cache, "--store", tmp_path / "store")
    for op in ("cpu_adam", "deepspeed_shm_comm"):
        (tmp_path / "jit" / op).mkdir(parents=True)
        (tmp_path / "jit" / op / "lock").touch()
    launcher = [prefix / "bin/deepspeed", "--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    unset = {name: None for name in os.environ if name.startswith("DSPREBUILD_")}
    job = run(*without_toolchain(prefix), *launcher, TRAIN, variables=unset)
    assert losses(job.stdout) == pytest.approx(torchs_losses, rel=1e-5)
    assert {file.name for file in tmp_path.glob("jit/*/*")} == {"lock"}


@pytest.mark.parametrize("only", [" --ops cpu_adam,deepspeed_shm_comm", pytest.param("", marks=pytest.mark.matrix)])
def test_all_ranks_give_one_miss_whose_command_cures_it(cpu_env, tmp_path, only):
    """As it is printed, the command builds the whole training set, which takes minutes."""
    cpu_env = lab.clone(cpu_env, tmp_path / "env")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "WORLD_SIZE": 4,
        "LOCAL_SIZE": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    ranks = [
        start(cpu_env / "bin/python", TRAIN, variables=variables | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in range(4)
    ]
    logs = [rank.communicate()[1] for rank in ranks]
    errors = {re.sub(r"\[rank\d\]: ", "", log[log.index("dsprebuild.errors.MissError") :]) for log in logs}
    assert [rank.returncode for rank in ranks] == [1] * 4
    [message] = {"\n".join(error.splitlines()[:6]) for error in errors}
    assert "deepspeed_shm_comm" in message.splitlines()[0]
    assert "deepspeed_shm_comm" in dsprebuild("doctor", "--log", "-", input=logs[0], status=None).stdout

    [command] = [line for line in message.splitlines() if " fix --missed " in line]
    run("sh", "-c", command + only, input="y\n", variables=variables)
    assert losses(run(*without_toolchain(cpu_env), *torchrun(cpu_env)).stdout)


@pytest.mark.matrix
def test_a_hugging_face_trainer_runs_unchanged_with_the_ops_of_its_configuration(own_wheel, cpu_cache, tmp_path):
    base = lab.extended("cpu", "transformers", "transformers", "accelerate")
    prefix = lab.install(lab.clone(base, tmp_path / "env"), own_wheel)
    here = Path(__file__).parent
    shutil.copy(here / "trainer_config.json", tmp_path)
    level = next(cpu_cache.glob("wheels/*/dsprebuild_cpu_adam_*.whl")).name.split("_")[3]
    built = dsprebuild(
        "build", "--python", prefix, "--from-config", "trainer_config.json", "--cpu", level, cwd=tmp_path
    )
    assert re.findall(r"(?m)^  (\w+)", built.stdout) == ["cpu_adam", "deepspeed_shm_comm"]
    variables = {"DSPREBUILD_LOG": "info", "HF_HUB_OFFLINE": 1}
    job = run(
        *without_toolchain(prefix), *torchrun(prefix, 1, script=here / "trainer.py"), variables=variables, cwd=tmp_path
    )
    assert "dsprebuild: loaded cpu_adam" in job.stderr
    assert losses(job.stdout)[-1] < losses(job.stdout)[0]
