"""A package's whole wheel goes through a cache's commands as an op's wheel does."""

import sys
import zipfile

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.contents import check_wheel
from dsprebuild.cache.pins import stack_index_url
from dsprebuild.cache.vouching import downloaded
from dsprebuild.errors import CorruptError
from support import packages
from support.artifacts import STACK, listed_in, open_cache
from support.processes import run

NEWER = STACK._replace(torch="2.6.0+cu124")


def test_a_package_is_listed_signed_copied_revoked_and_collected(any_cache, command, make_key, tmp_path):
    record, kept = (packages.publish(any_cache, tmp_path / "dist", stack=each) for each in (STACK, NEWER))
    assert set(map(str, any_cache.stacks())) == {record.artifact.stack.key, kept.artifact.stack.key}
    secret = make_key("site").public_file.removesuffix(".pub")
    signed = command("sign", "--cache", any_cache, "--signing-key", secret, record.artifact.id, "--json").json
    [twin] = [each for each in listed_in(any_cache) if each.artifact.id == signed["signed"][0]["id"]]
    with downloaded(any_cache, twin.wheel) as file:
        check_wheel(file, twin)
    assert command("verify", "--cache", any_cache, "--json").json["artifacts"] == 3

    copy = open_cache(tmp_path / "copy")
    assert len(command("copy", any_cache, copy, "--ops", "package_flash_attn", "--json").json["copied"]) == 3
    command("revoke", record.artifact.id, "--cache", any_cache)
    assert listed_in(any_cache) == [kept]
    command("verify", "--cache", any_cache)

    command("gc", "--cache", copy, "--older-than", "0s", "--delete")
    assert listed_in(copy) == list(copy.storage.paths(layout.PAGES)) == []
    command("verify", "--cache", copy)


def test_a_lost_page_is_written_again(command, tmp_path):
    record = packages.publish(cache := open_cache(tmp_path / "cache"), tmp_path / "dist")
    page = tmp_path / "cache" / layout.page(layout.page_of(record.wheel.filename))
    before = page.read_bytes()
    page.unlink()
    command("verify", "--cache", cache, status=1)
    command("verify", "--cache", cache, "--repair")
    assert page.read_bytes() == before


@pytest.mark.parametrize("kind", ["directory", "server"])
def test_a_stacks_index_offers_its_widest_wheel_and_none_for_another_torch(kind, make_cache, tmp_path):
    cache, dist = open_cache(make_cache(kind), token="a-token-that-may-publish"), tmp_path / "dist"
    stack = STACK._replace(python=f"cp3{sys.version_info.minor}")
    record, *_ = (packages.publish(cache, dist, arch=arch, stack=stack) for arch in ("9.0", "8.0;9.0", "8.0"))
    packages.publish(cache, dist, version="3", stack=stack._replace(torch=NEWER.torch))
    index = ["--index-url", stack_index_url(cache.storage.url, record.wheel), "--no-cache"]
    run(
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        tmp_path / "site",
        *index,
        "flash-attn",
    )
    assert (tmp_path / "site/flash_attn/__init__.py").read_text() == "TORCH, ARCH = '2.5.1+cu124', '8.0;9.0'\n"


@pytest.mark.parametrize(
    "edit",
    [
        lambda name, data, mode: [(name, data + b"#" if name.endswith(".py") else data, mode)],
        lambda name, data, mode: [(name, data + b"Requires-Dist: a\n" if name.endswith("METADATA") else data, mode)],
        lambda name, data, mode: [(name, data, mode), *([("a.pth", b"", mode)] if name.endswith(".py") else [])],
        lambda name, data, mode: [] if name.endswith(".py") else [(name, data, mode)],
        lambda name, data, mode: [(name, data, 0o644 << 16)],
    ],
    ids=["changed", "requiring", "added", "dropped", "modes"],
)
def test_a_wheel_that_differs_from_its_listing_is_refused(edit, tmp_path):
    record, file = packages.make_wheel(tmp_path / "dist")
    check_wheel(file, record)
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(edited := tmp_path / file.name, "w") as new:
        for member in old.infolist():
            for name, data, mode in edit(member.filename, old.read(member), member.external_attr):
                (copy := zipfile.ZipInfo(name)).external_attr = mode
                new.writestr(copy, data)
    with pytest.raises(CorruptError):
        check_wheel(edited, record)
