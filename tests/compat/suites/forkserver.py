"""CPython's tests of multiprocessing, with forkserver. Not every Python ships a module for them."""

from test import _test_multiprocessing

_test_multiprocessing.install_tests_in_module_dict(globals(), "forkserver")
