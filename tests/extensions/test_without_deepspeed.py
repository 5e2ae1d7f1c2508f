"""An environment needs only torch, and a recorded op is named like any other."""

import json
import sys

import lab
from support.extensions import told, write_project
from support.processes import dsprebuild, dsprebuild_json, run, without_toolchain


def test_a_recorded_op_is_checked_pinned_built_and_fixed_by_its_name(cpu_base, env_from, tmp_path):
    prefix, job = env_from(cpu_base, "env", without=["deepspeed"]), write_project(tmp_path, "tell(module().answer)")
    [built] = json.loads(dsprebuild("build", "--json", "--record", "--", prefix / "bin/python", job).stdout)[
        "published"
    ]
    named = ["--ops", built["op"]]

    [found] = dsprebuild_json("status", "--python", prefix, *named)["ops"]
    assert found["artifact"]["id"] == built["id"]
    assert any(built["id"] in pin for pin in dsprebuild_json("pin", "--python", prefix, *named)["requirements"])

    frozen = run(sys.executable, "-m", "uv", "pip", "freeze", "--python", cpu_base).stdout.splitlines()
    (tmp_path / "frozen.txt").write_text("\n".join(line for line in frozen if not line.startswith("deepspeed")))
    described = ["--requirements", tmp_path / "frozen.txt", "--python-version", lab.ENVIRONMENTS["cpu"][0]]
    assert [each["id"] for each in dsprebuild_json("build", *described, *named)["cached"]] == [built["id"]]
    assert "--record" in dsprebuild("build", *described, "--ops", "extension_never_recorded", status=2).stderr

    other = lab.clone(cpu_base, tmp_path / "other", without=["deepspeed"])
    dsprebuild("fix", "--python", other, *named, "--yes")
    node = {"DSPREBUILD_CACHE": None, "DSPREBUILD_STORE": tmp_path / "node"}
    assert told(run(*without_toolchain(other), other / "bin/python", job, variables=node).stdout) == [42]
