import http.server
import os
import re
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from dsprebuild.doctor.checkup.filesystems import network_filesystem
from dsprebuild.doctor.checkup.finding import RUN_FIX
from dsprebuild.doctor.checkup.jobs import check_ops
from dsprebuild.settings.keys import generate_keys, read_signing_key
from support.artifacts import open_cache, publish, settings, stand_in_environment
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, run

MOUNTS = "/dev/a / ext4 rw\nsrv:/h /home nfs4 rw\n/dev/b /home/local xfs rw\nmds:/ /my\\040scratch lustre rw"


def troubles(*arguments, **options):
    """Return the texts of the findings that are not ok, by their level and topic."""
    findings = dsprebuild_json("doctor", *arguments, status=None, **options)["findings"]
    assert all(each["fix"] for each in findings if each["level"] != "ok")
    found = defaultdict(list)
    for each in findings:
        if each["level"] != "ok":
            found["{level} {topic}".format(**each)].append(each["text"])
    return dict(found)


def test_a_healthy_node_hears_only_of_the_ops_that_were_not_built_and_is_left_as_it_was(cpu_env, cpu_cache, tmp_path):
    process = run(cpu_env / "bin/dsprebuild", "doctor", "--cache", cpu_cache)
    findings = process.stdout.partition("\n\n")[0]
    warning, *others = [line for line in findings.splitlines() if not line.startswith(" ")]
    assert {line.split()[0] for line in others} == {"ok"} and "default" not in process.stdout.partition("SETTING")[2]
    assert warning.split()[:2] == ["warning", "ops:"] and "cpu_lion" in warning
    for expected in ("hook: active", "this node can load async_io", "libstdc++.so.6, with GLIBCXX_3.4."):
        assert expected in findings
    assert f"{cpu_cache} --cache" in " ".join(process.stdout.split())
    assert list(tmp_path.iterdir()) == []


def test_each_fault_is_found_although_there_are_several(cpu_base, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store").chmod(0o777)
    lock = tmp_path / "jit/py311_cu121/fused_adam/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (0, 0))
    found = troubles("--python", cpu_base, variables={"DSPREBUILD_ONMISS": "jit"})
    assert found.keys() >= {"problem hook", "problem ops", "problem store", "warning JIT locks", "warning cache"}
    misspelt, _from_a_variable = found["warning settings"]
    assert "DSPREBUILD_ONMISS" in misspelt and "cpu_adagrad" in found["problem ops"][0]


def test_a_new_environment_gets_one_command(cpu_base, tmp_path):
    variables = {"DSPREBUILD_CACHE": None, "XDG_DATA_HOME": tmp_path}
    said = dsprebuild("doctor", "--python", cpu_base, variables=variables, status=1).stdout
    assert re.findall(r"`(dsprebuild .*?)`", said) == [f"dsprebuild fix --python {cpu_base}"]


def test_it_works_without_torch_and_with_a_broken_file(tmp_path):
    (tmp_path / "config.toml").write_text("cahce = 1")
    found = troubles(variables={"DSPREBUILD_CONFIG": tmp_path / "config.toml", "XDG_DATA_HOME": tmp_path})
    assert found.keys() == {"problem environment", "problem settings"}
    assert "torch" in found["problem environment"][0] and "cahce" in found["problem settings"][0]


def test_a_noexec_store(tmp_path):
    script = f'mount -t tmpfs -o noexec none {tmp_path} && exec "$@"'
    process = run("unshare", "--mount", "sh", "-c", script, "-", *DSPREBUILD, "doctor", status=1)
    assert "store is on a filesystem mounted noexec" in process.stdout


def test_no_secret_is_shown():
    variables = {
        "DSPREBUILD_TOKEN": "hunter2",
        "DSPREBUILD_CONDA_CHANNEL": "https://me:hunter2@127.0.0.1/t/hunter2/mirror",
    }
    process = dsprebuild("doctor", "--cache", "http://me:hunter2@127.0.0.1:9/ops", variables=variables, status=1)
    assert "http://127.0.0.1:9/ops is unreachable" in process.stdout
    assert "hunter2" not in process.stdout + process.stderr


def test_a_bucket_whose_403s_would_break_uv():
    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            exists = self.path.endswith(".json")
            self.send_response(200 if exists else 403)
            self.end_headers()
            self.wfile.write(b'{"format": 1, "names": []}' * exists)

    with http.server.HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = troubles("--cache", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert ["403" in text for text in found["warning cache"]] == [True]


@pytest.mark.parametrize(
    ("path", "kind"),
    [("/home/me/.triton", "nfs4"), ("/home/local/x", None), ("/homely", None), ("/my scratch/x", "lustre")],
)
def test_network_filesystems(path, kind):
    assert network_filesystem(Path(path), MOUNTS) == kind


def test_a_log_on_standard_input():
    log = "op.cpp:1:10: fatal error: Python.h: No such file or directory\nError building extension 'cpu_adam'"
    assert "dsprebuild fix --log FILE" in dsprebuild("doctor", "--log", "-", input=log).stdout
    assert dsprebuild_json("doctor", "--log", "-", input=log)["ops"] == ["cpu_adam"]
    assert dsprebuild_json("doctor", "--log", "-", input="step 1 loss 0.3\n")["causes"] == []


@pytest.mark.parametrize("between", [[], ["--log"]])
def test_several_logs_are_one_job(tmp_path, between):
    (tmp_path / "job.out").write_text("step 1\nop.cpp:1:10: fatal error: Python.h: No such file or directory\n")
    (tmp_path / "job.err").write_text("Error building extension 'cpu_adam'\n")
    report = dsprebuild("doctor", "--log", "job.out", *between, "job.err", cwd=tmp_path).stdout
    assert "job.out, line 2: op.cpp" in report and "job.err, line 1: Error" in report


def test_what_would_stop_a_build_on_a_miss_or_a_write_is_found(cpu_env, tmp_path):
    (tmp_path / "file").touch()
    variables = {
        "DSPREBUILD_ON_MISS": "build",
        "DSPREBUILD_SIGNING_KEY": tmp_path / "absent",
        "DSPREBUILD_AUDIT_LOG": tmp_path / "file/audit",
        "TRITON_CACHE_DIR": tmp_path / "file/triton",
    }
    found = troubles("--python", cpu_env, variables=variables)
    assert found.keys() >= {"problem building", "warning Triton", "warning audit log"}
    assert str(tmp_path / "absent") in found["problem building"][0]
    base_install = run(cpu_env / "bin/dsprebuild", "doctor", variables=variables, status=1)
    assert "problem  building: Building needs the 'build' extra" in base_install.stdout


def test_a_full_stop_in_a_path_does_not_split_the_cause_from_the_fix():
    [finding, *_] = dsprebuild_json("doctor", "--python", "/opt/v1. old/python", status=1)["findings"]
    assert finding["text"] == "Cannot run /opt/v1. old/python: No such file or directory"
    assert finding["fix"].startswith("Name the interpreter")


def test_fix_is_not_advised_for_ops_that_it_could_not_sign(tmp_path):
    generate_keys(key := tmp_path / "key")
    publish(cache := open_cache(tmp_path / "cache"), tmp_path, key=read_signing_key(key))

    def advises_fix(**keys):
        found = check_ops(stand_in_environment(tmp_path / "env"), settings(cache=cache, **keys), "cuda")
        return [each.fix == RUN_FIX for each in found if each.ops]

    assert (advises_fix(), advises_fix(trusted_keys=f"{key}.pub")) == ([True], [False])
