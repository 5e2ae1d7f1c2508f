"""`dsprebuild serve` runs the HTTP cache."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..cache.chain import open_upstream
from ..cache.reader import Cache
from ..cache.storage.location import is_loopback
from ..errors import UsageError, needing_extra
from ..messages import say
from ..model.manifest import MAX_ARTIFACT_BYTES
from . import options
from .scope import settings_of

if TYPE_CHECKING:
    from dsprebuild_server.app import Site
    from dsprebuild_server.running import Listener

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MB = 10**6


@click.command(context_settings={"show_default": True})
@click.option("--cache", metavar="LOCATION", help="The directory or s3:// bucket to serve.")
@click.option(
    "--upstream",
    metavar="LOCATION",
    type=options.LOCATION,
    multiple=True,
    help="Serve this cache too, and keep a copy of what is asked for. May be repeated.",
)
@click.option(
    "--refresh",
    type=click.FloatRange(0, 86400),
    metavar="SECONDS",
    default=10,
    help="How long to go by an upstream index before asking again.",
)
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", help="0.0.0.0 lets other machines in.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", default=8470, help="0 takes a free one.")
@click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@click.option("--read-tokens-file", type=_FILE, help="Let only these tokens read; one a line.")
@click.option(
    "--trusted-keys",
    metavar="FILES",
    type=options.LOCATION,
    help="Take only artifacts that one of these public keys signed.",
)
@click.option(
    "--max-upload",
    type=click.IntRange(1, MAX_ARTIFACT_BYTES // _MB),
    metavar="MB",
    default=500,
    help="The largest wheel to take.",
)
@click.option("--public-url", metavar="URL", help="The address that the home page gives, behind a reverse proxy.")
def serve(
    upstream: tuple[str, ...],
    refresh: float,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    read_tokens_file: Path | None,
    max_upload: int,
    public_url: str | None,
    **flags: str | None,
) -> None:
    """Serve a cache over HTTP: to nodes, to pip and uv, and to browsers. Prints its address.

    It is read-only unless the variable DSPREBUILD_TOKEN is set; builders publish with the same token. Everyone
    who can reach it may read, unless --read-tokens-file or DSPREBUILD_READ_TOKENS names other tokens for that.

    \b
    Examples:
      dsprebuild serve --cache /srv/ops
      dsprebuild serve --cache /srv/mirror --upstream https://ops.example.org
      dsprebuild serve --cache s3://bucket/ops --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem
    """
    with needing_extra("server", "`dsprebuild serve`"):
        from dsprebuild_server.access import READ_TOKENS_VARIABLE, Access, read_tokens
        from dsprebuild_server.app import Site
        from dsprebuild_server.running import plan_listener, require_servable, run

    # Only the flag counts, since a file that this machine shares with the nodes may name this very server.
    settings = settings_of(None, upstream=list(upstream), **flags)
    if settings.cache in settings.upstream:
        raise UsageError("--upstream names the cache that is served.", fix="Give --cache a folder for the copies.")
    if settings.token_home is not None:  # Nodes read that file too.
        say(f"The token in {settings.origins['token']} is for clients. Only DSPREBUILD_TOKEN lets anyone publish here.")
        settings = settings._replace(token=None)
    site = Site(
        Cache.open(settings),
        Access(settings.token, read_tokens(read_tokens_file, os.environ.get(READ_TOKENS_VARIABLE))),
        settings.read_keys(),
        max_upload * _MB,
        options.public_url_of(public_url),
        [open_upstream(settings, location) for location in dict.fromkeys(settings.upstream)],
        refresh,
        settings.report_misses,
    )
    listener = plan_listener(host, port, tls_cert, tls_key)
    require_servable(site)
    run(site, listener, on_start=lambda: _announce(site, listener))


def _announce(site: Site, listener: Listener) -> None:
    readers = "needs a token" if site.access.is_private else "is open to all who can connect"
    publishers = "needs the token" if site.access.takes_uploads else "is off, since DSPREBUILD_TOKEN is not set"
    say(f"Serving {site.cache}. Reading {readers}. Publishing {publishers}.")
    if site.upstream:
        say(f"Mirroring {', '.join(map(str, site.upstream))}.")
    elif not site.cache.exists():
        say("Nothing is published there yet.")
    if not listener.certificate and not is_loopback(listener.address):
        say("Warning: this is plain HTTP, so tokens travel unencrypted and nodes need trusted_keys. See --tls-cert.")
    click.echo(listener.url)
