"""Reading data sets as people have them. Nothing here imports torch."""

from daod.data.dataset import Dataset, Kind, Sample
from daod.data.opening import open_dataset
from daod.data.reading import ReadOptions

__all__ = ["Dataset", "Kind", "ReadOptions", "Sample", "open_dataset"]
