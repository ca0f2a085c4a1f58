"""Says, without any target label, whether adaptation seems to have helped."""

from daod.assessment.assessing import NO_ACCURACY, Comparison, assess, shared_labels
from daod.assessment.page import write_comparison_page
from daod.assessment.stability import FEWEST_IMAGES
from daod.assessment.views import VIEWS
from daod.data.dataset import spread_over
from daod.detector.weights import restore
from daod.loading.images import input_pixels
from daod.model import Model
from daod.runtime.files import COMPARISON
from daod.runtime.progress import say
from daod.training.checkpoints import read_checkpoint
from daod.training.run import Run

MOST_IMAGES = 200
PIXELS = {"cpu": 30_000_000, "cuda": 1_000_000_000}  # in the images that are assessed, after resizing
AVERAGE = "techniques.ema.average."


def _from_checkpoint(run: Run, index: int) -> Model:
    """With its averaged weights, if it keeps them. The raw ones, in mid-schedule, would flatter what follows."""
    path = run.checkpoints[index]
    state, header = read_checkpoint(path)
    average = {name.removeprefix(AVERAGE): tensor for name, tensor in state.items() if name.startswith(AVERAGE)}
    return Model(restore(state | average, header, path, run.machine), half=run.machine.half)


def _before_adaptation(run: Run) -> tuple[Model, str] | None:
    """The model to compare with, and what it is. That is the last one before the target was used, if there is one."""
    stages = run.recipe.stages
    if len(stages) == 1:
        return (
            (Model(run.start().eval(), half=run.machine.half), "the model that it started from") if run.init else None
        )
    index = max((index for index, stage in enumerate(stages[:-1]) if not stage.uses_target), default=0)
    if not run.checkpoints[index].exists():
        return None
    return _from_checkpoint(run, index), f"the model after the stage “{stages[index].name}”"


def _image_count(run: Run, image_pixels: int) -> int:
    affordable = PIXELS.get(run.machine.torch_device().type, PIXELS["cpu"]) // image_pixels
    return min(max(affordable, FEWEST_IMAGES), MOST_IMAGES, len(run.target))


def compared_pixels(run: Run) -> float:
    """Roughly how many pixels `write_comparison` will detect in, for both models together."""
    if not run.recipe.stages[-1].uses_target:
        return 0
    image_pixels = input_pixels(run.target, run.recipe.detector)
    return 2 * sum(view.zoom**2 for view in VIEWS) * _image_count(run, image_pixels) * image_pixels


def write_comparison(run: Run, after: Model) -> None:
    """Assess once, for a run that adapted and still has a model to compare with."""
    path = run.folder / COMPARISON
    if path.exists() or not run.recipe.stages[-1].uses_target or not (found := _before_adaptation(run)):
        return
    before, description = found
    image_pixels = max(input_pixels(run.target, model.detector.settings) for model in (before, after))
    images = spread_over(run.target, _image_count(run, image_pixels))
    models = assess(before, description, images), assess(after, "the finished model", images)
    comparison = Comparison(models, shared_labels(before, after))
    note = "The finished model has also trained for longer, and it has trained to be stable on these images."
    write_comparison_page(path, "Before and after adaptation", comparison, images, note)
    say(f"{comparison.verdict()} {NO_ACCURACY}")
    say(f"Wrote {path}, which shows target images before and after adaptation")
