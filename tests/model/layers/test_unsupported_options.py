"""Every option that changes Darknet's result either runs or is refused."""

import pytest
import torch
from support.projects import cfg_text, edit, network_from

import dusknet
from dusknet import DusknetError

NET = "[net] width=4 height=4 channels=3 batch=2 max_batches=2"
CONV = "[convolutional] filters=6"
REGION, YOLO = "[region] classes=1", "[yolo] classes=1"


def build(folder, *sections, **options):
    return network_from(folder, cfg_text(*sections), **options)


def line_of(folder, pair):
    return (folder / "made.cfg").read_text().split().index(pair) + 1


@pytest.mark.parametrize(
    "section",
    [
        *(f"{CONV} {key}=1" for key in ("coordconv", "dontload", "dontloadscales", "numload")),
        "[softmax] spatial=1",
        "[reorg] flatten=1",
        "[maxpool] maxpool_zero_nonmax=1",
        f"{REGION} background=1",
        f"{REGION} classfix=-1",
    ],
)
def test_an_option_that_changes_inference_is_refused_on_loading(tmp_path, caplog, section):
    with pytest.raises(DusknetError) as caught:
        build(tmp_path, NET, CONV, section)
    pair = section.split()[-1]
    assert f"made.cfg:{line_of(tmp_path, pair)}: {pair} is not supported" in str(caught.value)
    build(tmp_path, NET, CONV, f"{section} {pair.split('=')[0]}=0")
    assert not caplog.text


@pytest.mark.parametrize(
    "sections",
    [
        *(
            [f"{NET} {key}=1", CONV]
            for key in (
                *("track", "contrastive", "unsupervised", "adversarial_lr", "dynamic_minibatch"),
                *("try_fix_nan", "weights_reject_freq", "equidistant_point", "clip", "random"),
                *("badlabels_rejection_percentage", "num_sigmas_reject_badlabels"),
            )
        ),
        *(
            [NET, f"{CONV} {key}=1"]
            for key in (
                *("assisted_excitation", "sway", "rotate", "stretch", "stretch_sway", "smooth"),
                *("grad_centr", "reverse", "clip", "onlyforward", "dont_update", "dontsave"),
                *("burnin_update", "train_only_bn", "truth"),
            )
        ),
        [NET, CONV, "[dropout] dropblock=1"],
        [NET, CONV, f"{REGION} classfix=2"],
        [NET, CONV, f"{REGION} map=coco.map"],
        [NET, CONV, f"{YOLO} map=coco.map"],
        [NET, CONV, "[detection] side=4 classes=1 random=1"],
        [NET, f"{CONV} filters=10", "[Gaussian_yolo] classes=1 objectness_smooth=1"],
        [NET, CONV, "[contrastive]"],
        [f"{NET} subdivisions=2", f"{CONV} cbn=1"],
    ],
)
def test_an_option_that_changes_training_is_refused_only_in_training(tmp_path, caplog, sections):
    net = build(tmp_path, *sections)
    assert net.eval()(torch.rand(1, 3, 4, 4))[0].isfinite().all() and not caplog.text
    with pytest.raises(DusknetError, match=r"made.cfg:\d+: .* not supported in training"):
        dusknet.Trainer(net)
    with pytest.raises(DusknetError, match="not supported in training"):
        net.loss(torch.rand(2, 3, 4, 4), torch.zeros(2, 1, 5))


@pytest.mark.parametrize(
    "command",
    ["detector train obj.data net.cfg", "check obj.data net.cfg", "new images -from net.cfg"],
)
def test_commands_that_lead_to_training_refuse_too(project, run, command):
    edit(project / "net.cfg", "[net]\n", "[net]\nadversarial_lr=1\n")
    result = run(command)
    assert result.code == 1 and "adversarial_lr=1 is not supported" in result.out + result.err
    assert not list(project.glob("backup/*")) and not list(project.glob("images/*.cfg"))


def test_sequences_of_frames_are_refused_in_training(project, run):
    edit(project / "net.cfg", "[net]\n", "[net]\ntime_steps=2\n")
    edit(project / "net.cfg", "[maxpool]", "[crnn]\npad=1\n\n[maxpool]")
    result = run("detector train obj.data net.cfg")
    assert result.code == 1 and "net.cfg:2: training on sequences" in result.err


def test_cbn_implies_batch_norm(tmp_path):
    reference = build(tmp_path, NET, f"{CONV} batch_normalize=1", "[cost]")
    reference.layers[0].norm.mean.uniform_()
    reference.save_weights(tmp_path / "a.weights")
    net = build(tmp_path, NET, f"{CONV} cbn=1", "[cost]")
    net.load_weights(tmp_path / "a.weights")
    x, truth = torch.rand(2, 3, 4, 4), torch.rand(2, 96)
    assert torch.equal(net.eval()(x)[0], reference.eval()(x)[0])
    assert dusknet.Trainer(net).step(x, truth) == dusknet.Trainer(reference).step(x, truth)


@pytest.mark.parametrize(
    ("options", "mixup_cutmix_mosaic"),
    [
        ("mixup=1", (1, 0, 0)),
        ("mixup=2", (0, 1, 0)),
        ("mixup=3", (0, 0, 1)),
        ("mixup=4", (0, 1, 1)),
        ("mixup=1 cutmix=1", (0, 1, 0)),
    ],
)
def test_mixup_modes_set_the_augmentation_flags(tmp_path, options, mixup_cutmix_mosaic):
    settings = build(tmp_path, f"{NET} {options}", CONV).settings
    assert (settings.mixup, settings.cutmix, settings.mosaic) == mixup_cutmix_mosaic


def test_crop_ratios_set_the_crop_range(tmp_path):
    net = build(tmp_path, f"{NET} min_crop=5 min_ratio=1.5 max_ratio=3", CONV)
    assert net.settings.crop_range == (6, 12)


@pytest.mark.parametrize(("dialect", "dropped"), [("alexeyab", 0.2), ("pjreddie", 0.5)])
def test_the_default_dropout_follows_the_dialect(tmp_path, dialect, dropped):
    (y,) = build(tmp_path, NET, "[dropout]", dialect=dialect)(torch.ones(100, 3, 4, 4))
    assert (y == 0).float().mean() == pytest.approx(dropped, abs=0.05)


def test_a_key_that_darknet_does_not_read_there_only_warns(tmp_path, caplog):
    dusknet.Trainer(build(tmp_path, NET, "[crnn] pad=1 coordconv=1 sway=1", "[cost]"))
    assert "the option coordconv is not supported and has no effect" in caplog.text
