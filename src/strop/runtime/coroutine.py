"""Work that can pause anywhere, even inside autograd, where a generator cannot yield."""

from collections.abc import Callable
from contextvars import copy_context
from threading import Semaphore, Thread


class _Cancelled(BaseException):
    pass


class Coroutine:
    """It has a thread of its own, which runs only while its owner waits for something else."""

    def __init__(self, work: Callable[["Coroutine"], None]) -> None:
        self.done = self.must_pause = self._cancelled = False
        self._resumed, self._paused, self._errors = Semaphore(0), Semaphore(0), list[BaseException]()
        self._thread = Thread(target=copy_context().run, args=(self._run, work), daemon=True)
        self._thread.start()

    def run_during(self, wait: Callable[[], None]) -> None:
        """Let the work go on until `wait` has returned and the work has paused. Raises what the work raised."""
        self.must_pause = False
        self._resumed.release()
        try:
            wait()
        finally:
            self.must_pause = True
            self._paused.acquire()
        if self._errors:
            raise self._errors.pop()

    def pause(self) -> None:
        """For the work to call, soon after `must_pause` is set."""
        self._paused.release()
        self._wait_for_turn()

    def cancel(self) -> None:
        self._cancelled = True
        self._resumed.release()
        self._thread.join()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._cancelled:
            raise _Cancelled

    def _run(self, work: Callable[["Coroutine"], None]) -> None:
        try:
            self._wait_for_turn()
            work(self)
        except _Cancelled:
            pass
        except BaseException as error:
            self._errors.append(error)
        self.done = True
        self._paused.release()
