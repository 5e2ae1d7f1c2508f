"""The homes of a cache, and a node that takes ops from them."""

import io
import json
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import lru_cache
from typing import NamedTuple

import botocore.session
import pytest

from dsprebuild.cli import dsprebuild
from dsprebuild.errors import DsprebuildError
from dsprebuild.node.facts import Description, Node
from dsprebuild.resolver.resolver import Resolver
from dsprebuild.settings.keys import generate_keys, read_signing_key, read_trusted_keys
from support import artifacts
from support.minio import minio
from support.server import serving

TOKEN = "a-token-that-may-publish"


@pytest.fixture(scope="package", autouse=True)
def one_model_of_s3():
    """Each of boto3's sessions would parse the description of the service again, which takes most of a test's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", lru_cache(botocore.session.create_loader))
        yield


@pytest.fixture(scope="package")
def minio_server(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3(minio_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_server.endpoint)
    return minio_server


@pytest.fixture
def make_cache(request, tmp_path, monkeypatch):
    """Gives the location of a new, empty "directory", "s3" or "server". A server's files are in `tmp_path/name`."""

    def make(kind, name="home"):
        if kind == "s3":
            return request.getfixturevalue("s3").bucket() + "/team/ops"
        if kind == "server":
            monkeypatch.setenv("DSPREBUILD_TOKEN", TOKEN)
            (tmp_path / name).mkdir()
            return servers.enter_context(serving(tmp_path / name))
        return str(tmp_path / name)

    with ExitStack() as servers:
        yield make


@pytest.fixture(params=["directory", "s3", "server"])
def any_cache(request, make_cache):
    return artifacts.open_cache(make_cache(request.param), token=TOKEN)


@pytest.fixture(params=["directory", "s3"])
def listable_cache(request, make_cache):
    return artifacts.open_cache(make_cache(request.param))


@pytest.fixture
def cache(tmp_path):
    """The one that commands use unless told otherwise."""
    return artifacts.open_cache(tmp_path / "cache")


@pytest.fixture
def publish(tmp_path):
    return lambda cache, *op, **traits: artifacts.publish(cache, tmp_path / "made", *op, **traits)


@pytest.fixture
def resolver_from(tmp_path):
    """A node with one A100, whose store is `tmp_path/store`."""
    environment = artifacts.stand_in_environment(tmp_path / "env")

    def make(location, **flags):
        settings = artifacts.settings(cache=location, store=tmp_path / "store", site_store=tmp_path / "none", **flags)
        node = Node(environment, read_trusted_keys(settings.trusted_keys), Description(artifacts.parse_archs("8.0")))
        return Resolver(settings, node)

    return make


class Key(NamedTuple):
    private: bytes
    public_file: str


@pytest.fixture
def make_key(tmp_path):
    def make(name):
        generate_keys(tmp_path / name)
        return Key(read_signing_key(tmp_path / name), f"{tmp_path / name}.pub")

    return make


class Output(NamedTuple):
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def command():
    """Runs a command in this process, which is far quicker than starting one."""

    def run(*arguments, status=0):
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            try:
                dsprebuild.main([str(word) for word in arguments])
            except SystemExit as end:
                found = int(end.code)
            except DsprebuildError as error:
                found = error.exit_status
                stderr.write(str(error))
        assert found == status, stdout.getvalue() + stderr.getvalue()
        return Output(stdout.getvalue(), stderr.getvalue())

    return run
