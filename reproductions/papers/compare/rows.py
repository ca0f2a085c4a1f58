"""The methods of the comparison, and how each departs from its authors' own."""

from collections.abc import Callable
from dataclasses import replace

from daod.methods import Method, Teacher, baselines, named_method
from reproductions.papers.compare.published import published_mean
from reproductions.papers.compare.scenarios import DAPROS_SCENARIOS
from reproductions.tables import Row, Scenario, unchanged

SOURCE_ONLY = Row("source-only", change=unchanged, title="Source-only")
ORACLE = Row("oracle", change=unchanged, title="Oracle", trains_on_target=True)

SHARED = "the shared detector, AdamW, schedule, burn-in, source augmentation and weight average"
AUGMENTED = "discriminators see both domains strongly augmented"
LIGHT = f"an adversarial weight of {baselines.ADVERSARIAL_WEIGHT} on every pair"
BEST_PROPOSALS = "the region classifier sees each image's best proposals"


def _always(method: Method) -> Callable[[Method], Method]:
    return lambda shared: method


def _baseline(name: str, title: str, method: Method, *departures: str) -> Row:
    return Row(name, change=_always(method), title=title, departures=(SHARED, *departures))


ON_THE_SHARED_DETECTOR = (
    _baseline(
        "da-faster",
        "DA-Faster",
        baselines.DaFaster(),
        AUGMENTED,
        "an image classifier for each level of the pyramid",
        BEST_PROPOSALS,
        "the region classifier learns at the common rate, and not at ten times it",
    ),
    _baseline(
        "swda",
        "SWDA",
        baselines.Swda(),
        AUGMENTED,
        "discriminators on the pyramid's finest and coarsest levels",
        LIGHT,
        "no context vectors in the region head",
    ),
    _baseline(
        "adaptive-teacher",
        "Adaptive Teacher",
        baselines.AdaptiveTeacher(),
        AUGMENTED,
        "a discriminator on the pyramid's coarsest level",
        "no second, weakly augmented copy of the source's images",
    ),
    _baseline(
        "mic",
        "MIC",
        baselines.Mic(),
        AUGMENTED,
        "one region classifier for all levels",
        BEST_PROPOSALS,
        "regions agree with their whole image, and not with the cells under them",
        "confidence weights the region head's loss alone",
    ),
    _baseline(
        "aldi++",
        "ALDI++",
        baselines.Aldi(),
        "ImageNet weights in place of COCO's",
        "regions are drawn from the teacher's proposals, and not the student's",
        "the RPN is distilled on every anchor, and its boxes learn the pseudo-labels",
        "hidden blocks are grey, and not black",
    ),
    _baseline(
        "rpa",
        "RPA",
        baselines.PyramidRpa(),
        AUGMENTED,
        "discriminators on the pyramid's levels",
        LIGHT,
        "neither AdaIN nor translated source images",
        "a limit on the proposals of an image that are aligned",
    ),
    Row("teacher", change=_always(Teacher()), title="Teacher (default)", aliases=("default",)),
)


def _dapro(scenario: Scenario) -> Row:
    """The row for DA-Pro. In its paper's scenarios, it takes that paper's image sizes and names for the domains."""
    own = next((other.method for other in DAPROS_SCENARIOS if other.name == scenario.name), named_method("dapro"))
    return Row(
        "dapro",
        change=_always(own),
        title="DA-Pro (CLIP ResNet-50)",
        aliases=("da-pro",),
        own_backbone=True,
        departures=("its own backbone, augmentation and schedule, and not those of the other rows",),
    )


def _with_published(row: Row, scenario: Scenario) -> Row:
    published = published_mean(row.name, scenario)
    if published is None:
        return row
    values = ["-"] * len(scenario.classes) + [str(published.value)]
    return replace(row, published=" ".join(values), published_source=published.source)


def method_rows(scenario: Scenario) -> list[Row]:
    """Every row that can stand between source-only and the oracle."""
    return [_with_published(row, scenario) for row in (*ON_THE_SHARED_DETECTOR, _dapro(scenario))]
