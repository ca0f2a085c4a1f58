"""Li et al.: Learning Domain-Aware Detection Head with Prompt Tuning. NeurIPS 2023."""

from dataclasses import replace

from daod.data.official import CITYSCAPES_CLASSES, OFFICIAL
from daod.methods import DaPro
from daod.techniques.prompts import Prompts
from reproductions.tables import MEAN, Paper, Row, Scenario, Table, per_class

WEATHER = Scenario(
    name="C→F",
    source="cityscapes",
    target="foggy-cityscapes",
    test_split="val",
    classes=CITYSCAPES_CLASSES,
    method=DaPro(prompts=Prompts(domains=("clear", "foggy"))),
)


def _smaller(source: str, target: str) -> DaPro:
    return DaPro(prompts=Prompts(domains=(source, target)), short_sides=(600, *range(640, 801, 32)), long_side=1200)


CAMERA, SYNTHETIC = (
    Scenario(name=name, source=source, target="cityscapes", test_split="val", classes=("car",), method=_smaller(*words))
    for name, source, words in (("K→C", "kitti", ("rural", "urban")), ("S→C", "sim10k", ("synthetic", "real")))
)
ART = tuple(
    Scenario(
        name=f"Pascal→{style.title()}",
        source="pascal",
        target=style,
        test_split="test",
        classes=OFFICIAL[style].classes,
        method=_smaller("real", style),
    )
    for style in ("watercolor", "clipart", "comic")
)
SOURCE_ONLY = Row("Source only", "", lambda full: replace(full, adapt=False, prompts=None))
CLAIMS = (("DA-Pro", "Baseline"),)
_UNSORTED = dict.fromkeys(CITYSCAPES_CLASSES, "this row's classes appear to be printed in alphabetical order")


def _own_rows(baseline: str, full: str) -> tuple[Row, ...]:
    return (
        SOURCE_ONLY,
        Row("Baseline", baseline, lambda method: replace(method, prompts=None)),
        Row("DA-Pro", full, lambda method: method),
    )


TABLE_1 = Table(
    number=1,
    columns=(*per_class(WEATHER), (CAMERA, MEAN), (SYNTHETIC, MEAN)),
    rows=(
        Row("DA-Faster", "29.2 40.4 43.4 19.7 38.3 28.5 23.7 32.7 32.0 41.9 38.2"),
        Row("VDD", "33.4 44.0 51.7 33.9 52.0 34.7 34.2 36.8 40.0 - -", notes={MEAN: "its classes average 40.1"}),
        Row("DSS", "42.9 51.2 53.6 33.6 49.2 18.9 36.2 41.8 40.9 42.7 44.5"),
        Row("MeGA", "37.7 49.0 52.4 25.4 49.2 46.9 34.5 39.0 41.8 43.0 44.8"),
        Row("SCAN", "41.7 43.9 57.3 28.7 48.6 48.7 31.0 37.3 42.1 45.8 52.6"),
        Row("TIA", "52.1 38.1 49.7 37.7 34.8 46.3 48.6 31.1 42.3 44.0 -", notes=_UNSORTED),
        Row("SIGMA", "44.0 43.9 60.3 31.6 50.4 51.5 31.7 40.6 44.2 45.8 53.7"),
        Row(
            "AT",
            "56.3 51.9 64.2 38.5 45.5 55.1 54.3 35.0 50.9 - -",
            notes=_UNSORTED | {MEAN: "its classes average 50.1"},
        ),
        *_own_rows(
            "51.8 59.0 67.4 36.8 59.5 50.6 39.7 55.9 52.6 59.5 60.8",
            "55.4 62.9 70.9 40.3 63.4 54.0 42.3 58.0 55.9 61.4 62.9",
        ),
    ),
    claims=CLAIMS,
)
TABLE_4 = Table(
    number=4,
    columns=tuple((scenario, MEAN) for scenario in ART),
    rows=(
        Row("DBGL", "53.8 41.6 29.7"),
        Row("FGRR", "55.7 43.3 32.7"),
        Row("SIGMA++", "57.1 46.7 37.1"),
        *_own_rows("54.8 43.4 40.6", "58.1 46.9 44.6"),
    ),
    claims=CLAIMS,
)
PAPER = Paper(
    name="dapro",
    title="DA-Pro",
    eleven_point=False,
    soft_nms=True,
    departures=(
        "OpenAI's CLIP weights in place of RegionCLIP's",
        "an RPN trained on the source in place of one trained on COCO",
    ),
    tables=(TABLE_1, TABLE_4),
)
