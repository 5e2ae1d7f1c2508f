"""The values that every rank defines are cheap to define."""

from __future__ import annotations

import pickle
import sys
import typing
from importlib import import_module

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild import lazy
from dsprebuild.model.selection import OpRequest
from support.processes import run


@pytest.mark.parametrize(
    "module", ["formats", "hook.activation", "load.store", "model.manifest", "node.environment", "settings"]
)
def test_the_warm_path_compiles_no_annotations(module):
    assert import_module(f"dsprebuild.{module}").NamedTuple is lazy.NamedTuple


def test_a_job_that_fetches_an_extension_imports_nothing_for_building_and_no_requests():
    modules = "dsprebuild.providers.extension.serving, dsprebuild.hook.supplier, dsprebuild.cache.storage.http"
    imported = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert {"urllib3", "requests", "dsprebuild.model.recipe"}.intersection(imported) == {"urllib3"}


def test_a_value_has_its_fields_and_survives_pickling():
    request = OpRequest("fused_adam", "cuda")
    assert pickle.loads(pickle.dumps(request._replace(op="cpu_adam"))) == OpRequest("cpu_adam", "cuda")


def _outcome(action, *values, **named):
    try:
        made = action(*values, **named)
    except (TypeError, ValueError):
        return None
    return repr(made), made._asdict(), hash(made), made.last, hasattr(made, "__dict__")


def _triple(base):
    class Triple(base):
        first: int
        second: int = 2
        last: int = 3

    return Triple


@given(
    st.lists(st.integers(), max_size=4), st.dictionaries(st.sampled_from(["first", "second", "last", "x"]), st.none())
)
def test_a_value_is_made_and_changed_as_the_standard_librarys(values, named):
    ours, theirs = _triple(lazy.NamedTuple), _triple(typing.NamedTuple)
    assert _outcome(ours, *values, **named) == _outcome(theirs, *values, **named)
    assert _outcome(ours(1)._replace, **named) == _outcome(theirs(1)._replace, **named)
