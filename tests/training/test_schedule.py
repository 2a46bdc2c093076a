import pytest

from strop import Job
from strop.training.schedule import rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
    ],
)
def test_rates(schedule, expected):
    job = Job("m", lr=2, warmup=2, schedule=schedule)
    assert [rate(job, step, 6) / 2 for step in range(1, 7)] == pytest.approx(expected)


def test_warm_up_is_three_percent_and_may_outlast_the_run():
    assert [rate(Job("m", lr=3), step, 100) for step in (1, 2, 3, 4)] == [1, 2, 3, 3]
    assert rate(Job("m", lr=3), 1, 1) == 3
    assert [rate(Job("m", lr=4, warmup=warmup), 2, 2) for warmup in (2, 4)] == [4, 2]
