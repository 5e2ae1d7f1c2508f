"""Entries of a folder that is laid out as Triton's cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.providers.kernels.entries import Label, read_entry, write_entry

FIRST, SECOND = ({"k.cubin": code, "k.json": b"{}"} for code in (b"first", b"second"))


@pytest.fixture
def group(tmp_path):
    return tmp_path / "cache/KEY/__grp__k.json"


def test_the_first_writer_wins_and_no_draft_stays(group):
    write_entry(group, FIRST, Label("first"))
    write_entry(group, SECOND, Label("second"))
    entry = read_entry(group)
    assert (entry.contents(), entry.label, list(group.parents[1].iterdir())) == (FIRST, Label("first"), [group.parent])


@pytest.mark.parametrize("lost", ["k.cubin", "k.json", "__grp__k.json"])
def test_an_entry_that_lost_a_file_is_none_and_is_not_mixed_with_the_next(group, lost):
    write_entry(group, FIRST, Label("first"))
    group.with_name(lost).unlink()
    assert read_entry(group) is None
    write_entry(group, SECOND, Label("second"))
    entry = read_entry(group)
    assert (entry.contents(), entry.label) == (SECOND, Label("second"))


def test_a_cache_may_be_moved(group, tmp_path):
    write_entry(group, FIRST, Label())
    (tmp_path / "cache").rename(tmp_path / "moved")
    assert read_entry(tmp_path / "moved/KEY" / group.name).contents() == FIRST


@given(st.binary() | st.sampled_from([b"[]", b'{"child_paths": 1}', b'{"child_paths": {"../k.json": ""}}']))
def test_a_damaged_group_file_lists_no_entry(tmp_path_factory, damage):
    (group := tmp_path_factory.mktemp("entry") / "__grp__k.json").write_bytes(damage)
    assert read_entry(group) is None
