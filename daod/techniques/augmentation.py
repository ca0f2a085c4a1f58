"""Strong augmentation of the source."""

from dataclasses import dataclass

from daod.detector.outputs import Depth
from daod.detector.settings import Fraction
from daod.loading.batch import Batch
from daod.loading.transforms import Recolour, erase_rectangle, invert_grey
from daod.training.stage import Context, Technique, TechniqueSettings


@dataclass(frozen=True, kw_only=True)
class SourceAugmentation(TechniqueSettings):
    """Recolours and blurs the source's images, and erases a rectangle in some."""

    key = "augmentation"
    source_depth = Depth.IMAGES
    target_depth = Depth.NOTHING

    invert: Fraction = 0.0
    """The chance that a grey image becomes its negative."""

    def build(self, context: Context) -> Technique:
        return SourceAugmenter(context, self)


class SourceAugmenter(Technique):
    """See `SourceAugmentation`."""

    def __init__(self, context: Context, settings: SourceAugmentation) -> None:
        super().__init__(context)
        self.settings = settings
        self.recolour = Recolour()

    def prepare(self, batch: Batch) -> Batch:
        pixels = self.recolour(batch.source)
        if self.settings.invert:
            pixels = invert_grey(pixels, self.settings.invert)
        pixels = erase_rectangle(pixels, batch.source.sizes)
        return batch._replace(source=batch.source._replace(pixels=pixels))
