"""One module per command. Its dataclass is the only definition of its options, and torch is imported when it runs."""
