"""Connects modules to the played GPUs as they are imported, so that each child process has them."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

_CONNECT = {
    "cupy_backends.cuda.api.runtime": "runtime",
    "cupy_backends.cuda.libs.cublas": "blas",
    "cupy_backends.cuda.libs.cusolver": "blas",
    "cupy.cuda.compiler": "compiler",
    "starloom.devices.built_in": "device_files",
    "starloom.validate.engines.blaslt": "blaslt",
    "starloom.validate.engines.cuda": "vendor",
}


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _CONNECT or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_connect(module):
            execute(module)
            getattr(import_module("doubles.played_cuda.connect"), _CONNECT[name])(module)

        spec.loader.exec_module = execute_and_connect
        return spec


sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
sys.meta_path.insert(0, _Finder())
