"""`dsprebuild pin --site`, and the site's line as `build` shows it."""

from __future__ import annotations

import click

from ..builder.site import offer_site
from ..cache.pins import install_caveat, site_command, url_pin
from ..cache.reader import Cache
from ..cache.site import Offer
from ..errors import DsprebuildError, ForbiddenError
from ..messages import say
from ..misses.inbox import open_inbox
from ..model.trust import key_id
from ..settings import Settings
from . import options
from .json_output import print_json
from .scope import settings_of


def pin_site(
    python: str | None,
    cache: str | None,
    *,
    trusted_keys: str | None,
    on_miss: str | None,
    public_url: str | None,
    hashes: bool,
    urls: bool,
    as_json: bool,
) -> None:
    """Print the requirement that sets an environment up, and publish its wheel first if the cache lacks that."""
    settings = settings_of(python, cache=cache, trusted_keys=trusted_keys, on_miss=on_miss)
    address, opened = options.public_url_of(public_url) or "", Cache.open(settings)
    opened.refuse_index_url()
    try:
        wheel, site = offer = offer_site(settings, address, sets_keys=bool(trusted_keys), sets_on_miss=bool(on_miss))
    except ForbiddenError as error:
        raise ForbiddenError(f"The site's wheel has to be published first. {error.cause}", fix=error.fix) from None
    url = address or opened.storage.url
    pin = url_pin(url, wheel) if urls else wheel.pin
    line = f"{pin} --hash=sha256:{wheel.content.sha256}" if hashes else pin
    if as_json:
        print_json(index_url=f"{url}/simple", extra_index_urls=[], requirements=[line])
    else:
        click.echo(line)
        say(f"{_promise(offer)} To install it:\n  {site_command(url, wheel, by_hash=urls)}")
    if not address:  # Its nodes read this very storage.
        inbox = open_inbox(opened.storage)
        if on_miss and site.on_miss == "wait" and inbox.open_to_readers():
            say("Every reader of the cache may now report misses, since jobs that wait depend on that.")
        for note in filter(None, [install_caveat(opened), inbox.how_to_open()]):
            say(note)


def print_site_line(settings: Settings) -> bool:
    """Print the line with which `build` ends, and return whether there is one. The first build publishes its wheel."""
    try:
        offer = offer_site(settings)
    except DsprebuildError as error:
        say(f"Warning: there is no install line. {error}")
        return False
    click.echo(f"{_promise(offer)} To install it:")
    click.echo(site_command(Cache.open(settings).storage.url, offer.wheel))
    return True


def _promise(offer: Offer) -> str:
    site = offer.site
    keys = f"the key {', '.join(sorted(map(key_id, site.keys)))}" if site.keys else "no key"
    return f"One wheel sets any environment up for {site.address}, with {keys} and on_miss = {site.on_miss}."
