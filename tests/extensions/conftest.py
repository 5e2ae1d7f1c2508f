import pytest

import lab


@pytest.fixture
def torch_env(tmp_path, cpu_env):
    """Makes a cpu environment with dsprebuild and without DeepSpeed, under the given name."""
    return lambda name="env": lab.clone(cpu_env, tmp_path / name, without=["deepspeed"])


@pytest.fixture
def env_from(tmp_path, own_wheel):
    """Makes a copy of an environment of the lab, with dsprebuild, under the given name."""
    return lambda base, name, **options: lab.install(lab.clone(base, tmp_path / name, **options), own_wheel)
