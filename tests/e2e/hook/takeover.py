"""A job that takes over the hook's descriptors."""

# It takes over the very numbers that the hook had, which ordinary opens would seldom reach.
PRELUDE = """
import ctypes, multiprocessing, os, signal, sys, threading, time
SCRATCH = os.environ["SCRATCH"]

def hooks_descriptors():
    links = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            links[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            pass
    signs = (".spool/", "eventfd", "socket:")
    return {n: link for n, link in links.items() if any(sign in link for sign in signs)}

def take_over(count):
    while len(numbers := hooks_descriptors()) < count:
        time.sleep(0.01)
    for number in numbers:
        shard = os.open(f"{SCRATCH}/shard{number}", os.O_RDWR | os.O_CREAT)
        os.write(shard, b"x" * 1000)
        os.dup2(shard, number)
    return numbers

def until_reopened():
    while not any(".spool/" in link for link in hooks_descriptors().values()):
        time.sleep(0.01)

def check_still_open(numbers):
    for number in numbers:
        assert os.readlink(f"/proc/self/fd/{number}") == f"{SCRATCH}/shard{number}"
        assert os.lseek(number, 0, os.SEEK_CUR) == 1000
"""


def shards(lab):
    return {path.read_bytes() for path in lab.path.glob("shard*")}
