"""Training methods, a package each. A method owns its token layout, noise, loss and decoding.

`base` defines the interface that the common training loop calls, and `registry` finds a method by name.
`masked` is no method itself: it holds what `diffusion` and `cmlm` share.
"""
