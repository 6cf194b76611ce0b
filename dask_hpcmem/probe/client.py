"""A process's own end of its probe: starts it, sends it edges, and passes on its answers."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from typing import IO

from dask_hpcmem.probe.coarseness import EXPECTED_FOR
from dask_hpcmem.probe.frames import encode
from dask_hpcmem.probe.messages import (
    CLOSELY,
    FIRST_SLOT,
    FIRST_TICKET,
    PIPE_SIZE,
    STACKS_SENT,
    STACKS_WANTED,
    UNDER_WAY,
    Activity,
    Channels,
    Close,
    Edge,
    Enter,
    Message,
    Pass,
    ProbeSettings,
    Request,
    Resync,
    Seen,
    Start,
    Stop,
    pack,
)
from dask_hpcmem.probe.process import PROBE_MARK, OwnMemory, read_or_empty
from dask_hpcmem.probe.shared_memory import shared_memory
from dask_hpcmem.probe.sidecar import Probe
from dask_hpcmem.probe.stacks import place_of, taking_entries_of

# It skips site-packages and our package's exports, to start in 30 ms. Our path is for psutil.
_PROGRAM = (
    "import sys; package = sys.modules['dask_hpcmem'] = type(sys)('dask_hpcmem'); "
    "package.__path__ = sys.argv[1:2]; sys.path += sys.argv[2:]; "
    f"from {PROBE_MARK} import main; main()"
)
_PR_SET_PTRACER = 0x59616D61
_START_TIMEOUT = 20.0
_STOP_TIMEOUT = 3.0

#: The seconds in which a task can take no memory to speak of.
QUICK = 0.001
#: An activity's token, then the time, its thread's CPU time and what was read, if anything.
Started = tuple[int, float, float, Edge | None]


class ProbeClient:
    """Thread-safe. Nothing here waits for the probe, but for `open` and `close`.

    Parameters
    ----------
    on_answer
        Takes a `Request`'s ticket and an encoded frame; called from a thread.
    on_problem
        Takes the rest of a sentence that begins with the probe.
    reset_peak
        Drop the kernel's high-water mark at every edge.
    slots
        How many chunks may say at once which item they are at.

    Attributes
    ----------
    resets_peak
        Whether the mark is reset: it was asked for, and the system allows it.
    positions
        An integer for each slot, which the probe reads at every look.
    """

    def __init__(
        self,
        settings: ProbeSettings,
        on_answer: Callable[[int, bytes], None],
        on_problem: Callable[[str], None],
        *,
        reset_peak: bool = False,
        slots: int = 0,
    ) -> None:
        self._settings = settings
        self._on_answer = on_answer
        self._on_problem = on_problem
        self._clock_offset = settings["clock_offset"]
        self._memory = OwnMemory(reset_peak, self._clock_offset)
        self.resets_peak = self._memory.resets
        self._shared_file = shared_memory("dask-hpcmem", 8 * (FIRST_SLOT + slots))
        self._shared = memoryview(mmap.mmap(self._shared_file, 0)).cast("q")
        self.positions = self._shared[FIRST_SLOT:]

        self._lock = threading.Lock()
        self._tokens = itertools.count()
        self._under_way: dict[int, Activity] = {}
        self._threads: set[int] = set()
        self._users_code_began = float("-inf")
        self._messages = self._doorbell = -1
        self._lost_messages = self._fell_behind = False

        self._process: subprocess.Popen[bytes] | None = None
        self._answered = threading.Event()
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._run, name="probe-answers", daemon=True)

    def open(self) -> None:
        """Start the probe, and wait until it is sampling."""
        self._reader.start()
        self._answered.wait(_START_TIMEOUT)

    def close(self) -> None:
        """Stop the probe, and wait for its last answer."""
        self._closing.set()
        with self._lock:
            self._write(Close)
            self._disconnect()
        self._reader.join(_STOP_TIMEOUT)
        if self._process:
            self._process.kill()  # one that hangs on its file system
        with self._lock:
            self._memory.close()
        os.close(self._shared_file)

    def now(self) -> float:
        """The present on the run's axis."""
        return time.monotonic() + self._clock_offset

    def start(self, activity: Activity, *, quick: bool = False) -> Started:
        """Mark the start of an activity, in its own thread.

        Memory may not be read for one that is expected to be ``quick``, which costs far less.
        """
        with self._lock:
            if self._lost_messages:
                self._resync()
            token, is_new = next(self._tokens), activity.thread not in self._threads
            if quick and not (is_new or self.resets_peak or self._shared[CLOSELY]):
                now, cpu, edge = time.monotonic() + self._clock_offset, time.thread_time(), None
                self._write(Enter, token, now, cpu, activity[:])
            else:
                edge = self._memory.read()
                now, cpu = edge.time, edge.cpu
                self._write(Start, token, edge[:], activity[:])
            self._under_way[token] = activity
            self._shared[UNDER_WAY] += not activity.minor
            if is_new:  # the probe must begin to follow it
                self._threads.add(activity.thread)
                self._ring()
            if activity.has_users_code:
                if now > self._users_code_began + EXPECTED_FOR:  # the probe has relaxed
                    self._ring()
                self._users_code_began = now
        return token, now, cpu, edge

    def stop(self, token: int) -> Edge:
        """Mark the end of an activity, in its own thread."""
        with self._lock:
            self._shared[UNDER_WAY] -= not self._under_way.pop(token).minor
            if self._lost_messages:
                self._resync()
            edge = self._memory.read()
            self._write(Stop, token, edge[:])
        return edge

    def let_pass(self, started: Started) -> bool:
        """In place of `stop`, if a task was as quick as expected."""
        token, began, _, edge = started
        if edge or (now := time.monotonic() + self._clock_offset) > began + QUICK:
            return False
        with self._lock:
            del self._under_way[token]
            self._shared[UNDER_WAY] -= 1
            self._write(Pass, token, now)
        return True

    def send(self, message: Message, *, at_once: bool = False) -> None:
        """Send any other message. The probe reads it within 0.4 s, or else ``at_once``."""
        with self._lock:
            self._write(type(message), *message)
            if at_once:
                self._ring()

    def watch_closely(self, on: bool) -> None:
        """Have the probe look as often as it can whatever is running; or end that."""
        with self._lock:
            self._shared[CLOSELY] = on
            self._ring()

    def _ring(self) -> None:
        if self._doorbell >= 0:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                os.write(self._doorbell, b".")

    def _send_stacks(self) -> None:
        now, frames = self.now(), sys._current_frames()
        seen = [
            (token, place_of(taking_entries_of(frames.get(activity.ident))))
            for token, activity in self._under_way.copy().items()
            if activity.ident
        ]
        del frames  # which would keep alive what a function that returns lets go
        with self._lock:
            for token, place in seen:
                self._write(Seen, token, now, place[:])
        self._shared[STACKS_SENT] += 1

    def _resync(self) -> None:
        self._lost_messages = False
        edge = self._memory.read()._replace(exact=False)
        self._write(Resync)
        for token, activity in self._under_way.items():
            self._write(Start, token, edge[:], activity._replace(late=True)[:])

    def _write(self, kind: type[Message], *fields: object) -> None:
        data = pack(kind, fields)
        if self._messages >= 0:
            try:
                os.write(self._messages, data)
            except BrokenPipeError:
                pass  # the reader is about to notice
            except BlockingIOError:
                self._lost_messages = True
                if not self._fell_behind:
                    self._fell_behind = True
                    self._on_problem("fell behind, so some tasks were not measured.")

    def _run(self) -> None:
        """Serve the probe's process; if that is lost, the same loop in a thread."""
        try:
            self._serve(self._start_process)
            assert self._process
            code = self._process.wait()
            cause = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        except OSError as error:
            cause = f"could not start ({error})"
        news = f"{cause}. A thread samples instead, which sees nothing while a task holds the GIL."
        # Not at once: when a whole job is killed, the probe may go a moment before its worker.
        telling = threading.Timer(1.0, self._on_problem, [news])
        telling.daemon = True
        try:
            if not self._closing.is_set():
                telling.start()
                self._serve(self._start_thread)
        except (OSError, RuntimeError) as error:
            self._on_problem(f"has no stand-in ({error}), so nothing more is recorded.")
        finally:
            telling.cancel()
            self._answered.set()

    def _serve(self, start_probe: Callable[[Channels], None]) -> None:
        """Pass on a probe's answers until it ends. ``start_probe`` closes the probe's pipes."""
        (messages, to_messages), (doorbell, to_doorbell), (from_answers, answers) = (
            os.pipe() for _ in range(3)
        )
        try:
            with open(from_answers, "rb") as lines:
                with self._lock:
                    self._connect(to_messages, to_doorbell)
                start_probe(Channels(messages, doorbell, answers, self._shared_file))
                self._pass_on(lines)
        finally:
            with self._lock:
                self._disconnect()

    def _pass_on(self, lines: IO[bytes]) -> None:
        for line in lines:
            if line == STACKS_WANTED:
                self._send_stacks()
            elif line.endswith(b"\n"):
                ticket, _, frame = line.partition(b" ")
                self._on_answer(int(ticket), frame)
                self._answered.set()

    def _start_process(self, channels: Channels) -> None:
        arguments = [os.path.dirname(os.path.dirname(__file__)), *filter(None, sys.path)]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=channels,
            )
        finally:
            _close_pipes(channels)
        _let_read_our_stacks(self._process.pid)
        assert self._process.stdin
        with self._process.stdin as settings:
            settings.write(encode([self._settings, channels, find_py_spy()]))

    def _start_thread(self, channels: Channels) -> None:
        def sample() -> None:
            try:
                Probe(self._settings, channels, signals=[], py_spy=None).run()
            finally:
                _close_pipes(channels)

        threading.Thread(target=sample, name="probe", daemon=True).start()

    def _connect(self, messages: int, doorbell: int) -> None:
        self._messages, self._doorbell = messages, doorbell
        self._shared[STACKS_SENT] = 0
        os.set_blocking(messages, False)
        os.set_blocking(doorbell, False)
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(messages, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        if self._closing.is_set():
            self._disconnect()
        else:
            self._resync()
            self._write(Request, FIRST_TICKET, 100)

    def _disconnect(self) -> None:
        if self._messages >= 0:
            # The doorbell last, since its end has the probe read the messages one last time.
            os.close(self._messages)
            os.close(self._doorbell)
        self._messages = self._doorbell = -1


def find_py_spy() -> str | None:
    """A batch job may run our Python without its environment's folder on ``PATH``."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def _close_pipes(channels: Channels) -> None:
    for descriptor in (channels.messages, channels.doorbell, channels.answers):
        os.close(descriptor)


def _let_read_our_stacks(probe: int) -> None:
    """Under Yama's usual setting, only a process that we name, and its children, may."""
    if read_or_empty("/proc/sys/kernel/yama/ptrace_scope").strip() == b"1":
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(probe), 0, 0, 0)
