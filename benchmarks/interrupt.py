"""How long after the last running task ends does Ctrl-C raise, with a full queue?"""

import os
import signal
import threading
import time

from harness import WORKERS, Targets, medians, options, require, show

import starloom as sl


def milliseconds_to_raise() -> float:
    ends: list[float] = []

    @sl.task
    def nap() -> None:
        time.sleep(0.03)
        ends.append(time.perf_counter())

    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with sl.Runtime(WORKERS, cuda=0, opencl=0):
            for _ in range(1_000_000):
                nap()
    except KeyboardInterrupt:
        pass
    require(len(ends) < 100, "tasks went on starting after Ctrl-C")
    return (time.perf_counter() - ends[-1]) * 1e3


def main() -> None:
    chosen = options(__doc__, rounds=9)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    figures = medians({"Starloom": milliseconds_to_raise}, chosen.rounds)
    show("from the last task's end to KeyboardInterrupt (ms)", figures)
    targets = Targets(enforced=not chosen.smoke)
    targets.at_most("delay (ms)", figures["Starloom"], 200)
    targets.report()


if __name__ == "__main__":
    main()
