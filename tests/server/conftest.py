"""One server for each test file, since starting it takes longer than all the file's requests."""

import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
import requests

from dsprebuild.cache.publisher import Publisher
from support.artifacts import open_cache
from support.server import Server, running_server

TOKEN = "publish-secret"


class Site(NamedTuple):
    """A server that takes uploads of up to 1 MB, with the directory behind it."""

    server: Server
    root: Path
    token: str = TOKEN

    @property
    def url(self):
        return self.server.url

    @property
    def cache(self):
        return open_cache(self.url, token=TOKEN)

    def get(self, path, **headers):
        return requests.get(f"{self.url}/{path}", headers=_named(headers), timeout=60)

    def put(self, path, data, **headers):
        """As the client would, but for `headers`. One that is None is left out."""
        usual = {"authorization": f"Bearer {TOKEN}", "if_none_match": "*"}
        if isinstance(data, bytes):
            usual["x_content_sha256"] = hashlib.sha256(data).hexdigest()
        request = requests.Request("PUT", self.url, _named(usual | headers), data=data).prepare()
        request.url += path  # as it is, with any `..`
        with requests.Session() as session:
            return session.send(request, timeout=60)

    def files(self):
        """All that lies in the cache, or beside it."""
        return {file: file.read_bytes() for file in self.root.parent.rglob("*") if file.is_file()}

    def metric(self, name):
        lines = self.get("metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def _named(headers):
    return {name.replace("_", "-"): value for name, value in headers.items() if value is not None}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site") / "cache"
    with running_server(root, "--max-upload", 1, variables={"DSPREBUILD_TOKEN": TOKEN}) as server:
        site = Site(server, root)
        Publisher(site.cache).prepare()
        yield site
        assert TOKEN not in server.log.read_text()


@pytest.fixture
def hook_wheel(tmp_path):
    """An empty wheel with dsprebuild's name."""
    file = tmp_path / "dsprebuild-0.1.0+h0123-py3-none-any.whl"
    members = {
        "METADATA": "Metadata-Version: 2.1\nName: dsprebuild\nVersion: 0.1.0+h0123\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(f"dsprebuild-0.1.0+h0123.dist-info/{name}"), text)
    return file
