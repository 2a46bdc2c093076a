import time

import pytest

from strop.runtime.coroutine import Coroutine


def counting(counts, ended):
    def work(coroutine):
        try:
            while True:
                counts.append(len(counts))
                time.sleep(0.001)
                if coroutine.must_pause:
                    coroutine.pause()
        finally:
            ended.append(True)

    return Coroutine(work)


def test_work_goes_on_only_during_a_wait_and_unwinds_when_cancelled():
    coroutine = counting(counts := [], ended := [])
    for _ in range(3):
        before = len(counts)
        time.sleep(0.01)
        assert len(counts) == before
        coroutine.run_during(lambda: None)
        assert len(counts) > before
    assert not ended
    coroutine.cancel()
    assert ended and coroutine.done


def test_work_that_never_ran_is_cancelled_too():
    counting(counts := [], []).cancel()
    assert not counts


def test_the_owner_gets_the_error_of_the_work():
    coroutine = Coroutine(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        coroutine.run_during(lambda: None)
    assert coroutine.done
