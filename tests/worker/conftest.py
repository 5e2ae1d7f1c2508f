import pytest

from dsprebuild.misses import reporting
from dsprebuild.worker import environments, worker
from support.workers import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setattr(worker, "run_jobs", site.run_jobs)
    monkeypatch.setattr(environments, "find_environment", lambda *_: site.environment)
    monkeypatch.setattr(reporting, "_LIMIT_SECONDS", 120)
    return site
