"""torch's own compile is the oracle: what we serve gives its answer, also after a project has moved or changed."""

import json
import shutil
import sys

import pytest

from support.generated import FEATURES, JOB, LOCAL, mixes, write_project
from support.processes import DSPREBUILD, run, without_toolchain

STOCK = {"DSPREBUILD_DISABLE": "1", "PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}  # It has ninja.
STRICT = {"DSPREBUILD_ON_EXTENSION_MISS": "error"}


class Site:
    """A folder of projects, with a /usr/local/include and a build folder for torch of its own."""

    def __init__(self, folder, prefix, all_features):
        self.folder, self._prefix = folder, prefix
        self.features = {f"p{number}": features for number, features in enumerate(all_features)}

    def write(self, changed):
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / LOCAL).mkdir(parents=True)
        for name, features in self.features.items():
            write_project(self.folder / name, features, changed.get(name))

    def answers(self, variables, names=None, sandbox=("bwrap", "--dev-bind", "/", "/"), before=()):
        names = names or list(self.features)
        job = [self._prefix / "bin/python", "-c", JOB, *(self.folder / name for name in names)]
        command = [*sandbox, "--bind", self.folder / LOCAL, "/usr/local/include", *before, *job]
        output = run(*command, variables={**variables, "TORCH_EXTENSIONS_DIR": self.folder / "jit"}).stdout
        told = [json.loads(line[len("told: ") :]) for line in output.splitlines() if line.startswith("told: ")]
        return dict(zip(names, told, strict=True))

    def served(self, names=None):
        return self.answers(STRICT, names, sandbox=without_toolchain(self._prefix))


@pytest.mark.parametrize(
    ("seed", "count", "toolchain", "days"),
    [
        (0, 6, "auto", 2),
        pytest.param(1, 12, "auto", None, marks=pytest.mark.matrix),
        pytest.param(2, 5, "managed", None, marks=pytest.mark.matrix),
    ],
)
def test_a_served_extension_gives_torchs_answer_or_misses(seed, count, toolchain, days, cpu_env, tmp_path):
    site = Site(tmp_path / "site", cpu_env, mixes(seed, count, toolchain))
    site.write({})
    recorded = site.answers(STRICT, before=[*DSPREBUILD, "build", "--toolchain", toolchain, "--record", "--"])
    assert site.served() == recorded
    assert not list(site.folder.glob("jit/*/*.so"))
    assert site.answers(STOCK) == recorded

    # In another place, those that don't depend on their place are served, and the others miss.
    moved = Site(tmp_path / "another/site", cpu_env, site.features.values())
    moved.write({})
    stays_put = {name: any(FEATURES[each].stays_put for each in features) for name, features in site.features.items()}
    assert moved.served() == {name: None if stays_put[name] else recorded[name] for name in recorded}

    # Each change alone gives torch another answer, and so must be a miss.
    changes = {name: [each for each in features if FEATURES[each].change] for name, features in site.features.items()}
    for day in range(days or max(map(len, changes.values()))):
        changed = {name: features[day] for name, features in changes.items() if features[day:]}
        site.write(changed)
        served, stock = site.served(list(changed)), site.answers(STOCK, list(changed))
        assert {feature: served[name] for name, feature in changed.items()} == dict.fromkeys(changed.values())
        assert all(stock[name][feature] != recorded[name][feature] for name, feature in changed.items())

    # Recording again serves the new answers, and the old ones to whoever still has the old files.
    assert site.answers(STRICT, list(changed), before=[*DSPREBUILD, "build", "--record", "--"]) == stock
    site.write({})
    assert site.served() == recorded
