"""Reads run.json of format 1, which holds a run's options and not its recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from daod.adaptation.options import TrainOptions
from daod.training.run import Run

# Each stage's steps in the releases that wrote format 1, by the method's network and the scale.
LENGTHS: dict[str, dict[str, tuple[int, ...]]] = {
    "fpn": {"demo": (100, 100), "small": (2400, 2400), "paper": (10_000, 20_000)},
    "vgg16": {"demo": (30, 66), "small": (140, 308), "paper": (25_000, 55_000)},
    "clip-rn50": {"demo": (120, 30, 150), "small": (480, 120, 400), "paper": (55_000, 25_000, 25_000)},
}

# What the methods have gained since, with the values that switch it off.
EVERY_DETECTOR = {"detector.rpn.loss": "sampled", "detector.image_size": None}
PYRAMID_STAGE = {
    "images.zooms": [0.75, 0.87, 1.0, 1.15, 1.33],
    "images.class_balance": 0.0,
    "images.random_crops": 0.0,
    "augmentation.invert": 0.0,
}
PYRAMID_TEACHER = {
    "stages.teacher.target_search.find_scale": False,
    "stages.teacher.target_search.searched_share": 0.0,
}


def _pyramid_settings(stages: Sequence[str]) -> dict[str, Any]:
    by_stage = {f"stages.{name}.{key}": value for name in stages for key, value in PYRAMID_STAGE.items()}
    return by_stage | (PYRAMID_TEACHER if "teacher" in stages else {})


def from_format_1(stored: Mapping[str, Any], options: TrainOptions, run: Run) -> dict[str, Any]:
    """The record in today's format. The settings that it never held are left out, and so are today's."""
    earlier = replace(
        options,
        method=stored["method"],
        scale=stored["scale"],
        steps=stored["steps"],
        domains=tuple(stored["domains"]) or None,
        set=(),
    )
    if earlier.method != options.method:  # which is refused for that alone, and may be a method that is gone
        return {"code": None, "options": earlier.recipe_options(), "identity": {}, "files": {}}
    method = earlier.method_for(run.source)
    usual = LENGTHS[method.detector().network][method.scale]
    stages = [stage.name for stage in method.stages()]
    lengths = method.lengths(*usual) if len(stages) > 1 else [stored["steps"]]

    identity: dict[str, Any] = {f"stages.{name}.steps": steps for name, steps in zip(stages, lengths, strict=True)}
    identity |= EVERY_DETECTOR
    if method.detector().network == "fpn":
        identity |= _pyramid_settings(stages)
    identity |= {key: stored[key] for key in ("classes", "seed", "weights", "source", "target")}
    identity |= {"batches": stored.get("batches", 1), "precision": stored.get("precision", "auto")}

    # The file has the total of the steps, which does not tell whether --steps was given.
    if replace(method, steps=options.steps).lengths(*usual) == method.lengths(*usual):
        earlier = replace(earlier, steps=options.steps)
    earlier_options = earlier.recipe_options()
    if stored.get("techniques", []) != list(map(repr, options.techniques)):
        earlier_options["techniques"] = stored.get("techniques", [])
    return {"code": None, "options": earlier_options, "identity": identity, "files": {}}
