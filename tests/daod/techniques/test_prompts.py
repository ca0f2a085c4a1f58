import collections
import copy
import shutil

import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from daod.loading.batch import Batch
from daod.techniques import prompts, region_store
from daod.techniques.ema import MovingAverage
from daod.techniques.fixed_prompt import FixedPrompt
from daod.techniques.prompts import Prompts
from daod.techniques.region_store import RegionStore
from daod_kernels import PromptTerms
from daod_kernels.prompt_loss.reference import prompt_terms
from tests.kernel_checks import assert_near, wide
from tests.steps import losses_of


def prompt_losses(trainer, number):
    return losses_of(trainer, number, Batch())


@pytest.mark.parametrize(("shared", "own", "domains"), [(3, 2, ("clear", "foggy")), (4, 0, None), (0, 4, ("a", "b"))])
def test_eq_2_to_5_match_whole_prompts_in_float64(shared, own, domains, last_stage, networks):
    technique = last_stage(
        "dapro", prompts=Prompts(shared_tokens=shared, domain_tokens=own, domains=domains)
    ).techniques["prompts"]
    model, tokens, rows = copy.deepcopy(networks["clip"]).double(), wide(technique.tokens), []
    for domain in (0, 1):
        learned = torch.cat([tokens[:shared], tokens[shared + domain * own :][:own]])
        for name in ("circle", "square", "triangle"):
            (ids,) = open_clip.tokenize(
                "x " * len(learned) + (f"{name} in a {domains[domain]} image." if domains else f"{name}.")
            )
            words = model.token_embedding(ids)
            x = torch.cat([words[:1], learned, words[1 + len(learned) :]]) + model.positional_embedding
            rows.append(
                model.ln_final(model.transformer(x[None], attn_mask=model.attn_mask))[0, ids.argmax()]
                @ model.text_projection
            )
    found, wanted = technique.heads(technique.tokens), F.pad(torch.stack(rows).view(2, 3, -1), (0, 0, 0, 1))
    assert_near(found, wanted, 1e-5)
    upstream = torch.randn_like(found)
    assert_near(
        *torch.autograd.grad(found, technique.tokens, upstream),
        *torch.autograd.grad(wanted, tokens, wide(upstream)),
        1e-4,
    )


def test_the_loss_of_eq_10_to_13_is_the_sources_terms_plus_lambda_times_the_targets(last_stage, monkeypatch):
    trainer, calls, real = last_stage("dapro", prompts=Prompts(target_weight=5, threshold=0.3)), [], prompts.prompt_loss
    monkeypatch.setattr(prompts, "prompt_loss", lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
    found = prompt_losses(trainer, 0)["prompts"]
    features, text, labels, teacher = map(wide, calls[0])
    terms = PromptTerms(*(term() for term in prompt_terms(features, text, labels, teacher, threshold=0.3)))
    source, target = (
        terms.source_source + terms.source_target + terms.source_joint,
        terms.target_target + terms.target_joint + terms.entropy,
    )
    assert_near(found, source + 5 * target, 1e-5)
    assert (labels < 0).sum() == (labels >= 0).sum() > 0
    assert torch.equal(calls[0][3], trainer.detector.head.text)


def test_eq_14_is_the_plain_mean_for_100_steps_and_then_decays():
    rule, average = MovingAverage(prompts.MAX_DECAY), torch.tensor([7.0])
    for value in range(100):
        rule.update([average], [torch.tensor([float(value)])], torch.tensor(True))
    assert average.item() == pytest.approx(49.5)
    for _ in range(2):
        rule.update([average], [torch.zeros(1)], torch.tensor(True))
    assert average.item() == pytest.approx(49.5 * 0.99**2)


def test_only_the_tokens_train_and_the_target_head_is_kept(make_run, last_stage):
    runs = [make_run("dapro", steps=12, prompts=one) for one in (None, Prompts(), Prompts(ensemble=False))]
    before, averaged, last = (run.train("test").state_dict() for run in runs)
    assert runs[2].stage_folders[:3] == runs[1].stage_folders
    state, technique = load_file(runs[1].checkpoints[-1]), last_stage("dapro").techniques["prompts"]
    assert not torch.equal(averaged["head.text"], last["head.text"])
    for after, tokens in ((averaged, "average"), (last, "tokens")):
        assert [name for name, tensor in after.items() if not torch.equal(tensor, before[name])] == ["head.text"]
        assert torch.equal(after["head.text"], technique.heads(state[f"techniques.prompts.{tokens}"])[1])


def test_a_fixed_prompt_is_open_clips_embedding_of_its_words(make_run, networks):
    text = make_run("dapro", steps=3, prompts=FixedPrompt("foggy")).train("test").head.text
    assert_near(
        text[1],
        wide(networks["clip"].encode_text(open_clip.tokenize("A photo of a square in a foggy image."))[0]),
        1e-5,
    )


def test_embeddings_are_stored_once_and_are_the_same_without_room(last_stage, monkeypatch, capsys):
    stored = prompt_losses(last_stage("dapro"), 1)["prompts"]
    assert "storing" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(RegionStore, "_compute", None)
        assert prompt_losses(last_stage("dapro", prompts=Prompts(target_weight=2)), 1)["prompts"] > stored
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(0))
    monkeypatch.setattr(region_store, "HOST_BYTES", 0)
    cramped = last_stage("dapro", folder="cramped")
    assert torch.equal(prompt_losses(cramped, 1)["prompts"], stored)
    assert "no room" in capsys.readouterr().err
    assert not any(cramped.context.cache.iterdir())


def test_stored_embeddings_stay_on_the_device_where_they_fit(last_stage, monkeypatch):
    trainer = last_stage("dapro")
    shutil.rmtree(trainer.context.cache)
    monkeypatch.setattr(RegionStore, "_compute", None)
    assert prompt_losses(trainer, 0)["prompts"] > 0


def test_the_oracles_alone_see_the_targets_boxes(last_stage):
    labelled = {}
    for oracle in ("no", "sampling", "labels"):
        trainer = last_stage("dapro", prompts=Prompts(oracle=oracle))
        losses = prompt_losses(trainer, 0)
        _, target_labels = trainer.techniques["prompts"].labels.chunk(2)
        labelled[oracle] = bool((target_labels[target_labels >= 0] < 3).any()), "true_labels" in losses
    assert labelled == {"no": (False, False), "sampling": (True, False), "labels": (True, True)}


def test_the_true_label_loss_is_eq_16_on_the_true_labels_in_float64(last_stage):
    trainer = last_stage("dapro", prompts=Prompts(oracle="labels", target_weight=2))
    technique = trainer.techniques["prompts"]
    found = prompt_losses(trainer, 0)["true_labels"]
    embeddings, labels = (rows.chunk(2)[1].flatten(0, 1) for rows in (technique.embeddings, technique.labels))
    heads = F.normalize(wide(technique.heads(technique.tokens)), dim=2)
    logits = 100 * torch.einsum("rd,hkd->rhk", F.normalize(wide(embeddings[labels >= 0])), heads)
    labels = labels[labels >= 0]
    wanted = F.cross_entropy(logits[:, 1], labels) + F.cross_entropy(logits.flatten(1), labels + 4)
    assert_near(found, 2 * wanted, 1e-4)
