"""Has rank 0 alone run the commands that the program starts.

Each other rank starts a stand-in, which gives the same output and ends with the same status. So
their `Popen`s have real pipes and a real process to wait for or to kill.
"""

import inspect
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import Any

from starloom._core import arrays as native
from starloom.arrays.ranks.files import changing, is_shared
from starloom.arrays.ranks.job import job, on_first
from starloom.arrays.ranks.naming import is_given, library_frames, path_of

_HEADER = struct.Struct("=ii")  # a stream and a length, or 0 and the status
_STAND_IN = """
import os, signal, struct, sys, threading
def drain():
    while os.read(0, 1 << 16): pass
threading.Thread(target=drain, daemon=True).start()
signal.signal(signal.SIGPIPE, signal.SIG_DFL), signal.signal(signal.SIGINT, signal.SIG_DFL)
feed = open(int(sys.argv[1]), "rb")
while header := feed.read(8):
    stream, number = struct.unpack("=ii", header)
    if not stream:
        number < 0 and os.kill(os.getpid(), -number)
        os._exit(number)
    data = feed.read(number)
    while data: data = data[os.write(stream, data) :]
os._exit(1)
"""
_KEPT = ("stdin", "stdout", "stderr", "bufsize", "text", "universal_newlines", "encoding", "errors")
_SAME_GROUP = ("start_new_session", "process_group")
_TAGS, _POLL_S = 32_000, 0.005

_lock = threading.Lock()  # rank 0 holds it while it sends
_running: set[int] = set()  # on rank 0, the tags of the children whose end has not been sent
_stand_ins: dict[threading.Thread, "subprocess.Popen[Any]"] = {}
_started = 0


def install() -> None:
    subprocess.Popen.__init__ = _popen(subprocess.Popen.__init__)  # type: ignore[method-assign]
    os.system = _system(os.system)


def finish() -> None:
    """Collective. Rank 0's children go on, and their stand-ins end."""
    for process in _stand_ins.copy().values():
        process.kill()
    for tag in _running.copy():
        _send(tag, 0, 0)
    for thread in _stand_ins.copy():
        thread.join()


def _is_programs(command: Any, caller: FrameType) -> bool:
    """A library's own commands, such as a compiler, are each rank's, unless given a path."""
    if not native.splits_here() or (frames := library_frames(caller)) is None:
        return False
    words = [*map(str, command)] if isinstance(command, list | tuple) else [str(command)]
    packages = {str(each.f_globals.get("__name__")).partition(".")[0] for each in frames}
    if "starloom" in packages:
        return False
    is_direct = packages <= {"subprocess", "os", "asyncio"}
    paths = (str(path_of(word)) for word in words[1:])
    return (is_direct or is_given(paths, frames[-1])) and is_shared("a child process", *words)


def _system(usual: Callable[..., int]) -> Any:
    @wraps(usual)
    def system(command: Any) -> int:
        if not _is_programs(command, sys._getframe(1)):
            return usual(command)
        return on_first("os.system", partial(usual, command))

    return system


def _popen(usual: Callable[..., None]) -> Any:
    @wraps(usual)
    def start(process: "subprocess.Popen[Any]", *args: Any, **options: Any) -> None:
        global _started
        command: Any = args[0] if args else options.get("args")
        if not _is_programs(command, sys._getframe(1)):
            return usual(process, *args, **options)
        with changing():
            on_first("a child process", partial(usual, process, *args, **options))
        _started += 1
        if not job.rank:
            return _pass_on(process, _started % _TAGS)
        given = inspect.signature(usual).bind(process, *args, **options).arguments
        kept = {name: given[name] for name in _KEPT + _SAME_GROUP if name in given}
        if kept.get("stdin") is None:
            kept["stdin"] = subprocess.DEVNULL
        feed, into = os.pipe()
        stand_in = [sys.executable, "-I", "-S", "-c", _STAND_IN, str(feed)]
        usual(process, stand_in, pass_fds=[feed], **kept)
        os.close(feed)
        process.args = command
        thread = threading.Thread(target=_feed, args=(into, _started % _TAGS), daemon=True)
        with _lock:
            _stand_ins[thread] = process
            native.let_threads_run(True)
        return thread.start()

    return start


def _pass_on(process: "subprocess.Popen[Any]", tag: int) -> None:
    """Puts a thread between each of the child's pipes and the program."""
    with _lock:
        _running.add(tag)
        native.let_threads_run(True)
    threads = []
    for stream, pipe in ((1, process.stdout), (2, process.stderr)):
        if pipe:
            source, (programs, target) = os.dup(pipe.fileno()), os.pipe()
            os.dup2(programs, pipe.fileno(), inheritable=False)
            os.close(programs)
            threads.append(
                threading.Thread(target=_copy, args=(source, target, stream, tag), daemon=True)
            )
    for thread in [
        *threads,
        threading.Thread(target=_end, args=(process, [*threads], tag), daemon=True),
    ]:
        thread.start()


def _copy(source: int, target: int, stream: int, tag: int) -> None:
    with suppress(BrokenPipeError):  # the child then finds its own pipe closed too
        while data := os.read(source, 1 << 16):
            _send(tag, stream, len(data), data)
            while data:
                data = data[os.write(target, data) :]
    os.close(source)
    os.close(target)


def _end(process: "subprocess.Popen[Any]", copying: list[threading.Thread], tag: int) -> None:
    try:
        ended: Any = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    except ChildProcessError:  # the program has been first
        status = process.wait()
    for thread in copying:
        thread.join()
    _send(tag, 0, status)


def _send(tag: int, stream: int, number: int, data: bytes = b"") -> None:
    with _lock:
        if tag not in _running:
            return
        for rank in range(1, job.size):
            job.comm.send(_HEADER.pack(stream, number) + data, rank, tag)
        if not stream:
            _running.remove(tag)
            native.let_threads_run(bool(_running))


def _feed(into: int, tag: int) -> None:
    stream = None
    while stream != 0:
        while not job.comm.iprobe(0, tag):  # a receive would spin
            time.sleep(_POLL_S)
        data = job.comm.recv(source=0, tag=tag)
        stream = _HEADER.unpack_from(data)[0]
        with suppress(BrokenPipeError):
            while data:
                data = data[os.write(into, data) :]
    os.close(into)
    with _lock:
        del _stand_ins[threading.current_thread()]
        native.let_threads_run(bool(_stand_ins))
