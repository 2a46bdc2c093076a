"""Tasks for the processes of `bench` and `compare`. Kept apart, so that a process imports no torch for them."""

import os
import time


def hold(seconds, take_card):
    take_card()
    start = time.time()
    time.sleep(seconds)
    return {"span": (start, time.time()), "pid": os.getpid()}


def crash(take_card):
    take_card()
    print("last words from /some/where/file.py", flush=True)
    os._exit(7)


def fail(message, take_card):
    raise RuntimeError(message)


def linger(path, take_card):
    take_card()
    path.write_text(str(os.getpid()))
    time.sleep(60)
