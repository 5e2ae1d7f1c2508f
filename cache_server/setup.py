"""Say how an environment is set up for this server, in a way that never drops the server's keys."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from dsprebuild.cache.reader import Cache
from dsprebuild.cache.site import current_offer
from dsprebuild.errors import DsprebuildError
from dsprebuild.settings.keys import public_key_line


class Setup(NamedTuple):
    pin: str  # of the site's wheel for this address; empty if there is none
    trusted_keys: list[bytes]

    def init_command(self, url: str) -> str:
        """Return the command for an environment that has dsprebuild."""
        init = shlex.join(["dsprebuild", "init", "--cache", url])
        if not self.trusted_keys:
            return init
        lines = shlex.join(map(public_key_line, self.trusted_keys))
        return f"printf '%s\\n' {lines} > site.pub && {init} --trusted-keys site.pub"


def read_setup(cache: Cache, trusted_keys: list[bytes], url: str) -> Setup:
    with suppress(DsprebuildError):  # The page is wanted most when something is damaged.
        if (offer := current_offer(cache, url, trusted_keys)) and (offer.site.keys or not trusted_keys):
            return Setup(offer.wheel.pin, trusted_keys)
    return Setup("", trusted_keys)
