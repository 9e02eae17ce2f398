"""Stands in for MPICH's mpiexec: `distant_ranks.py DELAY_MS -n N PROGRAM...`. It needs root.

Each rank gets a network namespace of its own, with one interface. This process carries the packets
between them and delays each, since not every kernel has netem. Nothing else can be reached.
"""

import ctypes
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

NEW_NETWORK, SET_INTERFACE, BARE_PACKETS = 0x40000000, 0x400454CA, 0x1001
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "wire",
}


def enter_namespace(*commands):
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "can't make a network namespace")
    interface = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(interface, SET_INTERFACE, struct.pack("16sH22x", b"wire", BARE_PACKETS))
    for command in ("link set lo up", *commands):
        subprocess.run(["ip", *command.split()], check=True)
    return interface


def main(delay_ms, _, size, *program):
    interfaces, namespaces = [], []
    for rank in range(int(size)):
        address = f"address add 192.0.2.{rank + 1}/24 dev wire"
        interfaces.append(enter_namespace(address, "link set wire mtu 9000 up"))
        namespaces.append(f"/proc/{os.getpid()}/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}")
    enter_namespace()
    enter = f'all=({" ".join(namespaces)}); exec nsenter --net="${{all[PMI_RANK]}}" "$@"'
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", size, "-hosts", "127.0.0.1"]
    job = subprocess.Popen([*mpiexec, "bash", "-c", enter, "", *program], env=os.environ | OVER_TCP)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: job.send_signal(number))

    under_way, carried = deque(), 0
    while job.poll() is None:
        pause = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.05
        for interface in select.select(interfaces, [], [], pause)[0]:
            under_way.append((time.monotonic() + float(delay_ms) / 1e3, os.read(interface, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            packet = under_way.popleft()[1]
            if packet[0] >> 4 == 4 and 0 < packet[19] <= len(interfaces):  # by its IPv4 address
                with suppress(OSError):
                    carried += os.write(interfaces[packet[19] - 1], packet)
    if os.environ.get("SHOW_BYTES_CARRIED"):
        print(f"{carried} bytes went between the namespaces", file=sys.stderr)
    return job.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
