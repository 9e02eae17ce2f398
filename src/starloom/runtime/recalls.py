"""Takes borrowed cores back from libraries such as OpenMP, whose limit only its own thread can set.

The borrower does so at its next line of Python.
"""

import sys
import threading
from types import CodeType, FrameType

from starloom import _core

if sys.version_info < (3, 12):

    def pass_on() -> None:
        for thread in _core.recalled_threads():
            _core.heed_recall_at_next_line(thread)

else:
    _TOOLS = (4, 3)  # those that Python has not set aside for any kind of tool
    _lock = threading.RLock()
    _watched: set[tuple[int, CodeType]] = set()

    def pass_on() -> None:
        monitoring = sys.monitoring
        with _lock:
            usable = [tool for tool in _TOOLS if monitoring.get_tool(tool) in (None, __name__)]
            for thread in _core.recalled_threads() if usable else ():
                if monitoring.get_tool(tool := usable[0]) is None:
                    monitoring.use_tool_id(tool, __name__)
                    monitoring.register_callback(tool, monitoring.events.LINE, _on_line)
                frame: FrameType | None = sys._current_frames().get(thread)
                while frame:
                    _watched.add((tool, frame.f_code))
                    monitoring.set_local_events(tool, frame.f_code, monitoring.events.LINE)
                    frame = frame.f_back

    def _on_line(_code: CodeType, _line: int) -> None:
        _core.heed_recall()
        with _lock:
            while _watched and not _core.recalled_threads():
                sys.monitoring.set_local_events(*_watched.pop(), 0)
