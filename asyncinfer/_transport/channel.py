"""Messages over a socket, with neither sending nor receiving ever waiting."""

import errno
import mmap
import os
import pickle
import select
import socket
from array import array
from collections import deque
from typing import Any, NamedTuple

import msgspec

from .._vocabulary.messages import (
    Cancel,
    Compact,
    Ended,
    Message,
    NewSegment,
    Pickled,
    Release,
    Submit,
    Tokens,
)
from . import system
from .memory import Arena

_HEADER = 8
_FULL = errno.EMSGSIZE, errno.ENOBUFS  # How macOS says so when a descriptor is to go along.
_NONE = array("i")
# The hooks are for the error that a job may end with.
_encode = msgspec.msgpack.Encoder(enc_hook=pickle.dumps).encode
_decode = msgspec.msgpack.Decoder(
    list[Submit | Ended | Tokens | Release | Cancel | Pickled],
    dec_hook=lambda _, data: pickle.loads(data),
).decode


class _Parcel(NamedTuple):
    data: bytes
    descriptors: list[int]
    sent: list[int]


class Channel:
    """One end of a private socket pair. Its owner locks it; the two directions are independent.

    Segments of `arena` are shown to the peer ahead of any message that could mention them.

    Ctrl-C must neither lose bytes nor repeat them. Python handles signals only around calls and
    loops, so what the socket gives is stored by the call that gets it, and moved on by statements
    that have neither.
    """

    def __init__(self, sock: socket.socket, arena: Arena, outbox: list[Any] | None = None) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.peer_memory: dict[int, mmap.mmap] = {}
        self.mail: deque[Any] = deque()
        """What `read` has found."""
        self._arena = arena
        self._shown = 0
        self._posted = [] if outbox is None else outbox
        self._parcels: deque[_Parcel] = deque()
        self._inbox = bytearray()
        self._received: list[system.Received] = []
        self._descriptors = array("i")
        """Of each of the peer's segments, where the system has them."""

    def post(self, message: Message) -> None:
        """Queue a message for the next `flush`."""
        self._posted.append(message)

    def post_first(self, message: Message) -> None:
        """Queue a message ahead of the others that wait for the next `flush`."""
        self._posted.insert(0, message)

    def has_posted(self) -> bool:
        return bool(self._posted)

    def flush(self) -> bool:
        """Send what the socket has room for, and say whether that was everything."""
        if self._posted:
            while self._shown < len(self._arena.segments):
                segment = self._arena.segments[self._shown]
                notice = NewSegment(self._shown, len(segment.memory), segment.name)
                self._wrap([notice], [] if segment.descriptor is None else [segment.descriptor])
            self._wrap(self._posted, [])
        try:
            while self._parcels:
                data, descriptors, sent = self._parcels[0]
                done = sum(sent)
                if done == len(data):
                    self._parcels.popleft()
                    continue
                rest = memoryview(data)[done:] if done else data
                sent.extend(system.send(self.socket, rest, [] if done else descriptors))
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in _FULL:
                return False
            self._parcels.clear()  # The peer has gone, which the reading side will report.
        return True

    def _wrap(self, messages: list[Message], descriptors: list[int]) -> None:
        body = _encode(
            [m if isinstance(m, Compact) else Pickled(pickle.dumps(m)) for m in messages]
        )
        parcel = _Parcel(len(body).to_bytes(_HEADER) + body, descriptors, [])
        is_notice = messages is not self._posted
        self._parcels += (parcel,)
        self._shown += is_notice
        del messages[:]

    def read(self) -> None:
        """Add the messages that have arrived to `mail`. Raises EOFError once the peer has gone."""
        inbox, received = self._inbox, self._received
        while True:
            if received:
                data, controls, *_ = received[0]
                descriptors = array("i", b"".join([c[2] for c in controls])) if controls else _NONE
                if not data:
                    raise EOFError
                inbox += data
                self._descriptors += descriptors
                del received[0]
            while len(inbox) >= (end := _HEADER + int.from_bytes(inbox[:_HEADER])):
                messages: list[Any] = _decode(inbox[_HEADER:end])
                for index, message in enumerate(messages):
                    if type(message) is Pickled:
                        messages[index] = pickle.loads(message.data)
                if type(messages[0]) is NewSegment:
                    self._open(messages.pop())
                self.mail += messages
                del inbox[:end]
            if self.mail:
                return
            try:
                received.extend(system.receive(self.socket))
            except BlockingIOError:
                return
            except OSError:
                raise EOFError from None

    def receive(self) -> list[Any]:
        self.read()
        messages = list(self.mail)
        self.mail.clear()
        return messages

    def _open(self, segment: NewSegment) -> None:
        if segment.number not in self.peer_memory:
            descriptor = self._descriptors[segment.number] if self._descriptors else None
            self.peer_memory[segment.number] = system.open_memory(
                segment.size, segment.name, descriptor
            )
            if descriptor is not None:
                os.close(descriptor)

    def send_waiting(self, message: Message) -> None:
        """For the worker and the planner, which may wait."""
        self.post(message)
        while not self.flush():
            select.select([], [self.socket], [])

    def receive_waiting(self, timeout_s: float | None = None) -> list[Any]:
        select.select([self.socket], [], [], timeout_s)
        return self.receive()


class Bell:
    """Wakes a thread that waits on sockets."""

    def __init__(self) -> None:
        self.socket, self._button = system.socket_pair()
        self.socket.setblocking(False)
        self._button.setblocking(False)

    def ring(self) -> None:
        try:
            self._button.send(b"!")
        except OSError:
            pass  # It is ringing already, or nobody listens any more.

    def silence(self) -> None:
        self.socket.recv(4096)

    def close(self) -> None:
        self._button.close()
        self.socket.close()
