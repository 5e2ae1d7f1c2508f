import shutil

import pytest

import lab
from released.site import STORED, Site, age
from released.stand_in import SOURCE_TEXT, add_builders

# 0.2.0's unmended ops were built from these files.
_SOURCES = (
    "adagrad/cpu_adagrad.cpp",
    "cpu/adam/fused_adam.cpp",
    "includes/cpu_adagrad.h",
    "includes/cpu_lion.h",
    "lion/cpu_lion.cpp",
    "lion/cpu_lion_impl.cpp",
)


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def release(request):
    return request.param


@pytest.fixture
def site(release, own_packages, tmp_path):
    """The release's `deployment/`, two days after it was written, with today's code in its environment `env`."""
    site = Site(own_packages, tmp_path / "site")
    shutil.rmtree(site.cache)
    site.restore(STORED / release / "deployment")
    age(site.folder)
    add_builders(site.environment, cpu_adagrad="CPUAdagradBuilder", cpu_lion="CPULionBuilder")
    for name in _SOURCES:
        site.write(lab.site_packages(site.environment) / "deepspeed/ops/csrc" / name, SOURCE_TEXT)
    site.variables["DSPREBUILD_TRUSTED_KEYS"] = site.folder / "keys/site.pub"
    return site
