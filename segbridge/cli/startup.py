"""Shortening the start and the exit of a command that imports torch."""

import gc
import importlib
import sys


def import_without_collection(module_name: str) -> None:
    """Import a module, and exempt every object that then exists from cyclic garbage collection.

    torch creates several hundred thousand objects that live until the process exits. The collector would traverse them
    repeatedly during the import, and again at exit. This changes the whole process, so the Python API does not use it.
    """
    if module_name in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module(module_name)
        gc.freeze()
    finally:
        gc.enable()
