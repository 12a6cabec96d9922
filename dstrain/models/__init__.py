"""Unmodified transformers models behind one interface, `Network`, and the sources of their weights.

There is a `Network` subclass for each family: `masked`, `causal` and `seq2seq`. `meta_model` builds one on
the meta device. Nothing here knows of a particular training method.
"""
