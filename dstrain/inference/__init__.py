"""Run a trained model, or a library of experts, on one rank or several."""
