"""One module per format. Each has `find(path)`, which gives the splits that it recognises there."""
