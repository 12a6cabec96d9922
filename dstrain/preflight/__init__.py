"""Checks to make before a job: of the machines (`doctor`), the data (`preview`) and the run (`submit`)."""
