"""As many clients as the machine allows."""

import resource

from support.server import running_server


def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    with running_server(tmp_path / "cache", open_files="256:1024") as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
