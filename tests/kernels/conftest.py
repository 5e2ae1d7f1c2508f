import pytest

import lab
from support.kernels import Cluster, with_triton


@pytest.fixture(scope="session")
def triton_env(once_a_run, own_wheel):
    """`triton_env(release)` is an environment with that Triton and dsprebuild. Don't change it."""
    return lambda release: once_a_run(
        f"triton-{release}", lambda prefix: lab.install(with_triton(release, prefix), own_wheel)
    )


@pytest.fixture
def cluster(triton_env, request, tmp_path):
    """Its Triton is 3.1, unless the test names another."""
    return Cluster(triton_env(getattr(request, "param", "3.1")), tmp_path)
