"""The `sft` method: instruction tuning of causal and seq2seq models, with or without loss on the prompt."""
