"""Runs Lakemark's jobs, reads their status and queries their tables, through its command line."""

from lakemark._errors import ConfigError, LakemarkError, RunError
from lakemark._project import Project
from lakemark._results import Column, Files, HeldFile, QueryResult, Rows, Run, Status

__all__ = [
    "Column",
    "ConfigError",
    "Files",
    "HeldFile",
    "LakemarkError",
    "Project",
    "QueryResult",
    "Rows",
    "Run",
    "RunError",
    "Status",
]
