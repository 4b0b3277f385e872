"""Lets a rank read what another rank holds, without that rank's training thread taking part.

Scripts save on rank 0 alone, while the others train on or exit, so a collective cannot fetch their shards.
Each process therefore serves its shelves over TCP, read-only, to whoever has the secret that it left in the
job's store. A connection is also a claim: the shelf at its far end lives for as long as it is open.
"""

import contextlib
import ctypes
import functools
import hmac
import math
import os
import secrets
import socket
import socketserver
import struct
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ts_integrations.errors import RankError
from ts_integrations.runtime.peers.addresses import REMEDY, Card, Directory, own_address
from ts_integrations.runtime.peers.waiting import is_waiting_for_rank
from ts_integrations.runtime.stalls import exempt_thread

PATIENCE_SECONDS = 1800.0
"""How long one rank waits for another to catch up, as torch.distributed does by default."""
_CONNECT_SECONDS = 30.0
# The secret and a shelf's number. To ask whether a process is stuck, minus its id.
_GREETING = struct.Struct("!16sq")
_REQUEST = struct.Struct("!qq")  # An item and its version.
_REPLY = struct.Struct("!q")  # The number of bytes that follow, or -1.


class Shelf:
    """Flat CPU tensors by number, which all change from one version to the next together."""

    def __init__(self, number: int) -> None:
        self.number, self.version = number, -1
        self.claims = 0
        """How many there have ever been."""
        self._items: Mapping[int, Callable[[], torch.Tensor]] = {}
        self._changed = threading.Condition()

    def publish(self, items: Mapping[int, Callable[[], torch.Tensor]], version: int) -> None:
        """The caller has made sure that nobody is still reading the last."""
        with self._changed:
            self._items, self.version = items, version
            self._changed.notify_all()

    def read(self, item: int, version: int) -> torch.Tensor | None:
        with self._changed:
            self._changed.wait_for(lambda: self.version >= version, PATIENCE_SECONDS)
            fetch = self._items.get(item) if self.version == version else None
        return None if fetch is None else fetch()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), socketserver.BaseRequestHandler)
        self._secret = secrets.token_bytes(16)
        self._shelves: weakref.WeakValueDictionary[int, Shelf] = weakref.WeakValueDictionary()
        self._changed = threading.Condition()
        self._claims: set[socket.socket] = set()
        self.is_leaving = False
        self.last_read = -math.inf
        threading.Thread(
            target=self.serve_forever, args=(None,), name="trainstream-peers", daemon=True
        ).start()

    def offer(self, shelf: Shelf, directory: Directory) -> None:
        with self._changed:
            self._shelves[shelf.number] = shelf
            self._changed.notify_all()
        host, port, *_ = self.socket.getsockname()
        directory.enter(Card(dist.get_rank(), host, port, self._secret.hex()))

    def wait_for_readers(self, seconds: float) -> bool:
        """Whether every claim was given up in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._claims, seconds)

    def hang_up(self) -> None:
        """End every claim. A thread that frees a tensor while Python shuts down would abort the process."""
        for connection in list(self._claims):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.wait_for_readers(_CONNECT_SECONDS)

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        exempt_thread()
        with contextlib.suppress(OSError):  # The reader has left.
            request.settimeout(_CONNECT_SECONDS)
            secret, number = _receive(request, _GREETING)
            if not hmac.compare_digest(secret, self._secret):
                return
            if number < 0:
                request.sendall(_REPLY.pack(self.is_leaving or is_waiting_for_rank(-number)))
            else:
                _tune(request, None)
                self._serve(request, self._claim(request, number))

    def shutdown_request(self, request: socket.socket) -> None:  # type: ignore[override]
        super().shutdown_request(request)
        with self._changed:
            self._claims.discard(request)
            self._changed.notify_all()

    def _claim(self, connection: socket.socket, number: int) -> Shelf | None:
        with self._changed:
            if shelf := self._changed.wait_for(lambda: self._shelves.get(number), PATIENCE_SECONDS):
                self._claims.add(connection)
                shelf.claims += 1
            return shelf

    def _serve(self, connection: socket.socket, shelf: Shelf | None) -> None:
        connection.sendall(_REPLY.pack(-1 if shelf is None else 0))
        while shelf is not None:
            value = shelf.read(*_receive(connection, _REQUEST))
            connection.sendall(_REPLY.pack(-1 if value is None else value.nbytes))
            if value is not None:
                connection.sendall(_bytes_of(value))
            self.last_read = time.monotonic()
            del value  # Or it would stay in RAM until the next request.


def server() -> Server:
    """This process's. It listens on loopback where all ranks share a host."""
    return _server(os.getpid(), own_address())


@functools.cache
def _server(process: int, host: str) -> Server:
    try:
        return Server(host)
    except OSError as error:
        raise RankError(f"This rank cannot listen on {host} ({error}). {REMEDY}") from error


_readers: weakref.WeakSet["Reader"] = weakref.WeakSet()
_acquaintances: dict[int, Card] = {}


class Reader:
    """A claim on another rank's shelf, until this is collected."""

    def __init__(self, card: Card, number: int) -> None:
        self._rank, self._lock = card.rank, threading.Lock()
        self._is_open, self._process = False, os.getpid()
        self._address, self._greeting = (card.host, card.port), (bytes.fromhex(card.secret), number)
        try:
            self._connect()
        except OSError as error:
            raise RankError(
                f"Rank {card.rank} holds a shard of the optimizer state, and cannot be reached at "
                f"{card.host} port {card.port} ({error}). It may have exited. {REMEDY}"
            ) from error
        _readers.add(self)
        _acquaintances[card.rank] = card

    def read_into(self, target: torch.Tensor, item: int, version: int) -> None:
        with self._lock:
            try:
                if not self._is_open:
                    self._connect()
                self._socket.sendall(_REQUEST.pack(item, version))
                if _receive(self._socket, _REPLY) != (target.nbytes,):
                    raise ConnectionError("its state is not of the same step, or has been replaced")
                _fill(self._socket, _bytes_of(target))
            except BaseException as error:
                self.close()  # The rest of this reply would pass for the next.
                if not isinstance(error, OSError):
                    raise
                raise RankError(
                    f"Rank {self._rank} holds a shard of the optimizer state, and did not send it ({error}). "
                    "Look for that rank's own error. Every rank has to step and to load alike."
                ) from error

    def close(self) -> None:
        if self._is_open and self._process == os.getpid():
            self._is_open = False
            with contextlib.suppress(OSError), self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)  # Forked data workers have it open too.

    __del__ = close

    def _connect(self) -> None:
        self._socket = socket.create_connection(self._address, _CONNECT_SECONDS)
        self._is_open = True
        _tune(self._socket, PATIENCE_SECONDS + _CONNECT_SECONDS)
        self._socket.sendall(_GREETING.pack(*self._greeting))
        if _receive(self._socket, _REPLY) != (0,):
            raise ConnectionError("it has no such state")


def give_up_claims() -> None:
    for reader in list(_readers):
        reader.close()


def are_all_stuck() -> bool:
    """Whether each other rank has exited, is exiting, or is waiting for a rank, and so will not read."""
    return bool(_acquaintances) and all(map(_is_stuck, sorted(_acquaintances.values())))


def _is_stuck(card: Card) -> bool:
    try:
        with socket.create_connection((card.host, card.port), _CONNECT_SECONDS) as connection:
            connection.sendall(_GREETING.pack(bytes.fromhex(card.secret), -os.getpid()))
            return _receive(connection, _REPLY) == (True,)
    except OSError as error:
        return isinstance(error, ConnectionError)  # One that is slow to answer may be busy saving.


def _tune(connection: socket.socket, timeout: float | None) -> None:
    connection.settimeout(timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _receive(connection: socket.socket, message: struct.Struct) -> tuple[Any, ...]:
    _fill(connection, memoryview(data := bytearray(message.size)))
    return message.unpack(data)


def _fill(connection: socket.socket, memory: memoryview) -> None:
    while memory:
        if not (count := connection.recv_into(memory)):
            raise ConnectionError("the connection was closed")
        memory = memory[count:]


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")
