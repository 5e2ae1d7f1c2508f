"""What users write after --package, and which build each spec gets."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.errors import UsageError
from dsprebuild.model.package import Spec
from dsprebuild.model.request import BuildRequest, combine
from dsprebuild.model.wheel import Record
from dsprebuild.resolver.packages import digest_of, find_package, next_generation
from dsprebuild.resolver.resolver import open_resolver
from support import artifacts, packages
from support.artifacts import STACK

GIT = "git+https://git.example/attention@v2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Flash_Attn == 2.8.3\r\n", Spec("flash-attn==2.8.3")),
        ("mamba-ssm[dev]>=2,<3", Spec("mamba-ssm<3,>=2")),
        ("B='x y' A=1 apex", Spec("apex", (("A", "1"), ("B", "x y")))),
        ('A="" ./a b', Spec("/srv/a b", (("A", ""),))),
        ("Pack-1.0.TAR.GZ", Spec("/srv/Pack-1.0.TAR.GZ")),
        (f"flash-attn @ {GIT}", Spec(GIT)),
        ("apex @ file:///srv/my%20apex/", Spec("/srv/my apex")),
    ],
)
def test_a_spec_is_read(text, expected):
    assert Spec.parse(text, folder=Path("/srv")) == expected


@pytest.mark.parametrize("text", ["", "A=1", "flash-attn=2", "a; os_name == 'nt'", "a\nb", "--pre", "a" * 2001])
def test_what_is_no_spec_is_refused(text):
    with pytest.raises(UsageError):
        Spec.parse(text)


@pytest.mark.parametrize("text", ["hg+https://me:secret@hg.example/a", "a @ ftp://me:secret@files.example/a.zip"])
def test_an_address_of_another_kind_is_refused_without_its_password(text):
    with pytest.raises(UsageError) as error:
        Spec.parse(text)
    assert "secret" not in str(error.value)


def test_a_spec_shows_no_password():
    assert str(Spec.parse("git+ssh://git:secret@git.example:22/a@v1")) == "git+ssh://git@git.example:22/a@v1"
    assert str(Spec.parse("git+https://me:secret@git.example/a@main")) == "git+https://git.example/a@main"
    assert (
        str(Spec.parse("https://files.example/a.zip?token=secret#sha256=0")) == "https://files.example/a.zip#sha256=0"
    )


@given(st.dictionaries(st.from_regex(r"[A-Z_]{1,4}", fullmatch=True), st.text(" ='\"\\$a;", max_size=6), max_size=3))
@example({"A": "it's"})
def test_variables_survive_being_printed(variables):
    spec = Spec("apex==1", tuple(sorted(variables.items())))
    assert Spec.parse(str(spec)) == spec


def test_a_folders_digest_ignores_what_builds_and_editors_leave(tmp_path):
    before = digest_of(source := packages.toy(tmp_path))
    for name in (".git/HEAD", "build/lib.linux/a.so", "toy.egg-info/A", "csrc/__pycache__/a.pyc", "env/pyvenv.cfg"):
        (source / name).parent.mkdir(parents=True)
        (source / name).touch()
    assert digest_of(source) == before
    (source / "build/generate.py").touch()
    assert digest_of(source) != before


@pytest.mark.parametrize(
    ("spec", "arch", "expected"),
    [
        ("flash-attn", "8.0", "wide"),
        ("flash-attn", "7.5;9.0", "wide"),  # It runs on no GPU below 8.0.
        ("flash-attn", "12.0", "fork"),
        ("flash-attn", "7.5", None),
        ("flash-attn<2.8", "8.0", "old"),
        ("flash-attn==2.8.3", "8.6", None),  # The code would run, but setup.py has not seen that GPU.
        ("flash-attn==2.8.3", "8.0+PTX", None),
        ("flash-attn==2.9", "12.0", None),
        ("A=1 flash-attn", "8.0", "steered"),
        ("A=2 flash-attn", "8.0", None),
        (GIT, "12.0", "fork"),
        ("flash-attn==3", "8.0", None),
        ("mamba-ssm", "8.0", None),
    ],
)
def test_each_spec_gets_its_own_build(spec, arch, expected, tmp_path):
    cache, dist = artifacts.open_cache(tmp_path / "cache"), tmp_path / "dist"
    builds = {
        "old": packages.publish(cache, dist, version="2.7.4"),
        "narrow": packages.publish(cache, dist),
        "wide": packages.publish(cache, dist, arch="8.0;9.0"),
        "steered": packages.publish(cache, dist, "A=1 flash-attn"),
        "fork": packages.publish(cache, dist, GIT, "2.9", arch="8.0;12.0"),
        "other torch": packages.publish(cache, dist, version="3", stack=STACK._replace(torch="2.6.0")),
    }
    settings = artifacts.settings(cache=cache, store=tmp_path / "store")
    resolver = open_resolver(artifacts.stand_in_environment(tmp_path), settings)
    request = BuildRequest(targets=combine((3,), parse_archs(arch)), accelerator="cuda")
    found = find_package(resolver, Spec.parse(spec), request)
    assert (found if isinstance(found, Record) else None) == builds.get(expected)


@pytest.mark.parametrize("spec", ["flash-attn", "/only/on/the/builder"])
def test_of_one_release_the_source_that_was_built_last_is_taken(spec, tmp_path):
    cache, dist = artifacts.open_cache(tmp_path / "cache"), tmp_path / "dist"
    packages.publish(cache, dist, "/only/on/the/builder", arch="8.0;9.0")
    edited = packages.publish(cache, dist, "/only/on/the/builder", edit=1)
    settings = artifacts.settings(cache=cache, store=tmp_path / "store")
    resolver = open_resolver(artifacts.stand_in_environment(tmp_path), settings)
    request = BuildRequest(targets=combine((3,), parse_archs("8.0")), accelerator="cuda")
    assert (find_package(resolver, Spec.parse(spec), request), next_generation(resolver, "flash-attn")) == (edited, 2)
