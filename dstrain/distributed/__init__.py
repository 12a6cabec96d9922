"""The processes of a job: who they are, how they start, agree and stop."""
