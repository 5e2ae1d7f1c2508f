import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.plan import Planner
from dsprebuild.cache.index import OpIndex
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Capture, Curable, Recipe, Source
from dsprebuild.model.request import BuildRequest, combine
from dsprebuild.model.wheel import Record
from dsprebuild.node.facts import Node
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from support.artifacts import SOURCE, make_artifact, stand_in_environment
from support.libraries import cuda_environment

OP = "fused_adam"


def recipe_for(target):
    """An op that needs 7.0, and has bf16 from 8.0 on."""
    oldest = min(target.gpus).major
    source = Source(SOURCE, (SOURCE,), frozenset(), True)
    flags = ("-DBF16_AVAILABLE",) if oldest >= 8 else ("-O3",)
    return Recipe(OP, "Builder", (), (), (source,), (), flags, (), None) if oldest >= 7 else "too old"


@pytest.fixture
def plan(tmp_path):
    environment = cuda_environment(tmp_path)

    def make(archs, *cached, mixed=False, toolchain="auto", keys=(), named=(OP,), recipe_for=recipe_for):
        targets = combine((3, 4), parse_archs(archs), mixed=mixed)
        request = BuildRequest(OpChoice((OP,), frozenset(named)), targets, "cuda", toolchain)
        index = OpIndex(tuple(Record(artifact, None) for artifact in cached))
        planner = Planner(request, DeepSpeed(environment), Node(environment, keys), lambda op: index)
        recipes = {target: recipe_for(target) for target in planner.targets_to_capture()}
        return planner.without_recipes() or planner.with_recipes(Capture({OP: recipes}, tmp_path))

    return make


def hardware(plan):
    return [build.hardware for build in plan.builds]


def test_archs_share_a_binary_only_where_they_share_a_recipe(plan):
    assert hardware(plan("7.0;7.5;8.0;9.0")) == ["GPU 7.0;7.5", "GPU 8.0;9.0"]


def test_only_what_is_missing_is_built(plan):
    assert hardware(plan("7.0;7.5", make_artifact(arch="7.0"))) == ["GPU 7.5"]
    assert hardware(plan("7.0;7.5", make_artifact(arch="7.0;7.5"))) == []


def test_a_build_that_merely_runs_there_does_not_count(plan):
    assert hardware(plan("8.6", make_artifact(arch="8.0"))) == ["GPU 8.6"]
    assert hardware(plan("8.0+PTX", make_artifact(arch="8.0"))) == ["GPU 8.0+PTX"]
    assert hardware(plan("8.0", make_artifact(arch="7.5;8.0", mixed=True))) == ["GPU 8.0"]


def test_a_mixed_node_gets_one_binary(plan):
    [build] = plan("7.5;8.0", make_artifact(arch="7.5"), make_artifact(arch="8.0"), mixed=True).builds
    assert (build.hardware, build.mixed) == ("GPU 7.5;8.0", True)
    assert not plan("8.0;9.0", make_artifact(arch="7.0;8.0;9.0", mixed=True), mixed=True).builds[0].mixed


def test_asking_for_the_managed_toolchain_replaces_a_less_portable_build(plan):
    local = make_artifact(arch="8.0", symbols={"GLIBCXX": (3, 4, 30)})
    assert (hardware(plan("8.0", local)), hardware(plan("8.0", local, toolchain="managed"))) == ([], ["GPU 8.0"])


def test_an_untrusted_build_is_neither_counted_nor_republished(plan):
    digest = plan("8.0").builds[0].recipe_digest
    [build] = plan("8.0", make_artifact(arch="8.0", recipe=digest), keys=[b"k" * 32]).builds
    assert build.reused is None


def test_a_named_op_is_an_error_only_if_no_target_can_have_it(plan):
    assert [tuple(each) for each in plan("6.0;8.0").refusals] == [(OP, "GPU 6.0", "too old", False)]
    assert [tuple(each) for each in plan("6.0").refusals] == [(OP, "", "too old", True)]


def test_a_training_op_that_was_not_named_is_an_error_only_if_that_can_be_cured(plan):
    def errors(archs, **options):
        return [each.is_error for each in plan(archs, named=(), **options).refusals]

    assert errors("6.0") == [False]
    assert errors("8.0", recipe_for=lambda _: Curable("a file is missing")) == [True]
    assert errors(
        "6.0;8.0", recipe_for=lambda each: Curable("old") if min(each.gpus).major < 7 else recipe_for(each)
    ) == [False]


def test_a_build_for_another_cuda_is_replaced_by_one_that_wins(plan):
    digest = plan("8.0").builds[0].recipe_digest
    wrong = make_artifact(arch="8.0", recipe=digest, libraries=("libcudart.so.13",), generation=2)
    [build] = plan("8.0", wrong).builds
    assert (build.reused, build.generation) == (None, 3)
    right = make_artifact(arch="8.0", recipe=digest, libraries=("libcudart.so.12",))
    assert [record.artifact for record in plan("8.0", wrong, right).cached] == [right]


def test_a_mixed_gpu_build_does_not_cover_the_cpu_accelerator(tmp_path):
    environment = stand_in_environment(tmp_path)
    index = OpIndex((Record(make_artifact(arch="7.5;8.0", mixed=True), None),))
    request = BuildRequest(OpChoice((OP,)), combine((3,), ()), "cpu")
    assert Planner(request, DeepSpeed(environment), Node(environment), lambda op: index).without_recipes() is None
