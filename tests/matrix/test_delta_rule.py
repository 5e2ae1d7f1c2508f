"""flash-linear-attention, unchanged, on the newest Triton. The driver is a stand-in, so no GPU code runs."""

import lab
from support.faults import faulty_server
from support.kernels import Cluster, all_told, with_triton


def test_after_one_recording_an_empty_node_compiles_and_benchmarks_nothing(own_wheel, tmp_path):
    cluster = Cluster(lab.install(with_triton("3.9", tmp_path / "env", *lab.FLA), own_wheel), tmp_path)
    recorded = cluster.record(script="delta_rule.py")["told"]
    assert len(recorded["compiled"]) > 100 and recorded["benchmarks"] > 100

    with faulty_server(tmp_path / "cache") as server:
        for _ in ("empty", "warm"):
            [seen] = all_told(cluster.process("node", script="delta_rule.py", DSPREBUILD_CACHE=server.url).stdout)
            assert (seen["compiled"], seen["benchmarks"], len(server.requests)) == ([], 0, 3)
            assert len(seen["loaded"]) > 5 and set(seen["loaded"]) <= set(recorded["loaded"])
