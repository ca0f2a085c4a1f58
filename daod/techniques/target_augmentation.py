"""Strong augmentation of the target."""

from dataclasses import dataclass

from daod.detector.outputs import Depth
from daod.loading.batch import Batch
from daod.loading.transforms import Recolour, erase_rectangle
from daod.training.stage import Context, Technique, TechniqueSettings


@dataclass(frozen=True)
class TargetAugmentation(TechniqueSettings):
    """Augments the target's images as `SourceAugmentation` does the source's. A teacher still sees them as they are.

    Without this, a discriminator could tell the domains apart by the source's augmentation alone.
    """

    key = "target_augmentation"
    source_depth = Depth.NOTHING
    target_depth = Depth.IMAGES

    def build(self, context: Context) -> Technique:
        return TargetAugmenter(context)


class TargetAugmenter(Technique):
    """See `TargetAugmentation`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.recolour = Recolour()

    def prepare(self, batch: Batch) -> Batch:
        pixels = erase_rectangle(self.recolour(batch.target), batch.target.sizes)
        return batch._replace(target=batch.target._replace(pixels=pixels))
