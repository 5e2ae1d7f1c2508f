"""A job may be given any of a node's GPUs, and must find a binary for them."""

from itertools import combinations

import pytest

from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.plan import Planner
from dsprebuild.cache.index import OpIndex
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Capture, Recipe, Source
from dsprebuild.model.request import BuildRequest, targets_to_build
from dsprebuild.model.selection import OpRequest, select
from dsprebuild.model.wheel import Record
from dsprebuild.node.facts import Node
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from support.artifacts import SOURCE, make_artifact, stand_in_environment

OP = "fused_adam"


def recipe_for(target):
    flags = ("-DBF16_AVAILABLE",) if min(target.gpus).major >= 8 else ("-O3",)
    return Recipe(OP, "Builder", (), (), (Source(SOURCE, (SOURCE,), frozenset(), True),), (), flags, (), None)


def build(environment, nodes, cached):
    """Return the artifacts that a build for these nodes would add to the cache."""
    targets = tuple(each for node in nodes for each in targets_to_build((3,), parse_archs(node), mixed=True))
    index = OpIndex(tuple(Record(artifact, None) for artifact in cached))
    planner = Planner(
        BuildRequest(OpChoice((OP,)), targets, "cuda"), DeepSpeed(environment), Node(environment), lambda op: index
    )
    capture = Capture({OP: {target: recipe_for(target) for target in planner.targets_to_capture()}}, None)
    builds = planner.with_recipes(capture).builds
    return [make_artifact(arch=format_archs(b.archs), mixed=b.mixed, recipe=b.recipe_digest) for b in builds]


@pytest.mark.parametrize(
    ("earlier", "nodes"),
    [
        ([], ["7.0;7.5;8.0"]),
        ([], ["6.1;7.0;8.0;9.0"]),
        ([], ["7.0;8.0", "7.5;8.0"]),
        (["8.0", "9.0"], ["7.0;8.0;9.0"]),
    ],
)
def test_every_choice_of_a_nodes_gpus_has_a_binary(tmp_path, earlier, nodes):
    environment, cached = stand_in_environment(tmp_path), []
    for each in [*([node] for node in earlier), nodes]:
        cached += build(environment, each, cached)
    for archs in map(parse_archs, nodes):
        for gpus in (choice for size in range(len(archs)) for choice in combinations(archs, size + 1)):
            job = type("Job", (Node,), {"gpus": gpus, "driver": None})(environment)
            assert select(OpRequest(OP, "cuda"), job, cached).choice, format_archs(gpus)
    assert not build(environment, nodes, cached)


def test_a_mixed_binary_is_not_republished_for_a_node_that_would_refuse_it(tmp_path):
    environment = stand_in_environment(tmp_path)
    [whole] = [each for each in build(environment, ["7.0;7.5;8.0"], []) if len(each.manifest.requirements.cubins) == 3]
    added = [each.manifest for each in build(environment, ["7.5;8.0"], [whole])]
    assert [format_archs(each.requirements.cubins) for each in added if each.provenance.mixed] == ["7.5;8.0"]
