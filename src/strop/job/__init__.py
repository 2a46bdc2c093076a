"""The job, the plan and the errors: the vocabulary that every other layer shares."""

from strop.job.errors import RunError, UserError
from strop.job.job import Job
from strop.job.plan import Plan

__all__ = ["Job", "Plan", "RunError", "UserError"]
