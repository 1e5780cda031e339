"""Sends messages between two processes over a non-blocking socket.

Messages go in batches, each encoded with msgpack and preceded by its length. Large tensors stay in
shared memory, and a message only says where they lie.
"""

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

_HEADER_BYTES = 8
# macOS reports a full socket with these errors when a file descriptor is being sent.
_SOCKET_FULL = errno.EMSGSIZE, errno.ENOBUFS
_NO_DESCRIPTORS = array("i")
# The hooks pickle the exception that a job may end with, which msgpack cannot encode.
_encode = msgspec.msgpack.Encoder(enc_hook=pickle.dumps).encode
_decode = msgspec.msgpack.Decoder(
    list[Submit | Ended | Tokens | Release | Cancel | Pickled],
    dec_hook=lambda _, data: pickle.loads(data),
).decode


class _Parcel(NamedTuple):
    """One encoded batch of messages. `sent` has the number of bytes that each send took."""

    data: bytes
    descriptors: list[int]
    sent: list[int]


class Channel:
    """One end of a private socket pair.

    The owner does any locking. Sending and receiving are independent of each other. Each new
    segment of `arena` is announced to the peer before any message that could refer to it.

    A KeyboardInterrupt must neither lose bytes nor repeat them. Python runs signal handlers only
    around calls and loops. So a socket call's result is stored by the same `extend` call that
    triggers it, and is then moved on by statements that contain no call or loop.
    """

    def __init__(self, sock: socket.socket, arena: Arena, outbox: list[Any] | None = None) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.peer_memory: dict[int, mmap.mmap] = {}
        self.mail: deque[Any] = deque()
        """The messages that `read` has decoded and the owner has yet to take."""
        self._arena = arena
        self._segments_announced = 0
        self._posted = [] if outbox is None else outbox
        self._parcels: deque[_Parcel] = deque()
        self._inbox = bytearray()
        self._received: list[system.Received] = []
        self._descriptors = array("i")
        """The file descriptor of each of the peer's segments. Windows uses names instead."""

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
            while self._segments_announced < len(self._arena.segments):
                segment = self._arena.segments[self._segments_announced]
                notice = NewSegment(self._segments_announced, len(segment.memory), segment.name)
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
            if error.errno in _SOCKET_FULL:
                return False
            self._parcels.clear()  # The peer has gone, which the reading side will report.
        return True

    def _wrap(self, messages: list[Message], descriptors: list[int]) -> None:
        body = _encode(
            [m if isinstance(m, Compact) else Pickled(pickle.dumps(m)) for m in messages]
        )
        parcel = _Parcel(len(body).to_bytes(_HEADER_BYTES) + body, descriptors, [])
        is_notice = messages is not self._posted
        self._parcels += (parcel,)
        self._segments_announced += is_notice
        del messages[:]

    def read(self) -> None:
        """Add the messages that have arrived to `mail`. Raises EOFError once the peer has gone."""
        inbox, received = self._inbox, self._received
        while True:
            if received:
                data, controls, *_ = received[0]
                descriptors = (
                    array("i", b"".join([c[2] for c in controls])) if controls else _NO_DESCRIPTORS
                )
                if not data:
                    raise EOFError
                inbox += data
                self._descriptors += descriptors
                del received[0]
            while len(inbox) >= (end := _HEADER_BYTES + int.from_bytes(inbox[:_HEADER_BYTES])):
                messages: list[Any] = _decode(inbox[_HEADER_BYTES:end])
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
        """Send a message, waiting for room. Only the worker and the planner may wait like this."""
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
            pass  # The bell is ringing already, or nobody listens any more.

    def silence(self) -> None:
        self.socket.recv(4096)

    def close(self) -> None:
        self._button.close()
        self.socket.close()
