"""The `cmlm` method (Instruct-XMLR): a conditional masked language model, decoded by Mask-Predict."""
