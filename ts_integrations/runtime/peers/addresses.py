"""Where each rank listens for the others, as the job's store records it."""

import ipaddress
import json
import os
import socket
from typing import NamedTuple

from ts_integrations.errors import RankError
from ts_integrations.runtime import ranks

_VARIABLE = "TRAINSTREAM_ADDRESS"
_EVERYWHERE = "0.0.0.0"
REMEDY = (
    f"If hosts cannot reach one another, set {_VARIABLE} on each to an address of its own that they can, "
    "or set shard=False to keep the whole optimizer state on every rank."
)


class Card(NamedTuple):
    rank: int
    host: str
    port: int
    secret: str


class Directory:
    """It keeps the store, so that a rank can still be found after ``destroy_process_group``."""

    def __init__(self) -> None:
        self._store, self._master = ranks.store(), ranks.master_host() or "127.0.0.1"
        self._prefix = f"trainstream/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"

    def enter(self, card: Card) -> None:
        self._store.set(f"{self._prefix}{card.rank}", json.dumps(card))

    def has(self, rank: int) -> bool:
        return self._store.check([f"{self._prefix}{rank}"])

    def look_up(self, rank: int) -> Card:
        try:
            card = Card(*json.loads(self._store.get(f"{self._prefix}{rank}")))
        except RuntimeError as error:
            raise RankError(
                f"Rank {rank} should hold a shard of the optimizer state, and has not said where ({error}). "
                "Load the state on every rank."
            ) from error
        return card._replace(host=self._master) if card.host == _EVERYWHERE else card


def own_address() -> str:
    """Loopback where all ranks share a host, and otherwise the interface that leads to the master."""
    if given := os.environ.get(_VARIABLE, "").strip():
        return given
    if ranks.is_on_one_host():
        return "127.0.0.1"
    master = ranks.master_host() or socket.gethostname()
    try:
        family, _, _, _, target = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This sends nothing.
            address: str = probe.getsockname()[0]
    except OSError as error:
        raise RankError(f"This rank finds no route to {master} ({error}). {REMEDY}") from error
    # Debian gives a host's own name a loopback address. This is then the master, which the others can find.
    is_aliased = ipaddress.ip_address(address).is_loopback and master not in ("localhost", address)
    return _EVERYWHERE if is_aliased and ranks.master_host() else address
