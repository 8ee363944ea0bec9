"""The built-in models at the sizes that the command line gives them, held to the stand-in's limits.

The sessions compute nothing here. Each step is compiled, bound, checked and captured.
"""

from dataclasses import replace

import pytest

import onward
from benchmarks.workloads import WORKLOADS, Workload
from onward import models, nn, optim
from onward.backends.cuda import lowerings as cuda, workarounds
from tests.backends.cuda.stand_in import Session, stand_in_gpu
from tests.backends.cuda.test_lowered_models import without_kernel

pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")

MNIST, CIFAR, IMDB, PHOTOS = (WORKLOADS[name].info for name in ("cnn", "resnet18", "lstm", "resnet50"))
DATA = {"mlp": MNIST, "cnn": MNIST, "lstm": IMDB, "transformer": IMDB}
PRECISIONS = ("fp32", "fp16", "bf16")
# The others take seconds to compile, and are long tests.
QUICK = {("resnet", "fp16"), ("lstm", "fp32")} | {
    (m, p) for m in ("mlp", "cnn", "transformer") for p in PRECISIONS
}


@pytest.fixture(autouse=True)
def _compute_nothing(monkeypatch):
    monkeypatch.setattr(Session, "executes", False)


def sessions_of(workload, precision, model=None, **settings):
    optimizer = (
        optim.Adam(**settings) if workload.uses_adam else optim.SGD(0.005, 0.9, weight_decay=1e-5, **settings)
    )
    with stand_in_gpu() as gpu:
        model = model or workload.onward_model()
        trainer = onward.Trainer(model, "cross_entropy", optimizer, device="cuda", precision=precision)
        trainer._stepper.train(*next(workload.batches()))
    return gpu.sessions


def at_default_size(name, info=None):
    return Workload(name, info or DATA.get(name, CIFAR), models.defaults(name).batch_size)


def cases():
    for name in ("mlp", "cnn", "resnet", "resnet34", "resnet50", "xception", "lstm", "transformer"):
        for precision in PRECISIONS:
            for clip_norm in (None, 1):
                is_quick = (name, precision) in QUICK and (clip_norm or name in ("mlp", "cnn"))
                yield pytest.param(name, precision, clip_norm, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("name", "precision", "clip_norm"), list(cases()))
def test_a_step_is_captured_and_has_all_its_kernels(name, precision, clip_norm):
    sessions = sessions_of(at_default_size(name), precision, clip_norm=clip_norm)
    assert [session.replays for session in sessions] == [False, True] * (len(sessions) // 2)
    assert not any(without_kernel(session.graph) for session in sessions)


@pytest.mark.long
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["resnet50", "xception"])
def test_a_step_on_photos_is_captured(name, precision):
    assert sessions_of(at_default_size(name, PHOTOS), precision, clip_norm=1)[-1].replays


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "precision", "clip_norm"),
    [("resnet", "fp16", None), ("resnet", "fp32", 1), ("lstm", "fp32", None)],
)
def test_these_steps_need_their_concats_split(name, precision, clip_norm, monkeypatch):
    monkeypatch.delitem(workarounds._WORKAROUNDS, "Concat")
    with pytest.warns(onward.OnwardWarning, match="at most 32 inputs"):
        sessions_of(at_default_size(name), precision, clip_norm=clip_norm)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_patches_of_64_channels_at_224_pixels_stay_within_int32(precision, monkeypatch):
    def step():
        convolutions = [nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3, padding=1)]
        model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return sessions_of(Workload("", replace(PHOTOS, classes=64), 75), precision, model)

    assert step()[-1].replays
    monkeypatch.setattr(cuda, "_MAX_PATCH_ELEMENTS", 2**40)
    monkeypatch.setattr(workarounds, "_MAX_ELEMENTS", 2**40)
    with pytest.raises(AssertionError, match=r"Gather.* overflows int32"):
        step()
