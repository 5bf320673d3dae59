"""Private copies of Python's built-in modules, which the job cannot reach to change them.

gevent replaces `_thread.start_new_thread` and `time.sleep`, and tests mock clocks and `os`.
"""

import sys

__all__ = ["gc", "posix", "thread", "time"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _thread as thread
    import gc
    import os as posix
    import time
else:

    def _copy(name):
        machinery = sys.modules["_frozen_importlib"]
        module = machinery.module_from_spec(machinery.BuiltinImporter.find_spec(name))
        machinery.BuiltinImporter.exec_module(module)
        return module

    gc, posix, thread, time = map(_copy, ("gc", "posix", "_thread", "time"))
