import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.utils import parse_wheel_filename

from dsprebuild.errors import CorruptError, NewerFormatError
from dsprebuild.formats import v1
from dsprebuild.model import document
from dsprebuild.model.manifest import Artifact
from support.artifacts import make_artifact

ARTIFACT = make_artifact(arch="7.5;9.0a+PTX", cpu=3, symbols={"GLIBC": (2, 17)}, libraries=("libc10.so",))


def filename(artifact):
    return v1.wheel_filename(artifact.signed, artifact.id)


def load(fields):
    with document.reading(json.dumps(fields).encode(), "manifest.json") as parsed:
        return Artifact.parse(parsed)


def changed(path, value):
    fields = parent = json.loads(ARTIFACT.dump())
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return fields


def paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, child in children for path in [(*prefix, key), *paths(child, (*prefix, key))]]


def test_a_manifest_reads_back():
    assert load(json.loads(ARTIFACT.dump())) == ARTIFACT


def test_a_field_that_a_later_release_adds_is_kept_and_changes_the_id():
    later = load(changed(("manifest", "licence"), "Apache-2.0"))
    assert later.manifest == ARTIFACT.manifest
    assert later.id != ARTIFACT.id
    assert b"licence" in later.dump()


def test_a_newer_format_says_to_upgrade():
    with pytest.raises(NewerFormatError, match="Upgrade dsprebuild"):
        load(changed(("format",), 2))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("identity", "op"), "../op"),
        (("identity", "inputs"), {"../../etc/passwd": "0"}),
        (("identity", "inputs"), {"/dev/zero": "0"}),
        (("identity", "inputs"), {}),
        (("files", "../x.so"), {"sha256": "0" * 64, "size": 1}),
        (("files", "fused_adam.so", "size"), 2**40),
        (("requirements", "libraries"), ["/tmp/libevil.so"]),
        (("provenance", "compiler"), "\x1b[2J"),
    ],
)
def test_a_manifest_cannot_point_outside_or_carry_control_characters(path, value):
    with pytest.raises(CorruptError):
        load(changed(("manifest", *path), value))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)


@given(st.sampled_from(paths(json.loads(ARTIFACT.dump()))), JSON)
def test_any_damage_is_an_error_of_ours_or_leaves_a_usable_artifact(path, value):
    try:
        artifact = load(changed(path, value))
    except (CorruptError, NewerFormatError):
        return
    assert artifact.id in str(artifact)
    with suppress(CorruptError), document.reading(b'{"format": 1}', "record.json"):  # as a record's parser asks
        assert artifact.id in v1.wheel_filename(artifact.signed, artifact.id)


def test_deep_nesting_is_corruption():
    with pytest.raises(CorruptError), document.reading(b"[" * 10**6, "index.json"):
        pass


@pytest.mark.parametrize(
    ("symbols", "tag"),
    [
        ({"GLIBC": (2, 14), "GLIBCXX": (3, 4, 18)}, "manylinux_2_17_x86_64"),
        ({"GLIBC": (2, 14), "GLIBCXX": (3, 4, 22)}, "manylinux_2_24_x86_64"),
        ({"GLIBC": (2, 28)}, "manylinux_2_28_x86_64"),
        ({"GLIBC": (2, 14), "GLIBCXX": (3, 4, 30)}, "manylinux_2_35_x86_64"),
        ({"GLIBC": (2, 99)}, "linux_x86_64"),
    ],
)
def test_the_platform_tag_follows_the_symbols(symbols, tag):
    _, version, _, tags = parse_wheel_filename(filename(make_artifact(symbols=symbols)))
    assert [str(each) for each in tags] == [f"cp311-cp311-{tag}"]
    assert version.local


def test_hardware_variants_have_names_of_their_own_and_a_rebuild_keeps_its_name():
    variants = [make_artifact(cpu=3), make_artifact(cpu=4), make_artifact(arch="8.0"), make_artifact(arch="8.0+PTX")]
    assert len({v1.project_name(each.signed) for each in variants}) == 4
    assert v1.project_name(make_artifact(cpu=3, generation=1).signed) == v1.project_name(variants[0].signed)


@pytest.mark.parametrize(
    ("name", "value"),
    [("cpu_features", ["amx"]), ("cpu_features", None), ("cpu_level", "x86-64-v5"), ("ptx", ["10.0z"])],
)
def test_a_requirement_of_a_later_release_is_kept_as_unknown(name, value):
    fields = changed(("manifest", "requirements", name), value)
    needs = load(fields).manifest.requirements
    assert needs.unknown == {name: value}
    assert needs.to_json() == fields["manifest"]["requirements"]


def test_stored_names_do_not_follow_the_wording_of_messages(monkeypatch):
    before = v1.wheel_filename(ARTIFACT.signed, ARTIFACT.id)
    monkeypatch.setattr("dsprebuild.model.manifest.describe_hardware", lambda *_: "reworded")
    assert "reworded" in ARTIFACT.manifest.requirements.hardware
    assert filename(Artifact.of(ARTIFACT.manifest)) == before
