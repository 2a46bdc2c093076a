"""Where a run's seconds go."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.parts = dict.fromkeys(("imports", "data", "loading", "compiling", "steps", "evaluating", "saving"), 0.0)
        self._last = time.perf_counter()

    def lap(self, part: str) -> float:
        """Charge the time since the last lap to `part`, and return it."""
        before, self._last = self._last, time.perf_counter()
        self.parts[part] += self._last - before
        return self._last - before
