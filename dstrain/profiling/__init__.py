"""The measurements of `dstrain bench`: the speed and memory of real steps, and where their time goes."""
