"""`pytest --pure` runs only the tests that need nothing but this Python: no root, torch, compiler or download.

No list says which they are, so none can go stale. A test is left out at the moment when it starts a process, gives
a file to another user, or asks for something real: an environment, a toolchain, or what it names to `needs`.
The run has one minute, so it also leaves out the tests that are marked `slow`.

PYTEST_DONT_REWRITE: conftest.py imports this module before pytest loads it as a plugin.
"""

import os
import sys

import pytest

import lab

_IMPURE_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", lab.USE_EVENT}
_WATCHED_EVENTS = {*_IMPURE_EVENTS, "os.chown", "os.mkdir"}
_REASON = "not pure"


def needs(what):
    """Leaves the test out of a pure run, where nothing that it does would show its need in time."""
    sys.audit(lab.USE_EVENT, what)


def pytest_addoption(parser):
    parser.addoption("--pure", action="store_true", help="leave out the tests that need more than this Python")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: --pure leaves it out, because it takes over a second")
    if config.getoption("pure"):
        config.pluginmanager.register(guard := _Guard())
        sys.addaudithook(guard.watch)


def _is_impure(event, arguments):
    if event == "os.chown":
        return arguments[1] not in (-1, os.getuid())
    if event == "os.mkdir":  # An install of a toolchain starts so.
        return str(arguments[0]).startswith(str(lab.BUILD_DIR))
    return event in _IMPURE_EVENTS


class _Guard:
    is_watching = has_stopped_the_test = False

    def pytest_itemcollected(self, item):
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(_REASON))

    def watch(self, event, arguments):
        if self.is_watching and event in _WATCHED_EVENTS and _is_impure(event, arguments):
            self.has_stopped_the_test = True
            pytest.skip(_REASON)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self.is_watching, self.has_stopped_the_test = True, False
        try:
            return (yield)
        finally:
            self.is_watching = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        """A test that was stopped in another thread fails in some way, which means nothing."""
        report = yield
        if report.failed and self.has_stopped_the_test:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, _REASON)
        return report
