"""Pieces of a training step, for tests that look inside one."""

import torch

from daod.detector.structures import Proposals, Targets


def first_batch(trainer, number=None, *, target=True):
    """The batch of the trainer's next step, or of another, on its device."""
    numbers = [trainer.next_step if number is None else number]
    with trainer.context.loading(numbers, source=True, target=target) as batches:
        return next(batches)


def take_step(trainer, number):
    with trainer.context.loading([number], **trainer.domains) as batches:
        trainer.step(number, list(batches))


def losses_of(trainer, number, batch):
    trainer.begin_batch(number)
    return trainer.objective(batch).losses


def seen_step(trainer, batch, number=None):
    """The `Step` that the techniques' losses get for this batch, and those losses."""
    number = trainer.next_step if number is None else number
    steps = []
    technique = next(iter(trainer.techniques.values()))
    real = technique.losses
    technique.losses = lambda step: steps.append(step) or real(step)
    try:
        for one in trainer.techniques.values():
            one.begin(number)
        losses = losses_of(trainer, number, batch)
    finally:
        del technique.losses
    return steps[0], losses


def targets_of(*boxes, label=0, ignored=(), capacity=5):
    """The targets of one image."""
    rows = torch.zeros(1, capacity, 4)
    rows[0, : len(boxes) + len(ignored)] = torch.tensor([*boxes, *ignored], dtype=torch.float32).reshape(-1, 4)
    places = torch.arange(capacity)[None]
    is_object = places < len(boxes)
    return Targets(rows, is_object * label, is_object, ~is_object & (places < len(boxes) + len(ignored)))


def proposals_of(boxes, padding=2):
    """The proposals of one image."""
    rows = torch.tensor([[*boxes, *[(0, 0, 0, 0)] * padding]], dtype=torch.float32)
    return Proposals(rows, torch.arange(rows.shape[1])[None] < len(boxes))


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
