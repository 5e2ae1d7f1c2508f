"""Real Tritons get recorded kernels and autotune results. The driver is a stand-in, so no GPU code runs."""

import shutil

import pytest

import lab
from support.faults import faulty_server
from support.kernels import Cluster, all_told
from support.processes import dsprebuild

H100 = "90 NVIDIA H100"


def releases(quick, *slow):
    """Run a test with one release of Triton in CI, and with the others in the matrix."""
    others = (pytest.param(release, marks=pytest.mark.matrix) for release in slow)
    return pytest.mark.parametrize("cluster", [quick, *others], indirect=True)


def edit(cluster, node, old, new):
    cluster.variables(node)
    script = cluster.folder / node / "triton_job.py"
    script.write_text(script.read_text().replace(old, new))


@releases("3.1", "3.2", "3.3", "3.4", "3.6", "3.9")
def test_an_empty_node_gets_the_stock_cubins_and_compiles_only_what_differs(cluster, tmp_path):
    stages = "triton_driver.seen['stages'] = sorted(run(1)[0].asm)"
    stock = cluster.job("recorder", "run(1, 2)", stages, DSPREBUILD_DISABLE=1)
    recording = cluster.record("run(1, 2)")
    [pack] = recording["published"]
    assert (pack["requirements"]["cubins"], recording["told"]["loaded"]) == (["8.0"], stock["loaded"])

    elsewhere = Cluster(lab.clone(cluster.prefix, tmp_path / "another-path"), tmp_path)
    assert elsewhere.job("node", "run(1, 2)", stages) == stock | {"compiled": []}
    assert cluster.job("homeless", "run(1, 2)", stages, HOME="/proc/no-home") == stock | {"compiled": []}
    assert len(cluster.job("homeless", "run(1, 2, 3)", HOME="/proc/no-home")["compiled"]) == 1
    assert len(cluster.job("node", "run(1)", TEST_GPU=H100)["compiled"]) == 1

    # Triton's key has the first change. It lacks the second up to 3.4, and always the third.
    for number, change in enumerate(
        [("+ AMOUNT", "- AMOUNT"), ("constexpr(1)", "constexpr(7)"), ("SCALE = 2", "SCALE = 3")]
    ):
        edit(cluster, node := f"edited-{number}", *change)
        seen = cluster.job(node, "run(1)", TRITON_CACHE_DIR=tmp_path / "node/.triton/cache")
        assert len(seen["compiled"]) == 1 and seen["loaded"][0] not in stock["loaded"]


@releases("3.1", "3.4", "3.6", "3.9")
def test_a_change_that_tritons_key_leaves_out_gets_the_stock_cubin(cluster, tmp_path):
    script = {"script": "constants_job.py"}
    without_us = {"DSPREBUILD_DISABLE": 1, "TRITON_CACHE_DIR": tmp_path / "stock"}
    recorded = cluster.record("run()", **script)["told"]
    assert cluster.job("node", "run()", **script) == recorded | {"compiled": []}

    stock = cluster.job("node", "change()", "run()", **without_us, **script)
    assert cluster.job("node", "change()", "run()", **script) == stock

    precise = {"TRITON_F32_DEFAULT": "ieee", **script}
    stock = cluster.job("node", "change()", "multiply()", **without_us, **precise)
    cluster.record("multiply()", **script)
    assert cluster.job("node", "change()", "multiply()", **precise) == stock


@releases("3.4", "3.6", "3.9")
def test_autotune_results_serve_only_the_model_that_they_were_measured_on(cluster):
    recorded = cluster.record("tune()")["told"]
    assert (recorded["benchmarks"], recorded["winner"]) == (3, 103)
    served = {"compiled": [], "loaded": recorded["loaded"][-1:], "benchmarks": 0, "winner": 103}
    assert cluster.job("node", "tune()") == served

    for benchmarks in (3, 0):  # The other model shares the home, and then has a result of its own.
        seen = cluster.job("node", "tune()", TEST_GPU="80 NVIDIA A30")
        assert (seen["compiled"], seen["benchmarks"]) == ([], benchmarks)


@releases("3.4")
def test_the_timings_of_a_stand_in_are_not_published(cluster):
    cluster.record("tune()", TEST_HONEST=1)
    seen = cluster.job("node", "tune()")
    assert (seen["compiled"], seen["benchmarks"]) == ([], 3)


@releases("3.4")
def test_an_autotune_result_that_triton_made_by_itself_stays_in_use(cluster):
    cluster.job("node", "tune()", DSPREBUILD_DISABLE=1)
    assert cluster.job("node", "tune()")["benchmarks"] == 0


def test_a_second_recording_adds_only_what_is_new(cluster):
    [first] = cluster.record("run(1, 2)")["published"]
    second = cluster.record("run(2, 3)", node="other")
    assert (len(second["told"]["compiled"]), len(second["published"])) == (1, 1)
    assert cluster.job("node", "run(1, 2, 3)")["compiled"] == []

    again = cluster.record("run(1)")
    assert (again["published"], [each["id"] for each in again["cached"]]) == ([], [first["id"]])
    [for_another_cache] = cluster.record("run(1)", DSPREBUILD_CACHE=cluster.folder / "another")["published"]
    assert for_another_cache["op"] != first["op"]


def test_a_recording_that_is_interrupted_keeps_its_kernels(cluster):
    command = cluster.command(
        "recorder", "run(1)", "import signal; os.kill(os.getppid(), signal.SIGTERM); signal.pause()"
    )
    dsprebuild("build", "--record", "--", *command, variables=cluster.variables("recorder"), status=None)
    assert cluster.job("node", "run(1)")["compiled"] == []


def test_a_recording_takes_no_kernel_from_tritons_cache(cluster):
    stock = cluster.job("recorder", "run(1)", DSPREBUILD_DISABLE=1)
    [cubin] = (cluster.folder / "recorder").glob(".triton/cache/*/add.cubin")
    cubin.write_bytes(b"what an override has left")
    cluster.record("run(1)")
    assert cluster.job("node", "run(1)") == stock | {"compiled": []}


def test_a_node_makes_three_requests_for_all_its_ranks_and_none_when_warm(cluster, tmp_path):
    cluster.record("run(1, 2)")
    with faulty_server(tmp_path / "cache") as server:
        cold = cluster.process("node", "ranks(8, lambda *_: run(1, 2))", DSPREBUILD_CACHE=server.url)
        assert [seen["compiled"] for seen in all_told(cold.stdout)] == [[]] * 8
        assert len(server.requests) == 3

        shutil.rmtree(tmp_path / "node/.triton")
        for statements in (["run(1, 2)"], ["forbid_writes()", "run(1, 2)"]):
            assert cluster.job("node", *statements, DSPREBUILD_CACHE=server.url)["compiled"] == []
        assert len(server.requests) == 3


def test_a_job_compiles_if_the_cache_fails_whatever_it_does_about_other_misses(cluster, tmp_path):
    cluster.record("run(1)")
    with faulty_server(tmp_path / "cache") as server:
        for node, fault, below in [("a", "altered", "v3/wheels/"), ("b", 403, "")]:
            server.fail(fault, below=below)
            variables = {"DSPREBUILD_CACHE": server.url, "DSPREBUILD_ON_EXTENSION_MISS": "error"}
            assert len(cluster.job(node, "run(1)", **variables)["compiled"]) == 1


@pytest.mark.matrix
@releases("3.1", "3.6", "3.9")
def test_inductors_workers_record_kernels_and_put_served_ones_where_inductor_looks(cluster, tmp_path):
    ptxas = lab.site_packages(cluster.prefix) / "triton/backends/nvidia/bin/ptxas"
    (watched := tmp_path / "ptxas").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || echo >> "$HOME/compiles"\nexec {ptxas} "$@"\n'
    )
    watched.chmod(0o755)
    options = {"script": "inductor_job.py", "TRITON_PTXAS_PATH": watched, "TORCHINDUCTOR_COMPILE_THREADS": 2}
    recorded = cluster.record(**options)["told"]
    assert all_told(cluster.process("node", **options).stdout) == [recorded]
    assert [(tmp_path / node / "compiles").exists() for node in ("recorder", "node")] == [True, False]
    assert len(list(tmp_path.glob("node/inductor/triton/0/*/triton_poi_fused_add_0.cubin"))) == 1
