"""What can be said about a detector on images that have no labels."""
