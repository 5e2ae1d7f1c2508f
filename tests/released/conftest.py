import pytest

from released.site import Site


@pytest.fixture
def site(own_packages, tmp_path):
    return Site(own_packages, tmp_path / "site")
