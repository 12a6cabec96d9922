"""Checks to make before a job: of the machine, of the data and of a submission."""
