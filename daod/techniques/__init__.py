"""Adaptation techniques. Each adds loss terms to a step, or changes what it sees, and owns its state."""
