"""The pairs of domains that `--scenario` knows by name."""

import re
from dataclasses import replace

from daod.data import ReadOptions
from daod.data.official import BDD100K_AS_CITYSCAPES, OFFICIAL
from daod.errors import DaodError
from daod.methods import Teacher
from reproductions.engine.domains import pair_name
from reproductions.options import Options
from reproductions.papers.dapro import scenarios as dapro
from reproductions.papers.rpa import scenarios as rpa
from reproductions.tables import Scenario

SHARED_METHOD = Teacher(adapt=False)
DAPROS_SCENARIOS = (dapro.WEATHER, dapro.SYNTHETIC, dapro.CAMERA, *dapro.ART)
LARGER_SET = Scenario(
    name="C→B",
    source="cityscapes",
    target="bdd100k",
    test_split="val",
    classes=OFFICIAL["bdd100k"].classes,
    read_options=ReadOptions(rename=BDD100K_AS_CITYSCAPES),
    method=SHARED_METHOD,
    released=SHARED_METHOD,
)
SCENARIOS = tuple(
    replace(scenario, method=SHARED_METHOD, released=SHARED_METHOD)
    for scenario in (*DAPROS_SCENARIOS, rpa.CAMERA, LARGER_SET)
)
ARROW = re.compile(r"\s*(?:→|->|-to-|_to_| to |2)\s*")


def full_name(scenario: Scenario) -> str:
    return f"{scenario.source}-to-{scenario.target}"


def _is_named(scenario: Scenario, name: str) -> bool:
    """Whether `name` means this scenario. Each side may be a set's name or its abbreviation, joined by any arrow."""
    source, *target = ARROW.split(name.casefold().strip(), maxsplit=1)
    short_source, short_target = scenario.name.casefold().split("→")
    targets = (short_target, scenario.target, scenario.target.removesuffix("-cityscapes"))
    return source in (short_source, scenario.source) and bool(target) and target[0].replace(" ", "-") in targets


def chosen_scenario(options: Options) -> Scenario:
    """The scenario that the options name, or one for their own data."""
    known = ", ".join(f"{full_name(scenario)} ({scenario.name})" for scenario in SCENARIOS)
    if options.scenario is None:
        if options.data_root or (options.scale in ("small", "paper") and not options.stand_in):
            raise DaodError(f"compare needs --source, --target and --test, or --scenario with one of {known}")
        name = pair_name(*options.stand_in[:2]) if options.stand_in else "generated shapes"
        return replace(SCENARIOS[0], name=name)
    scenario = next((scenario for scenario in SCENARIOS if _is_named(scenario, options.scenario)), None)
    if scenario is None:
        raise DaodError(f"--scenario: the choice is among {known}, and not {options.scenario!r}")
    if options.stand_in:
        raise DaodError("--scenario names official data sets, so it does not go with --source, --target and --test")
    if not options.data_root and not (options.plan and options.scale != "demo"):
        raise DaodError("--scenario needs --data-root, the folder that its data sets are unpacked in")
    return scenario
