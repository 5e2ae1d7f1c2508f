import shutil

import pytest

from released.site import STORED, Site, age
from released.stand_in import add_builders


@pytest.fixture(params=["0.1.0", "0.2.0"])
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
    site.variables["DSPREBUILD_TRUSTED_KEYS"] = site.folder / "keys/site.pub"
    return site
