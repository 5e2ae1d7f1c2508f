"""The values that every rank defines are cheap to define."""

import pickle
from importlib import import_module

import pytest

from dsprebuild import lazy
from dsprebuild.model.selection import OpRequest


@pytest.mark.parametrize(
    "module", ["formats", "hook.activation", "load.store", "model.manifest", "node.environment", "settings"]
)
def test_the_warm_path_compiles_no_annotations(module):
    assert import_module(f"dsprebuild.{module}").NamedTuple is lazy.NamedTuple


def test_a_value_has_its_fields_and_survives_pickling():
    request = OpRequest("fused_adam", "cuda")
    assert pickle.loads(pickle.dumps(request._replace(op="cpu_adam"))) == OpRequest("cpu_adam", "cuda")
