"""The ZeRO-3 engine: sharded weights and optimiser, all-gathers of weights, reduce-scatters of gradients.

DeepSpeed holds the shards and runs the optimiser step, and this package issues the collectives in its place.
Hessian-vector products on sharded weights are here too. No other package imports deepspeed.
"""
