"""The Faster R-CNN, its two networks, and its files."""
