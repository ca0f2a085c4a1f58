"""Each method's step, loader included, and its inference, against the plain forms at the same precision."""

from contextlib import closing

import pytest
import torch

from benchmarks import measuring
from benchmarks.step_cases import CASES, make_plain
from benchmarks.step_timing import (
    GPU,
    ROUNDS,
    SCALE,
    STEPS_PER_ROUND,
    a_round_of,
    network,
    plain_round,
    trainer_of,
    warmed_up,
)
from daod.inference.batched import Variant, detect
from daod.inference.inputs import load_inputs
from daod.runtime.device import Machine

INFERRED_IMAGES = 8 if GPU else 2
MODES = {"eager": Machine(), "compiled": Machine(compile=True, cuda_graphs=GPU)}
if GPU:
    MODES["replayed"] = Machine(cuda_graphs=True)
PER_CALL = ("seconds", "peer_seconds", "card_seconds", "peer_card_seconds", "launches", "waits")


def compare(benchmark, ours, peers, *, divide_by, **facts):
    """Race, and record the figures of one step or one image."""
    measuring.race(benchmark, ours, peers, rounds=ROUNDS)
    measuring.record_card_use(benchmark, ours, peers)
    record = benchmark.extra_info
    record.update({key: record[key] / divide_by for key in PER_CALL if key in record}, **facts)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_step(benchmark, name, mode, tmp_path_factory):
    """With `--compile`, the peer is the faster of the eager and the compiled plain form."""
    machine = MODES[mode]
    trainer = trainer_of(name, tmp_path_factory.getbasetemp(), machine)
    trainer.monitor.report_if_due = lambda *args: None  # rare work, which may wait
    peers = {"plain": warmed_up(plain_round(name, trainer, compiled=False))}
    if machine.compile:
        peers["plain, compiled"] = warmed_up(plain_round(name, trainer, compiled=True))
    precision = "bfloat16" if trainer.objective.mixed_precision else "float32"
    case = f"{SCALE} scale, {precision}" + ", --compile" * machine.compile + ", --cuda-graphs" * machine.cuda_graphs
    targets = {"target": 2, "least_busy_share": 0.9, "most_waits": 0} if GPU else {}
    with closing(trainer.run(name)) as steps:
        ours = warmed_up(a_round_of(steps))
        compare(benchmark, ours, peers, divide_by=STEPS_PER_ROUND, work=f"{name} step", case=case, **targets)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("name", ["teacher", "rpa", "dapro"])
def test_inference(benchmark, name, half, tmp_path_factory):
    """From resized images on the host to detections on the host."""
    if half and not (GPU or Machine().mixes_precision()):
        pytest.skip("this CPU has no instructions for bfloat16")
    trainer = trainer_of(name, tmp_path_factory.getbasetemp())
    detector, plain = trainer.detector.eval(), make_plain(name, trainer, network(CASES[name].network)).eval()
    inputs = list(load_inputs(trainer.context.source.dataset.samples[:INFERRED_IMAGES], detector.settings))

    def ours():
        list(detect(inputs, [Variant(detector)], half=half))

    def theirs():
        with torch.autocast(measuring.DEVICE, torch.float16 if GPU else torch.bfloat16, enabled=half):
            found = plain.detect([image.pixels.to(measuring.DEVICE) for image in inputs])
        return [tensor.cpu() for column in found for tensor in column]

    _, height, width = inputs[0].pixels.shape
    case = f"{width}x{height}, {'--half' if half else 'float32'}"
    facts = {"work": f"{name} inference", "case": case, "target": 2 if GPU else None}
    compare(benchmark, warmed_up(ours), {"plain": warmed_up(theirs)}, divide_by=len(inputs), **facts)
