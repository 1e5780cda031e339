"""Messages over a socket, with neither sending nor receiving ever waiting."""

import mmap
import pickle
import select
import socket
from collections import deque
from typing import Any, NamedTuple

from .._vocabulary.messages import KINDS, Segment
from . import system
from .memory import Arena

_HEADER = 8


class _Parcel(NamedTuple):
    data: bytes
    descriptors: list[int]
    sent: list[int]


class Channel:
    """One end of a private socket pair. Its owner locks it; the two directions are independent.

    Segments of `arena` are shown to the peer ahead of any message that could mention them.
    """

    def __init__(self, sock: socket.socket, arena: Arena) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.peer_memory: dict[int, mmap.mmap] = {}
        self._arena = arena
        self._shown = 0
        self._posted: list[tuple[Any, ...]] = []
        self._parcels: deque[_Parcel] = deque()
        self._inbox = bytearray()
        self._descriptors: list[int] = []

    def post(self, message: tuple[Any, ...]) -> None:
        """Queue a message for the next `flush`."""
        self._posted.append((type(message).__name__, *message))

    def post_first(self, message: tuple[Any, ...]) -> None:
        """Queue a message ahead of the others that wait for the next `flush`."""
        self._posted.insert(0, (type(message).__name__, *message))

    def has_posted(self) -> bool:
        return bool(self._posted)

    def flush(self) -> bool:
        """Send what the socket has room for, and say whether that was everything."""
        if self._posted:
            while self._shown < len(self._arena.segments):
                segment = self._arena.segments[self._shown]
                notice = ("Segment", self._shown, len(segment.memory), segment.name)
                self._wrap([notice], [] if segment.descriptor is None else [segment.descriptor])
                self._shown += 1
            self._wrap(self._posted, [])
        try:
            while self._parcels:
                data, descriptors, sent = self._parcels[0]
                done = sum(sent)
                if done == len(data):
                    self._parcels.popleft()
                    continue
                # The count is stored by the call that sends, so that a KeyboardInterrupt cannot
                # come between the two and have the bytes sent twice.
                rest = memoryview(data)[done:] if done else data
                sent.extend(system.send(self.socket, rest, [] if done else descriptors))
        except BlockingIOError:
            return False
        except OSError:
            self._parcels.clear()  # The peer has gone, which the reading side will report.
        return True

    def _wrap(self, messages: list[tuple[Any, ...]], descriptors: list[int]) -> None:
        body = pickle.dumps(messages, 5)
        parcel = _Parcel(len(body).to_bytes(_HEADER) + body, descriptors, [])
        # Signals are handled after calls, and these two statements contain none.
        self._parcels += (parcel,)
        del messages[:]

    def receive(self) -> list[Any]:
        """Give the messages that have arrived. Raises EOFError once the peer has gone."""
        messages: list[Any] = []
        inbox = self._inbox
        while not messages:
            try:
                data = system.receive(self.socket, self._descriptors)
            except BlockingIOError:
                break
            except OSError:
                raise EOFError from None
            if not data:
                raise EOFError
            inbox += data
            while len(inbox) >= (end := _HEADER + int.from_bytes(inbox[:_HEADER])):
                for fields in pickle.loads(inbox[_HEADER:end]):
                    message = tuple.__new__(KINDS[fields[0]], fields[1:])
                    if type(message) is Segment:
                        self.peer_memory[message.number] = system.open_memory(
                            message.size, message.name, self._descriptors
                        )
                    else:
                        messages.append(message)
                del inbox[:end]
        return messages

    def send_waiting(self, message: tuple[Any, ...]) -> None:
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
        self.socket, self._button = socket.socketpair()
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
