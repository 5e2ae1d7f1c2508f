"""Ranks that need the same new kernel at once."""

import pytest

from support.kernels import all_told

OTHER_RELEASES = [pytest.param(release, marks=pytest.mark.matrix) for release in ("3.4", "3.6", "3.9")]
ONE_CACHE_FOR_EACH = "os.environ.update(TRITON_CACHE_DIR=f'{os.environ[\"HOME\"]}/cache-{rank}')"


@pytest.mark.parametrize("first", ["None", ONE_CACHE_FOR_EACH], ids=["one cache", "a cache for each rank"])
def test_eight_cold_ranks_compile_each_kernel_once(cluster, first):
    ranks = all_told(cluster.process("node", f"ranks(8, lambda rank, _: ({first}, run(1, 2, 3)))").stdout)
    assert sum(len(seen["compiled"]) for seen in ranks) == 3
    assert [(seen["error"], seen["loaded"]) for seen in ranks] == [(None, ranks[0]["loaded"])] * 8


def test_a_compile_that_fails_holds_up_no_other_rank(cluster):
    ranks = all_told(cluster.process("node", "ranks(3, fail_and_meet)").stdout)
    assert [seen["error"] for seen in ranks] == [None] * 3


@pytest.mark.parametrize("cluster", ["3.1", *OTHER_RELEASES], indirect=True)
def test_ranks_on_a_faulty_nfs_never_crash_where_those_of_stock_triton_do(cluster, tmp_path):
    def race(name, **variables):
        stores = [str(tmp_path / f"{name}-store-{node}") for node in range(2)]
        job = cluster.process(
            name, f"ranks(16, race(60, {stores}))", TRITON_CACHE_DIR=tmp_path / name / "nfs", **variables
        )
        return all_told(job.stdout)

    ours = race("ours")
    assert [(seen["error"], len(seen["loaded"]), seen["replaced"]) for seen in ours] == [(None, 60, 0)] * 16
    assert len({tuple(seen["loaded"]) for seen in ours}) == 1 and sum(seen["faults"] for seen in ours) > 100

    assert {seen["error"] for seen in race("stock", DSPREBUILD_DISABLE=1)} & {"ESTALE", "EBUSY"}


@pytest.mark.parametrize("cluster", ["3.1", *OTHER_RELEASES], indirect=True)
def test_jobs_with_other_constants_share_a_cache_and_each_keeps_its_own_kernel(cluster):
    seen = cluster.job("node", "alternate()")
    two, three = seen["loaded"][:2]
    assert (len(seen["compiled"]), seen["loaded"]) == (2, [two, three, two, three]) and two != three
    assert seen["by_hash"] == seen["loaded"]
