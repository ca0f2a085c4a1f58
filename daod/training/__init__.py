"""Stages, the training loop, and checkpoints."""
