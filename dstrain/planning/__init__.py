"""Estimates of a job's memory and duration for `dstrain plan`, made without its weights or its cluster.

A `Workload` (the micro-batches) is traced on the meta device into a `Footprint`. With a `Cluster` these make
a `PlannedJob`, from which `memory` and `duration` compute the `Plan`. A rehearsal can then measure the
memory.
"""
