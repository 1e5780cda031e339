"""A GPU that is always behind, and finishes nothing that has not been flushed."""

import collections
import ctypes
from dataclasses import dataclass

from OpenGL import GL


@dataclass
class Work:
    polls_left: int
    is_flushed: bool = False
    has_ended: bool = False

    def poll(self):
        self.polls_left -= self.is_flushed
        return self.polls_left < 0


class StrictDriver:
    def __init__(self, find, get_integer):
        self._find, self._get_integer = find, get_integer
        self.latency = 2
        """How many times a flushed fence or query is polled before it passes."""
        self.is_software = False
        """Whether to own up to being llvmpipe, whose reads wait however they are made."""
        self.answers = {}
        """What a function gives in place of the driver's answer."""
        self.calls, self.alive = collections.Counter(), collections.Counter()
        self.bytes_read = 0
        self._work, self._unfenced, self._buffers = {}, set(), {}

    def find(self, name, signature):
        real, short = self._find(name, signature), name[2:].removesuffix("EXT")
        assert short not in ("Finish", "GetError", "GetBufferSubData", "GetTexImage")

        def checked(*arguments):
            self.calls[short] += 1
            for verb, change in (("Gen", 1), ("Create", 1), ("Delete", -1), ("Fence", 1)):
                if short.startswith(verb) and self.answers.get(short, 1):
                    self.alive[short.removeprefix(verb)] += change
            if short in self.answers and short != "ClientWaitSync":
                return self.answers[short]
            return getattr(self, f"_{short}", lambda real, *a: real(*a))(real, *arguments)

        return checked

    def _bound(self, binding):
        name = ctypes.c_int()
        self._get_integer(binding, ctypes.byref(name))
        return name.value

    def _use(self, binding):
        buffer = self._bound(binding)
        assert buffer, "stall: a transfer through client memory"
        self.assert_idle(buffer)
        self._unfenced.add(buffer)

    def assert_idle(self, buffer):
        work = self._buffers.get(buffer)
        assert buffer not in self._unfenced and (not work or work.has_ended), "stall: buffer in use"

    def _GetString(self, real, name):
        if name == GL.GL_RENDERER:
            return b"llvmpipe (LLVM 15)" if self.is_software else b"zink (llvmpipe (LLVM 15))"
        return real(name)

    def _ReadPixels(self, real, x, y, width, height, layout, kind, offset):
        if (buffer := self._bound(GL.GL_PIXEL_PACK_BUFFER_BINDING)) or not self.is_software:
            if offset:  # It goes on with a transfer that has just begun.
                self._unfenced.remove(buffer)
            self._use(GL.GL_PIXEL_PACK_BUFFER_BINDING)
        self.bytes_read += width * height * (4 if kind == GL.GL_UNSIGNED_BYTE else 16)
        real(x, y, width, height, layout, kind, offset)

    def _CopyBufferSubData(self, real, *arguments):
        self._use(GL.GL_PIXEL_PACK_BUFFER_BINDING)
        real(*arguments)

    def _TexSubImage2D(self, real, *arguments):
        self._use(GL.GL_PIXEL_UNPACK_BUFFER_BINDING)
        real(*arguments)

    def _MapBufferRange(self, real, target, *arguments):
        packing = target == GL.GL_PIXEL_PACK_BUFFER
        self.assert_idle(
            self._bound(
                GL.GL_PIXEL_PACK_BUFFER_BINDING if packing else GL.GL_PIXEL_UNPACK_BUFFER_BINDING
            )
        )
        return real(target, *arguments)

    def _DeleteBuffers(self, real, count, names):
        self._buffers.pop(names[0], None)
        self._unfenced.discard(names[0])
        real(count, names)

    def _FenceSync(self, real, *arguments):
        work = self._work[fence := real(*arguments)] = Work(self.latency)
        while self._unfenced:
            self._buffers[self._unfenced.pop()] = work
        return fence

    def _Flush(self, real):
        for work in self._work.values():
            work.is_flushed = True
        real()

    def _ClientWaitSync(self, real, fence, flags, timeout):
        assert timeout == 0, "stall: waiting on a fence"
        work = self._work[fence]
        if not work.poll() or real(fence, flags, 0) == GL.GL_TIMEOUT_EXPIRED:
            return GL.GL_TIMEOUT_EXPIRED
        work.has_ended = True
        return self.answers.get("ClientWaitSync", GL.GL_ALREADY_SIGNALED)

    def _QueryCounter(self, real, query, target):
        self._work["query", query] = Work(self.latency)
        real(query, target)

    def _GetQueryObjectui64v(self, real, query, what, result):
        work = self._work["query", query]
        if what == GL.GL_QUERY_RESULT:
            assert work.has_ended, "stall: asking for a result that is not there"
        if work.has_ended or work.poll():
            real(query, what, result)
            work.has_ended = bool(result._obj.value) or work.has_ended
