"""What users have set up for Triton stays as they set it up."""

from support.processes import as_a_user

OWN_MANAGER = """
import os
from triton.runtime.cache import FileCacheManager

class Manager(FileCacheManager):
    def __init__(self, key):
        super().__init__(key)
        os.makedirs(folder := os.path.expanduser(f"~/managed/{key}"), exist_ok=True)
        self.cache_dir = folder
"""


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_a_chosen_folder_gets_the_entries_that_stock_triton_would_put_there(cluster, tmp_path):
    cluster.record("run(1)")
    cluster.job("node", "run(1, 2)", TRITON_CACHE_DIR=tmp_path / "stock", DSPREBUILD_DISABLE=1)
    cluster.job("node", "run(1, 2)", TRITON_CACHE_DIR=tmp_path / "chosen")
    assert files_in(tmp_path / "chosen") == files_in(tmp_path / "stock")
    assert not (tmp_path / "node/.triton").exists()

    assert (
        cluster.job("node", "run(1, 2)", TRITON_CACHE_DIR=tmp_path / "chosen", DSPREBUILD_DISABLE=1)["compiled"] == []
    )
    assert cluster.job("other", "run(2)", TRITON_CACHE_DIR=tmp_path / "stock")["compiled"] == []


def test_a_job_takes_nothing_that_others_have_left_in_an_earlier_jobs_folder(cluster, tmp_path):
    first = cluster.job("node", "run(1)", TRITON_CACHE_DIR=tmp_path / "earlier")
    cluster.job("node", "run(1)", TRITON_CACHE_DIR=tmp_path / "earlier", TRITON_ALWAYS_COMPILE=1)
    [cubin] = tmp_path.glob("earlier/*/add.cubin")
    cubin.write_bytes(b"what an override has left")
    assert cluster.job("node", "run(1)", TRITON_CACHE_DIR=tmp_path / "fresh") == first


def test_a_job_with_its_own_manager_or_one_that_debugs_triton_is_left_alone(cluster, tmp_path):
    cluster.record("run(1)")
    cluster.variables("node")
    (tmp_path / "node/own.py").write_text(OWN_MANAGER)
    assert cluster.job("node", "run(1)", TRITON_CACHE_MANAGER="own:Manager")["compiled"] == ["add"]
    assert len(list(tmp_path.glob("node/managed/*/add.cubin"))) == 1

    assert cluster.job("debugger", "run(1)", TRITON_KERNEL_DUMP=1)["compiled"] == ["add"]
    recording = cluster.record("run(2)", TRITON_KERNEL_OVERRIDE=1, status=1)
    assert recording["published"] == [] and "TRITON_KERNEL_OVERRIDE" in recording["stderr"]


def test_an_environment_that_is_not_set_up_is_untouched(cluster, tmp_path):
    cluster.record("run(1)")
    cluster.job("neighbour", "run(1)")
    [packs] = tmp_path.glob("neighbour/store/v3/v3-kernels-*")
    packs.rename(packs.with_name(packs.name.replace("torch2", "torch9")))  # They are another environment's now.
    variables = as_a_user(tmp_path / "node") | {
        "DSPREBUILD_STORE": tmp_path / "node/store",
        "DSPREBUILD_SITE_STORE": tmp_path / "neighbour/store",
    }
    job = cluster.process(
        "node", "run(1)", "assert 'dsprebuild.providers.kernels.serving' not in sys.modules", **variables
    )
    [group] = tmp_path.glob("node/.triton/cache/*/__grp__add.json")
    assert (job.stderr, "dsprebuild" in group.read_text().replace(str(tmp_path), "")) == ("", False)
    assert not (tmp_path / "node/store").exists()


def test_a_module_for_the_host_never_enters_a_pack(cluster, tmp_path):
    host_module = "triton.runtime.cache.get_cache_manager('ab' * 32).put(b'for this host', 'launcher.so')"
    cluster.record(host_module, "run(1)")
    cluster.job(
        "node", "run(1)", "assert not triton.runtime.cache.get_cache_manager('ab' * 32).get_file('launcher.so')"
    )
    assert [len(list(tmp_path.glob(f"{node}/**/*.so"))) for node in ("recorder", "node")] == [1, 0]
