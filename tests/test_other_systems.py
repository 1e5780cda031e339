"""The macOS and Windows branches, as far as they can be run on Linux."""

import ctypes
import importlib.util
import mmap
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from asyncinfer._transport import channel, memory, system, tensors
from asyncinfer._vocabulary import messages

from .helpers import assert_identical, floats


@pytest.fixture
def become(monkeypatch):
    def become(platform):
        spec = importlib.util.spec_from_file_location("other_system", system.__file__)
        module = importlib.util.module_from_spec(spec)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            spec.loader.exec_module(module)
        module.sys = mock.Mock(
            platform=platform, executable="venv.exe", _base_executable="real.exe"
        )
        module.ctypes = mock.Mock(
            wraps=ctypes, windll=mock.Mock(), CDLL=mock.Mock(), c_uint32=ctypes.c_uint32
        )
        named = {}
        if platform == "win32":  # Mappings of one name are one mapping.
            module.mmap = mock.Mock()
            module.mmap.mmap = lambda _, size, tagname: named.setdefault(
                tagname, mmap.mmap(-1, size)
            )
        for user in (channel, memory):
            monkeypatch.setattr(user, "system", module)
        return module

    return become


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_tensors_cross_a_channel(become, platform):
    other, arena, (near, far) = become(platform), memory.Arena(), socket.socketpair()
    with near, far:
        sender, receiver = channel.Channel(near, arena), channel.Channel(far, memory.Arena())
        sent = {
            "small": floats(3),
            "large": floats(3000, 3000),
            "text": np.array(["a" * 10**6], object),
            "map": {"a" * 10**6: 1},
        }
        sender.post(
            messages.Example(1, {name: tensors.pack(value, arena) for name, value in sent.items()})
        )
        assert not sender.flush()
        while not (mail := receiver.receive()):
            sender.flush()
    assert_identical(
        {n: tensors.unpack(p, receiver.peer_memory) for n, p in mail[0].feeds.items()}, sent
    )
    assert other.current_core() == -1 and other.usable_cores() >= 1


def test_macos_lowers_a_thread_by_its_quality_of_service(become):
    other = become("darwin")
    other.lower_thread(idle=True)
    other.ctypes.CDLL(None).pthread_set_qos_class_self_np.assert_called_once_with(0x09, 0)


def test_windows_shares_the_socket_with_the_real_interpreter_and_ties_children_to_it(become):
    other, sock = become("win32"), mock.Mock()
    other.subprocess = mock.MagicMock(
        CREATE_NO_WINDOW=1, CREATE_NEW_PROCESS_GROUP=2, PIPE=subprocess.PIPE
    )
    child = other.start(["venv.exe", "-m", "worker"], {}, sock, None)
    (command,), options = other.subprocess.Popen.call_args
    assert (command[0], options["env"], options["creationflags"]) == (
        "real.exe",
        {"__PYVENV_LAUNCHER__": "venv.exe"},
        3,
    )
    sock.share.assert_called_once_with(child.pid)
    child.stdin.write.assert_called_once_with(sock.share.return_value)

    kernel, other.socket = other.ctypes.windll.kernel32, mock.Mock()
    kernel.CreateJobObjectW.return_value, other.open = 7, mock.mock_open(read_data=b"shared")
    other.inherited_socket()
    other.socket.fromshare.assert_called_once_with(b"shared")
    _, kind, limits, size = kernel.SetInformationJobObject.call_args.args
    assert (kind, size, limits.raw[16:20]) == (9, 144, b"\0\x20\0\0")  # KILL_ON_JOB_CLOSE.
