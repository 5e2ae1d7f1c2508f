"""Symbolic links in the directory behind the server."""

import pytest

from dsprebuild.cache import layout
from dsprebuild_server.confined import ConfinedDirectory
from support.artifacts import open_cache, publish


@pytest.mark.parametrize("depth", [0, 1], ids=["file", "folder"])
@pytest.mark.parametrize("kind", ["lease", "wheel"])
def test_a_link_is_followed_only_within_the_cache(site, tmp_path, kind, depth):
    name = f"{kind}{depth}"
    path = layout.wheel(publish(open_cache(site.root), tmp_path, binary=name.encode()).wheel)
    if kind == "lease":
        site.put(path := f"builds/{name}/1.json", b"{}").raise_for_status()
    data, link = site.get(path).content, [site.root / path, (site.root / path).parent][depth]
    link.symlink_to(inside := link.rename(site.root / name))
    assert (site.get(path).status_code, site.get(path).content) == (200, data)
    link.unlink()
    link.symlink_to(inside.rename(tmp_path / "outside"))
    assert site.get(path).status_code == 404


def test_nothing_is_written_outside(site, tmp_path):
    (site.root / "builds").mkdir(exist_ok=True)
    (site.root / "builds/out").symlink_to(tmp_path)
    assert site.put("builds/out/1.json", b"{}").status_code == 503
    assert not (tmp_path / "1.json").exists()
    assert "leads out" in site.server.log.read_text()


def test_a_link_that_is_swapped_in_after_the_check_leaks_nothing(tmp_path, monkeypatch):
    (root := tmp_path / "cache").mkdir()
    (tmp_path / "secret").write_text("secret")
    (root / "file").write_text("public")
    storage = ConfinedDirectory(root, 5)
    found = storage.find("file")
    (root / "file").unlink()
    (root / "file").symlink_to(tmp_path / "secret")
    monkeypatch.setattr(storage, "leads_outside", lambda path: False)
    assert (found.path.read_text(), storage.find("file"), storage.read("file")) == ("public", None, None)
