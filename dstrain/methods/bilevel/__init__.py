"""The `bilevel` method: instructions learned by bilevel optimisation, for causal and seq2seq models.

The inner problem trains the model on the meta-train tasks, with a learned instruction before each example.
The outer problem updates that instruction by a hypergradient, to lower the loss on the meta-test tasks.
"""
