"""File utilities that know nothing of runs or models: atomic writes, and tensor I/O in bounded memory."""
