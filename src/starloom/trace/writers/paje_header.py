"""The definitions that open a Paje file, with StarPU's ids, aliases and field order."""

from collections.abc import Iterator

from starloom.trace.paje_names import SIGNATURE, WORKER_STATES

DESTROY, EVENT, SET_STATE, PUSH_STATE, POP_STATE, SET_VARIABLE = range(8, 14)
END_LINK, SET_TASK, START_MESSAGE, START_COPY = 19, 20, 23, 24

_DEFINE = "Alias Type Name"
_CHANGE = "Time Container Type Value"
_LINK = "Time Type Container Value"
_DATUM = "Handle HName X Y"
_TASK = "Size Params Footprint Tag JobId SubmitOrder Priority GFlop X Y Iteration Subiteration"
_EVENTS = {
    1: ("DefineContainerType", _DEFINE),
    2: ("DefineEventType", _DEFINE),
    3: ("DefineStateType", _DEFINE),
    4: ("DefineVariableType", _DEFINE),
    5: ("DefineLinkType", "Alias Type StartContainerType EndContainerType Name"),
    6: ("DefineEntityValue", f"{_DEFINE} Color"),
    7: ("CreateContainer", "Time Alias Type Container Name"),
    DESTROY: ("DestroyContainer", "Time Name Type"),
    EVENT: ("NewEvent", _LINK),
    SET_STATE: ("SetState", _CHANGE),
    PUSH_STATE: ("PushState", _CHANGE),
    POP_STATE: ("PopState", "Time Container Type"),
    SET_VARIABLE: ("SetVariable", _CHANGE),
    END_LINK: ("EndLink", f"{_LINK} EndContainer Key"),
    SET_TASK: ("SetState", f"{_CHANGE} {_TASK} NumaNodes"),
    START_MESSAGE: ("StartLink", f"{_LINK} StartContainer Key MPITAG MPIType Priority {_DATUM}"),
    START_COPY: ("StartLink", f"{_LINK} StartContainer Key {_DATUM}"),
}

_TYPES = """\
1 MPIP 0 "MPI Program"
1 P MPIP "Program"
1 Mn P "Memory Node"
1 T Mn "Thread"
1 UT P "User Thread"
1 Mm Mn "Memory Manager"
1 W T "Worker"
1 MPICt P "MPI Communication Thread"
1 Sc P "Scheduler State"
2 Ev Mm "Eviction"
3 WS W "Worker State"
3 US UT "User Thread State"
3 CtS MPICt "Communication Thread State"
3 MS Mm "Memory Node State"
3 Mk UT "Mark"
4 nsubmitted Sc "Number of Submitted Uncompleted Tasks"
4 nready Sc "Number of Ready Tasks"
4 bwi_mm Mm "Bandwidth In (MB/s)"
4 bwo_mm Mm "Bandwidth Out (MB/s)"
4 bwi_mpi MPICt "Bandwidth In (MB/s)"
4 bwo_mpi MPICt "Bandwidth Out (MB/s)"
5 MPIL MPIP MPICt MPICt "MPI communication"
5 F P Mm Mm "Intra-node data Fetch"
5 TF P Mm Mm "Intra-node data TaskPreFetch"
5 PF P Mm Mm "Intra-node data PreFetch"
5 IF P Mm Mm "Intra-node data IdleFetch"\
"""

_WAITING, _MOVING, _OTHER = "0.85 0.85 0.85", "0.2 0.5 0.9", "0.9 0.6 0.2"
_COLOURS = {"I": _WAITING, "Sl": _WAITING, "Fi": _MOVING, "Po": _MOVING}


def header() -> Iterator[str]:
    yield SIGNATURE
    for number, (kind, fields) in _EVENTS.items():
        yield f"%EventDef Paje{kind} {number}"
        value = "double" if number == SET_VARIABLE else "string"
        types = {"Time": "date", "Color": "color", "Value": value}
        yield from (f"%\t{field} {types.get(field, 'string')}" for field in fields.split())
        yield "%EndEventDef"
    for line in _TYPES.splitlines():
        words, name = line.split(' "')
        yield "\t".join([*words.split(), f'"{name}'])
    for alias, name in WORKER_STATES.items():
        yield f'6\t{alias}\tWS\t{name}\t"{_COLOURS.get(alias, _OTHER)}"'
