"""Splits large arrays among the ranks of an MPI job. Only a process that has a launcher loads this.

native/python/arrays/ranks does the operations. Here are joining and leaving the job, and the
distributed forms of whole functions.
"""
