"""The training loop that every method shares, and the code that sets it up, validates and reports.

Start at `trainer.train_on_rank`. A `RunSpec` holds what was built from the config, a `TrainModule` runs the
forward and backward passes, a `Loop` takes the steps, and a `Trainer` drives them from resume to export. What
a run writes to disk belongs in `dstrain.runs`.
"""
