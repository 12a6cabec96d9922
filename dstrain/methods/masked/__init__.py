"""What the masked-LM methods (`diffusion`, `cmlm`) share: a token layout, iterative decoding and scoring."""
