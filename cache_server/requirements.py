"""Answer `pip install -r URL`, with a file for each release of a package in each environment."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from dsprebuild.accelerators import has_gpus
from dsprebuild.cache.pins import options_for, url_pin, wheels_to_install
from dsprebuild.cache.reader import Cache
from dsprebuild.cache.vouching import require_vouched
from dsprebuild.model.defects import why_wrong
from dsprebuild.model.providers import PROVIDERS, kind_named
from dsprebuild.model.trust import distrust
from dsprebuild.model.wheel import Record, Wheel


class Release(NamedTuple):
    """A release stands for the ops of one version of a package, on one accelerator, in one environment."""

    stack: str  # the key
    name: str

    @classmethod
    def of(cls, record: Record) -> Release:
        manifest = record.artifact.manifest
        if kind_named(record.artifact.stack.provider).is_whole:  # An environment holds one wheel of a package.
            return cls(record.artifact.stack.key, f"{record.wheel.project}-{record.artifact.id}")
        version = re.sub(r"[^A-Za-z0-9.]+", "_", manifest.provenance.version)[:60]
        return cls(record.artifact.stack.key, f"{manifest.identity.accelerator}-{version}")

    @property
    def path(self) -> str:
        return f"pins/{self.stack}/{self.name}.txt"


def wheels_of(cache: Cache, trusted_keys: Collection[bytes], release: Release) -> list[Wheel]:
    """Return nothing if the cache has no op for the release."""

    def trusted(stack: str, ops: Iterable[str]) -> list[Record]:
        found = [record for op in ops for record in cache.index(stack, op).understood]
        right = [record for record in found if not why_wrong(record.artifact.manifest)]
        return [record for record in right if not distrust(record.artifact, trusted_keys)]

    records = trusted(release.stack, cache.ops(release.stack))
    if not (own := [record for record in records if Release.of(record) == release]):
        return []
    identity, further = own[0].artifact.manifest.identity, []
    if kind_named(identity.stack.provider).is_whole:
        require_vouched(cache, own, trusted_keys)
        return [own[0].wheel]
    if not kind_named(identity.stack.provider).is_optional and has_gpus(identity.accelerator):
        for name, provider in PROVIDERS.items():
            further += trusted(identity.stack._replace(provider=name).key, provider.cuda_ops)
    return wheels_to_install(cache, [*own, *_inherited(own, records), *further], trusted_keys)


def requirements_text(wheels: Collection[Wheel], url: str) -> str:
    return "".join(f"{line}\n" for line in [*(url_pin(url, wheel) for wheel in wheels), *options_for(wheels)])


def _inherited(own: list[Record], records: list[Record]) -> list[Record]:
    """Return the other releases' builds that may fit too. `build` makes no new one where an op's files are unchanged.

    The hook compares every file, so a build that turns out not to fit is merely never loaded.
    """
    identities = [record.artifact.manifest.identity for record in own]
    known = {path: digest for identity in identities for path, digest in identity.package_inputs.items()}
    covered = {(each.artifact.op, each.artifact.manifest.requirements.hardware) for each in own}
    return [
        record
        for record in records
        if (identity := record.artifact.manifest.identity).accelerator == identities[0].accelerator
        and (identity.op, record.artifact.manifest.requirements.hardware) not in covered
        and all(known.get(path, digest) == digest for path, digest in identity.package_inputs.items())
    ]
