"""The first step of flash-linear-attention's gated delta rule on an empty node, with a stand-in for the driver."""

import lab
from benchmarks.row import Row
from support.faults import faulty_server
from support.kernels import Cluster, all_told, with_triton


def measure(scratch):
    """The recorded job is the peer, since it compiles every kernel as a cold job does."""
    prefix = with_triton("3.9", scratch / "env", *lab.FLA)
    cluster = Cluster(lab.install(prefix, "--compile-bytecode", lab.build_wheel(scratch)), scratch)
    cold = cluster.record(script="delta_rule.py", DSPREBUILD_CACHE=scratch / "cache")["told"]
    megabytes = sum(wheel.stat().st_size for wheel in scratch.glob("cache/v3/wheels/*/*.whl")) / 1e6
    with faulty_server(scratch / "cache") as server:
        for node in ("an empty", "a warm"):
            server.requests.clear()
            [ours] = all_told(cluster.process("node", script="delta_rule.py", DSPREBUILD_CACHE=server.url).stdout)
            assert not ours["compiled"] and not ours["benchmarks"], ours
            yield Row(
                f"first step of the gated delta rule on {node} node, from a pack of {megabytes:.0f} MB",
                "a cold Triton",
                f"{ours['seconds']:.1f} s of CPU, {len(server.requests)} requests",
                f"{cold['seconds']:.0f} s of CPU, {len(cold['compiled'])} compiles",
                f"{cold['seconds'] / ours['seconds']:.0f} times",
            )
