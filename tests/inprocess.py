"""Stands in for `run_all` where a test is about what the tasks do, and has no seconds for each one's imports."""


def run_all(first, tasks, limit):
    for index, task in [(None, first), *enumerate(tasks)]:
        try:
            yield index, {"status": "ok", "error": None} | task(lambda: None)
        except Exception as error:
            yield index, {"status": "error", "error": str(error)}
