"""The task prolog, as Slurm runs it and by itself."""

from support.processes import free_port
from support.slurm import cluster


def script(site, *flags):
    site.as_user("dsprebuild", "slurm", "setup", "bin", "--user", *flags)
    return site.home / "bin/dsprebuild-task-prolog"


def exports(site, file, **variables):
    lines = site.as_user(file, variables={"SLURMD_NODENAME": "n1", **variables}).stdout.split("\n")
    assert all(line.startswith("export ") for line in lines if line), lines
    return dict(line.removeprefix("export ").split("=", 1) for line in lines if line)


def test_a_second_run_changes_nothing_and_makes_no_request(site, web):
    site.publish("cpu_adam", "async_io")
    site.publish("fused_adam", libraries=("libabsent.so.1",))
    file = script(site)
    first = exports(site, file)
    assert first["TRITON_CACHE_DIR"] == f"{site.home}/store-n1/triton"
    assert site.artifacts("home/store-n1") == ["async_io", "cpu_adam"]

    web.requests.clear()
    before = {path: path.stat().st_mtime_ns for path in site.home.rglob("*")}
    assert exports(site, file) == exports(site, file, **first) == first
    assert web.requests == []
    assert {path: path.stat().st_mtime_ns for path in site.home.rglob("*")} == before


def test_the_jobs_own_triton_cache_stays_but_another_nodes_does_not(site):
    file = script(site)
    inherited = exports(site, file, SLURMD_NODENAME="n2")
    assert exports(site, file, **inherited)["TRITON_CACHE_DIR"] == f"{site.home}/store-n1/triton"
    assert exports(site, file, **inherited | {"TRITON_CACHE_DIR": "/mine"}) == {}


def test_a_job_without_deepspeed_does_not_notice(site, web):
    file = script(site, "--require")
    for path in ("/usr/bin:/bin", "/nonexistent"):
        quiet = site.as_user("env", f"PATH={path}", file)
        assert quiet.stdout + quiet.stderr == ""
    assert site.as_user("dsprebuild", "slurm", "task-prolog", "--require", "--python", "/usr/bin/python3").stdout == ""
    assert exports(site, file, DSPREBUILD_DISABLE=1) == exports(site, file, DS_ACCELERATOR="xpu") == {}
    assert web.requests == [] and not list(site.home.glob("store-*"))


def test_faults_fail_no_job_unless_required(site):
    site.configure(f"http://127.0.0.1:{free_port()}")
    assert "print dsprebuild: The cache" in site.as_user(script(site)).stdout
    assert "unreachable" in site.as_user(script(site, "--require"), status=1).stdout
    site.as_user(script(site, "--require"), variables={"DSPREBUILD_ON_MISS": "jit"})
    site.config.write_text("cache = ")
    assert "not valid TOML" in site.as_user(site.env / "bin/dsprebuild", "slurm", "task-prolog").stdout


def test_require_fails_the_job_before_it_starts_and_says_why(site, monkeypatch):
    site.publish("async_io")
    srun = ["srun", f"--task-prolog={script(site, '--require', '--ops', 'cpu_adam')}", "sh", "-c"]
    with cluster(monkeypatch):
        failed = site.as_user(*srun, "echo started", status=1).stdout
        site.publish("cpu_adam")
        passed = site.as_user(*srun, "echo $TRITON_CACHE_DIR").stdout
    assert "No prebuilt cpu_adam" in failed and "dsprebuild build" in failed
    assert "started" not in failed
    assert passed == f"{site.home}/store-n1/triton\n"


def test_a_users_script_sees_through_a_shim(site):
    (site.folder / "shims").mkdir(0o755)
    (site.folder / "shims/python").write_text(f'#!/bin/sh\nexec {site.env}/bin/python "$@"\n')
    (site.folder / "shims/python").chmod(0o755)
    file = script(site, "--require", "--ops", "cpu_adam,cpu_lion")
    said = site.as_user("env", f"PATH={site.folder}/shims:/usr/bin:/bin", file, status=1).stdout
    assert "No prebuilt cpu_lion fits" in said and said.count("dsprebuild build") == 1


def test_all_means_all_that_were_built(site):
    site.publish("cpu_adam")
    assert exports(site, script(site, "--require", "--ops", "all"))
