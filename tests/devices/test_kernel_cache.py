"""Compiled array kernels on disk."""

import stat

import pytest

from starloom.devices.kernels.cache import KernelCache


class CountingQueue:
    identity = "one device"
    compiled = 0

    def compile(self, text):
        self.compiled += 1
        return text.encode()

    def load(self, binary):
        return binary


def test_the_cache_is_private_and_keyed_by_source_and_device(tmp_path):
    queue, folder = CountingQueue(), tmp_path / "kernels"
    assert [KernelCache(folder).kernel(queue, text) for text in "aab"] == [b"a", b"a", b"b"]
    assert queue.compiled == 2
    queue.identity = "another compiler"
    KernelCache(folder).kernel(queue, "a")
    assert queue.compiled == len(files := list(folder.iterdir())) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *files]} == {0o700, 0o600}


@pytest.mark.parametrize("harm", ["cut", "changed", "shared", "no folder"])
def test_a_doubtful_entry_is_compiled_again(tmp_path, harm):
    queue, folder = CountingQueue(), tmp_path / "kernels"
    KernelCache(folder).kernel(queue, "source")
    (path,) = folder.iterdir()
    if harm == "shared":
        path.chmod(0o666)
    elif harm == "no folder":
        folder = path
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"x" * (harm == "changed"))
    assert KernelCache(folder).kernel(queue, "source") == b"source"
    assert queue.compiled == 2
