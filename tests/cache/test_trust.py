"""Signatures, keys, and wheels that lie."""

import os
import stat
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsprebuild.cache.contents import check_wheel, unpack
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError, UntrustedError, UsageError
from dsprebuild.formats import v1
from dsprebuild.misses.explain import explain
from dsprebuild.model import trust
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.selection import Obstacle, OpRequest
from dsprebuild.settings.keys import read_signing_key, read_trusted_keys
from support.artifacts import make_artifact, make_wheel
from support.misses import obstacles

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def site(make_key):
    return make_key("site")


@pytest.fixture(params=["the cache", "pip"])
def deliver(request, cache, tmp_path):
    def through(artifact, binary=b"binary", extra=None):
        record, file = make_wheel(tmp_path / "made", artifact, binary, extra)
        if request.param == "the cache":
            Publisher(cache).prepare()
            Publisher(cache).publish(record, file)
        else:  # test_installing.py has the real pip
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(tmp_path / "env/site-packages")

    return through


def with_signatures_of(signed, artifact):
    return Artifact.parse({"manifest": artifact.signed, "signatures": signed.signatures})


def test_a_signed_artifact_is_taken(deliver, site, cache, resolver_from):
    deliver(artifact := make_artifact(key=site.private))
    assert resolver_from(cache, trusted_keys=site.public_file).obtain(REQUEST).artifact == artifact


@pytest.mark.parametrize(
    ("forgery", "words"),
    [
        ("unsigned", "not signed"),
        ("another key", "not trusted"),
        ("another binary", "changed after"),
        ("another GPU", "changed after"),
        ("another op", "changed after"),
    ],
)
def test_a_forgery_is_refused(forgery, words, deliver, site, make_key, cache, resolver_from, tmp_path):
    artifact = make_artifact(arch="8.0")
    forgeries = {
        "unsigned": artifact,
        "another key": trust.sign(artifact, make_key("stranger").private),
        "another binary": with_signatures_of(make_artifact(arch="8.0", binary=b"good", key=site.private), artifact),
        "another GPU": with_signatures_of(make_artifact(arch="7.0", key=site.private), artifact),
        "another op": with_signatures_of(make_artifact("cpu_adam", arch="8.0", key=site.private), artifact),
    }
    deliver(forgeries[forgery])
    node = resolver_from(cache, trusted_keys=site.public_file)
    miss = node.obtain(REQUEST)
    assert set(obstacles(miss)) == {Obstacle.TRUST} and words in miss.rejections[0].reason
    assert isinstance(explain(node, miss).error(), UntrustedError)
    assert not list((tmp_path / "store").rglob("*.so"))


def test_another_binary_under_a_true_manifest_is_refused(deliver, site, cache, resolver_from, tmp_path):
    deliver(make_artifact(key=site.private), b"BINARY")
    with pytest.raises(CorruptError, match="manifest says"):
        resolver_from(cache, trusted_keys=site.public_file).obtain(REQUEST)
    assert not list((tmp_path / "store").rglob("*.so"))


def test_keys_rotate(cache, publish, make_key, resolver_from):
    old, new = make_key("old"), make_key("new")
    first = publish(cache, key=old.private)
    both = f"{old.public_file},{new.public_file}"
    assert resolver_from(cache, trusted_keys=both).obtain(REQUEST).artifact == first.artifact
    miss = resolver_from(cache, trusted_keys=new.public_file).obtain(REQUEST)  # although the store holds it
    assert set(obstacles(miss)) == {Obstacle.TRUST}
    second = publish(cache, key=new.private)
    assert resolver_from(cache, trusted_keys=new.public_file).obtain(REQUEST).artifact == second.artifact


def test_a_node_unpacks_only_what_the_manifest_names(tmp_path):
    artifact = make_artifact()
    strays = [
        "../escaped",
        f"{tmp_path}/absolute",
        f"{v1.folder_in_wheel(artifact.op, artifact.id)}/../up",
        "startup.pth",
    ]
    _, wheel = make_wheel(tmp_path / "made", artifact, extra=dict.fromkeys(strays, b"x"))
    (folder := tmp_path / "store/op").mkdir(parents=True)
    unpack(wheel, artifact, folder)
    files = {file for file in tmp_path.rglob("*") if file.is_file()}
    assert files == {wheel, folder / "fused_adam.so", folder / "manifest.json"}


def test_a_bomb_is_not_unpacked(tmp_path):
    _, wheel = make_wheel(tmp_path / "made", make_artifact(), bytes(20 * 2**20))
    with pytest.raises(CorruptError, match="wrong size"):
        unpack(wheel, make_artifact(), tmp_path)
    assert not list(tmp_path.glob("*.so"))


@pytest.mark.parametrize(
    ("member", "data", "words"),
    [
        ("startup.pth", b"import os", "also holds 'startup.pth'"),
        ("INFO/entry_points.txt", b"", "also holds"),
        ("INFO/METADATA", b"Name: x\nrequires-dist: torch==1.0\n", "requires other packages"),
    ],
)
def test_verify_and_copy_refuse_what_pip_would_install_unsigned(member, data, words, cache, command, tmp_path):
    info = "-".join(make_wheel(tmp_path, make_artifact())[1].name.split("-")[:2]) + ".dist-info"
    Publisher(cache).prepare()
    Publisher(cache).publish(*make_wheel(tmp_path, make_artifact(), extra={member.replace("INFO", info): data}))
    assert words in command("verify", status=1).stdout
    assert words in command("copy", cache, tmp_path / "copy", status=1).stderr
    assert not (tmp_path / "copy/wheels").exists()


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(-700, 300), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_wheel_is_only_ever_corrupt(tmp_path, changes):
    artifact = make_artifact()
    record, wheel = make_wheel(tmp_path, artifact)
    data = bytearray(wheel.read_bytes())
    for offset, byte in changes:
        data[offset] = byte
    wheel.write_bytes(data)
    try:
        check_wheel(wheel, record)
    except CorruptError:
        return
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read(f"{v1.folder_in_wheel(artifact.op, artifact.id)}/fused_adam.so") == b"binary"


def test_keygen(command, tmp_path):
    path = tmp_path / "my keys/site"
    made = command("keygen", path, "--json").json
    [public] = read_trusted_keys([path.with_suffix(".pub")])
    assert made["key_id"] == trust.key_id(public)
    assert trust.distrust(make_artifact(key=read_signing_key(path)), [public]) is None
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600

    before = path.read_bytes()
    assert "never overwritten" in command("keygen", path, status=2).stderr
    assert path.read_bytes() == before

    printed = command("keygen", other := tmp_path / "my keys/other").stdout
    assert f"DSPREBUILD_SIGNING_KEY='{other}'" in printed
    assert other.read_text().split()[1] not in printed


def test_mixing_up_the_two_files_shows_no_key(site, tmp_path):
    with pytest.raises(UsageError, match=r"takes the \.pub files") as raised:
        read_trusted_keys([tmp_path / "site"])
    assert (tmp_path / "site").read_text().split()[1] not in str(raised.value)
    with pytest.raises(UsageError, match=r"without \.pub"):
        read_signing_key(tmp_path / "site.pub")
