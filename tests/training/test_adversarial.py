"""One step of each rule, against the same rule written directly with autograd."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from support.projects import cfg_text, network_from

from dusknet import DusknetError
from dusknet.devices import compute_on
from dusknet.training.adversarial import AdversarialLoss, AdversarialTrainer

RATE, BATCH = 0.1, 4
NET = f"[net] width=6 height=6 channels=3 batch={BATCH} learning_rate={RATE} momentum=0 decay=0"
CONV = "[convolutional] size=3 pad=1 activation=tanh filters={}".format
# The image is layer 1, and the generator's own loss lies beyond it.
GENERATOR = f"{NET} subdivisions=2", CONV(5), CONV(3), CONV(4), CONV(3), "[cost]"
CRITIC = f"{NET} batch=8", CONV(4) + " stride=2", CONV(1) + " activation=linear", "[logistic]"
FEATURES = NET, CONV(4) + " batch_normalize=1", CONV(2), "[avgpool]"


def cross_entropy(critic, images, label):
    logits = critic.layer_outputs(images)[-2]
    return F.binary_cross_entropy_with_logits(
        logits, torch.full_like(logits, label), reduction="sum"
    )


def descend(net, loss, images):
    gradients = torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)
    for parameter, gradient in zip(net.parameters(), gradients, strict=True):
        parameter.data -= RATE * gradient / images


def reference_step(name, generator, critic, features, inputs, real):
    outputs = generator.layer_outputs(inputs)
    image, yes, no = outputs[1], 1, 0
    if name == "train2":
        loss = (outputs[-1] - real).square().sum() / 2 + cross_entropy(critic, image, 1)
    elif name == "train3":
        got, wanted = (features.eval().layer_outputs(x)[-2] for x in (image, inputs))
        yes, no = 0.99, 0.01
        loss = 0.3 * (got - wanted).square().sum() / 2 + 2 * cross_entropy(critic, image, yes)
    else:
        loss = cross_entropy(critic, image, 1)
    descend(generator, loss, BATCH)
    if name == "traingan":  # The discriminator takes a real batch, then a generated one.
        descend(critic, cross_entropy(critic, real, yes), BATCH)
        descend(critic, cross_entropy(critic, image.detach(), no), BATCH)
    else:
        both = cross_entropy(critic, real, yes) + cross_entropy(critic, image.detach(), no)
        descend(critic, both, 2 * BATCH)


@pytest.mark.parametrize("name", ["train2", "train3", "traingan"])
def test_steps_equal_the_autograd_reference(tmp_path, any_path, name):
    critic = (NET, *CRITIC[1:]) if name == "traingan" else CRITIC
    nets = [
        network_from(tmp_path, cfg_text(*n)).to(any_path) for n in (GENERATOR, critic, FEATURES)
    ]
    references, before = deepcopy(nets), deepcopy(nets)
    style = {"real": 0.99, "fake": 0.01, "feature_weight": 0.3, "adversarial_weight": 2}
    rule = {
        "train2": AdversarialLoss(own_loss=True),
        "train3": AdversarialLoss(features=nets[2], **style),
        "traingan": AdversarialLoss(shuffles=False),
    }[name]
    trainer = AdversarialTrainer(*nets[:2], rule, "fp32")
    for _ in range(3):  # On a GPU, the steps run eagerly, are captured, and are replayed.
        inputs, real = torch.rand(2, BATCH, 3, 6, 6, device=any_path)
        trainer.step(inputs, real)
        with compute_on(any_path):
            reference_step(name, *references, inputs, real)
    for got, want in zip(nets, references, strict=True):
        torch.testing.assert_close(got.state_dict(), want.state_dict(), atol=2e-4, rtol=1e-3)
    for net, start in zip(nets[:2], before, strict=False):
        assert (net.layers[0].weight - start.layers[0].weight).abs().max() > 0.01


def test_the_discriminators_schedule_follows_the_generator(tmp_path):
    both = (
        (f"{GENERATOR[0]} max_batches=4", *GENERATOR[1:]),
        (f"{NET} policy=poly power=1", *CRITIC[1:]),
    )
    trainer = AdversarialTrainer(
        *(network_from(tmp_path, cfg_text(*n)) for n in both), AdversarialLoss(), None
    )
    trainer.step(*torch.rand(2, BATCH, 3, 6, 6))
    assert trainer._discriminator.rate == pytest.approx(0.75 * RATE)


def test_real_and_generated_images_are_shuffled_together(tmp_path, monkeypatch):
    nets = [network_from(tmp_path, cfg_text(*n)) for n in (GENERATOR, CRITIC)]
    trainer, seen = AdversarialTrainer(*nets, AdversarialLoss(), None), []
    monkeypatch.setattr(
        trainer._discriminator, "step", lambda *batch: seen.append(batch) or torch.ones(())
    )
    trainer.step(torch.rand(BATCH, 3, 6, 6), torch.full((BATCH, 3, 6, 6), 7.0))
    ((images, labels),) = seen
    assert torch.equal(images[:, 0, 0, 0] == 7, labels[:, 0] == 1)
    assert labels[:, 0].tolist() != [1] * BATCH + [0] * BATCH


@pytest.mark.parametrize(
    ("critic", "cause"),
    [
        ((f"{NET} width=8", *CRITIC[1:]), "takes 8 x 6 x 3, but .* makes 6 x 6 x 3"),
        ((f"{NET} batch=3", *CRITIC[1:]), "batch=3 must divide"),
        (CRITIC[:-1], "must end in a loss"),
        ((*CRITIC[:-1], "[softmax]"), "get one label"),
    ],
)
def test_a_mismatched_pair_is_refused(tmp_path, critic, cause):
    nets = [network_from(tmp_path, cfg_text(*n)) for n in (GENERATOR, critic)]
    with pytest.raises(DusknetError, match=cause):
        AdversarialTrainer(*nets, AdversarialLoss(), None)
