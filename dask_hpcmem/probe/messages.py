"""What a process tells its probe. Sizes are in bytes, and times are seconds on the run's axis."""

from __future__ import annotations

import marshal
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict, get_args

from dask_hpcmem.probe.frames import Header, Holdings, Place, State

PIPE_SIZE = 2**20
#: A message must fit into one atomic write to a pipe, of 4 KiB, at up to 4 bytes a character.
LONGEST_KEY, LONGEST_NAME = 600, 150
_LONGEST_MESSAGE = 4096 - 2
#: The ticket with which a client learns that its probe is up. Others come after it.
FIRST_TICKET = 1
#: The position of a chunk that is at none of its items.
NO_ITEM = -1


class ProbeSettings(TypedDict):
    """What a probe is started with."""

    header: Header
    clock_offset: float  # from time.monotonic() to the run's axis
    interval: float  # the longest time between two looks while something runs
    main_thread: int  # the one that keeps and frees results, by the kernel's number
    cgroup: str | None
    journal: str | None
    journal_size: int
    keep_journal: bool  # otherwise it stays only if something was running at the end


class Channels(NamedTuple):
    """The descriptors that join a probe to its client."""

    messages: int  # read only now and then, since waking for each would cost more than a quick task
    doorbell: int  # a byte here has the messages read at once
    answers: int  # lines of a ticket, a space and a frame
    shared: int  # memory: the integers named below, then the item that each slot's chunk is at


#: The line among the answers with which a probe asks for stacks.
STACKS_WANTED = b"?\n"
#: Places in `Channels.shared`: how many activities are under way, minor ones aside, how often
#: stacks were sent, and whether the probe is to spare no look.
UNDER_WAY, STACKS_SENT, CLOSELY, FIRST_SLOT = range(4)


class Edge(NamedTuple):
    """The process's own memory as something starts or stops in it."""

    time: float
    cpu: float  # seconds that the calling thread has run
    rss: int
    peak: int  # since the previous edge, as far as the kernel's high-water mark shows it
    exact: bool  # the mark was reset at the previous edge, or has risen since
    faults: int  # of the calling thread
    all_faults: int  # of the process


class Activity(NamedTuple):
    """A task, a transfer or a loop's chunk."""

    key: str
    prefix: str
    worker: str
    late: bool = False  # it was already under way when we began to look
    minor: bool = False  # a transfer that Dask takes to be too small to matter
    slot: int | None = None  # where a chunk says which item it is at
    thread: int = 0  # the kernel's number for the thread that runs it
    ident: int | None = None  # Python's, if the thread runs nothing else meanwhile
    function: str | None = None
    arguments: str | None = None
    input_mib: float | None = None
    file: str | None = None  # of the function, for stacks that py-spy finds without one

    @property
    def has_users_code(self) -> bool:
        """Whether it is known to call a function of the user's."""
        return self.function is not None or self.slot is not None


class Start(NamedTuple):
    """An activity has begun."""

    token: int
    edge: Edge
    activity: Activity

    @property
    def time(self) -> float:
        """That of its edge."""
        return self.edge.time


class Stop(NamedTuple):
    """The activity that began with this token has ended."""

    token: int
    edge: Edge

    @property
    def time(self) -> float:
        """That of its edge."""
        return self.edge.time


class Enter(NamedTuple):
    """In place of a `Start`, with no memory read: the task is expected to be quick."""

    token: int
    time: float
    cpu: float
    activity: Activity


class Pass(NamedTuple):
    """In place of a `Stop`: the task that entered with this token was as quick as expected."""

    token: int
    time: float


class Seen(NamedTuple):
    """Where an activity was when its probe asked."""

    token: int
    time: float
    place: Place


class Holding(NamedTuple):
    """What Dask holds has changed."""

    holdings: Holdings


class Result(NamedTuple):
    """A finished task's result is being kept."""

    key: str
    size: int
    borrowed: float  # the share of it that is its inputs' memory


class Raised(NamedTuple):
    """A task has ended with an exception of the type ``error``."""

    key: str
    prefix: str
    error: str
    refused_mib: float | None


class Estimate(NamedTuple):
    """Dask's own figures for the results that a worker holds."""

    time: float
    managed: int
    spilled: int


class SetState(NamedTuple):
    """Facts for the record that the probe cannot see for itself."""

    state: State


class Resync(NamedTuple):
    """Messages were lost. The activities under way are about to be started anew."""


class Request(NamedTuple):
    """Asks for what was recorded since the last answer; with a ticket, even if that is nothing."""

    ticket: int
    most_samples: int


class Close(NamedTuple):
    """The recording ends in good order."""


_OfActivities = Start | Stop | Enter | Pass | Seen | Result | Raised
Message = _OfActivities | Holding | Estimate | SetState | Resync | Request | Close
_KINDS = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def pack(kind: type[Message], fields: tuple[Any, ...]) -> bytes:
    """A message as bytes, after its length. Its fields must be plain: ``edge[:]`` for an `Edge`."""
    # marshal is several times as fast as pickle or JSON here. Later versions look for repeats.
    data = marshal.dumps((_NUMBERS[kind], fields), 2)
    if len(data) > _LONGEST_MESSAGE and kind in (Start, Enter):
        bare = Activity(*fields[-1])._replace(function=None, arguments=None, file=None)
        data = marshal.dumps((_NUMBERS[kind], (*fields[:-1], bare[:])), 2)
    return len(data).to_bytes(2, "little") + data


def unpack(data: bytes) -> Iterator[Message]:
    """The reverse of `pack`, for any number of whole messages."""
    end = 0
    while end < len(data):
        start = end + 2
        end = start + data[end] + (data[end + 1] << 8)
        number, fields = marshal.loads(data[start:end])
        kind = _KINDS[number]
        if kind is Start:
            yield Start(fields[0], Edge(*fields[1]), Activity(*fields[2]))
        elif kind is Stop:
            yield Stop(fields[0], Edge(*fields[1]))
        elif kind is Enter:
            yield Enter(fields[0], fields[1], fields[2], Activity(*fields[3]))
        elif kind is Seen:
            yield Seen(fields[0], fields[1], Place(*fields[2]))
        else:
            yield kind(*fields)
