"""Tests whose outcomes differ on purpose, to show that the comparison can fail."""

import os
import sys
import unittest
from pathlib import Path

HOOKED = "fr_agent.hook" in sys.modules


class Canaries(unittest.TestCase):
    def test_crashes_with_the_hook(self):
        if HOOKED:
            os._exit(3)

    def test_fails_always(self):
        self.fail("on purpose")

    def test_fails_once_with_the_hook(self):
        marker = Path(os.environ["SCRATCH"], "failed once")
        if HOOKED and not marker.exists():
            marker.touch()
            self.fail("on purpose")

    def test_has_a_subtest_that_fails_with_the_hook(self):
        for number in range(3):
            with self.subTest(number):
                self.assertFalse(HOOKED and number == 1)

    def test_is_skipped_with_the_hook(self):
        if HOOKED:
            self.skipTest("on purpose")

    def test_passes(self):
        self.assertEqual(os.environ["RANK"], "0")
