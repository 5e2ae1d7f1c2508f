from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.misses.advice import Advice, merged_fixes
from dsprebuild.model.ops import OpChoice, in_load_order
from dsprebuild.model.request import BuildRequest, combine

OPS = st.sampled_from("abcde")


def miss(op, archs, *names):
    request = BuildRequest(OpChoice.of(*names), combine((3,), parse_archs(archs)), python="/my env/python")
    return Advice(op, "a node", "/ops", "absent", "Build", request)


def test_misses_share_a_command_only_where_it_builds_them_all():
    misses = [miss("a", "8.0", "a"), miss("b", "8.0", "b"), miss("a", "9.0", "a"), miss("c", "8.0"), miss("d", "8.0")]
    rest = "--cpu x86-64-v3 --python '/my env/python' --cache /ops"
    assert merged_fixes(misses) == [
        f"Build:\n  dsprebuild build --ops a,b --arch '8.0' {rest}",
        f"Build:\n  dsprebuild build --ops a --arch '9.0' {rest}",
        f"Build:\n  dsprebuild build --arch '8.0' {rest}",
    ]


def test_prerequisites_load_first():
    needs = {"gds": ["async_io", "pin_memory"], "async_io": ["pin_memory"]}
    assert in_load_order(["gds", "adam"], lambda op: needs.get(op, [])) == ["pin_memory", "async_io", "gds", "adam"]


@given(st.lists(OPS), st.dictionaries(OPS, st.lists(OPS)))
def test_each_op_comes_once_even_if_manifests_form_a_circle(ops, needs):
    ordered = in_load_order(ops, lambda op: needs.get(op, []))
    assert sorted(ordered) == sorted({*ops, *(first for op in ordered for first in needs.get(op, []))})
