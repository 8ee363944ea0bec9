import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

import onward
from onward import nn, optim
from onward.training.checkpoint.run import _joined
from tests.launching import launch
from tests.training.ranks import options, runs, scenarios
from tests.training.report_page import Page, counted

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def run(size):
        folder = tmp_path_factory.mktemp(f"ranks{size}")
        return folder, *launch(size, "-m", "tests.training.ranks", folder)

    def checked(size):
        folder, code, output = run(size)
        assert (code, output) == (0, "")
        return folder

    return checked


@pytest.fixture(scope="module")
def results(folder_of):
    return lambda name, size=2: [dict(np.load(folder_of(size) / f"{name}.{r}.npz")) for r in range(size)]


def assert_identical(first, *others):
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("scenario", scenarios.AS_ONE_PROCESS)
def test_two_and_three_ranks_end_as_one_process_does(results, scenario):
    onward.manual_seed(0)
    alone = scenario()
    for size in (2, 3):
        ranks = results(scenario.__name__, size)
        assert_identical(*ranks)
        for name, expected in alone.items():
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(ranks[0][name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("option", options.SPARS)
def test_an_option_does_what_its_numpy_statement_does(results, option, size):
    ranks = results(option, size)
    assert_identical(*ranks)
    found = np.stack([ranks[0]["second"].ravel(), ranks[0]["first"].ravel()])
    expected = options.stated(option, size)
    # The last bit of a gradient can decide its rounding, or whether it is sent.
    assert np.mean(abs(found - expected) > 2e-8) < 1e-3
    if option != "plain" and option != "partialupdate":
        assert np.mean(abs(found - options.stated("plain", size)) > 2e-8) > 0.5


@pytest.mark.parametrize("name", [*(each.__name__ for each in scenarios.ON_GPUS), *options.ON_GPUS])
def test_the_cuda_runtime_on_stand_ins_for_gpus_and_nccl_gives_the_same(results, name):
    for found, expected in zip(results(f"{name} on GPUs"), results(name), strict=True):
        for key, array in expected.items():
            np.testing.assert_allclose(found[key], array, rtol=1e-5, atol=1e-5, err_msg=key)


def test_partial_updates_differ_by_rank_until_an_export_averages_them(results):
    first, second = results("exported")
    assert not np.array_equal(first["before"], second["before"])
    np.testing.assert_array_equal(first["stored"], (first["before"] + second["before"]) / 2)
    assert first["written"] and not second["written"]


@pytest.mark.parametrize("name", ["stages", "stages on GPUs"])
def test_under_accumulation_the_backward_pass_goes_on_between_the_buckets(results, name):
    _, _counts, *backward, _update = results(name, 2)[0]["matmuls"]
    assert backward.count(-1) == 3
    assert all(backward[position - 1] > 0 for position, matmuls in enumerate(backward) if matmuls == -1)


def test_a_float16_sum_cannot_overflow_and_hides_no_nan(results):
    np.testing.assert_allclose(-results("huge")[0]["weight"], [[5e4, 6e4, np.nan]], rtol=1e-3)


@pytest.mark.parametrize("option", ["sparseTopK", "partialUpdate"])
def test_a_resumed_run_takes_up_each_ranks_own_state(results, option):
    for arrays in results(f"resumed {option}"):
        for name in (name for name in arrays if name.startswith("unbroken/")):
            np.testing.assert_array_equal(arrays[name.replace("unbroken", "resumed")], arrays[name])


def test_residuals_keep_their_sum_under_another_number_of_ranks(folder_of):
    out = folder_of(2) / "sparseTopK"
    parts = {path.stem: load_file(path) for path in max((out / "checkpoint").iterdir()).glob("*.safetensors")}
    name = "trainer/residual.1.0.weight"
    owed = parts["state"][name] + parts["rank1"][name]
    assert not np.array_equal(parts["state"][name], parts["rank1"][name])
    np.testing.assert_allclose(3 * _joined(parts, 2, 3)[name], owed, rtol=1e-5, atol=1e-9)
    assert runs.fitted("sparseTopK", out, resume=True, epochs=2)._stepper.updates == 6 + 11


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("shape", "disagree on the weight 'weight': rank 0 has float32[3, 8], and rank 1 has float32[4, 8]"),
        ("option", "disagree on the dist option: rank 0 has fp32, and rank 1 has fp16"),
        ("optimizer", "disagree on the optimizer's lr"),
        ("data", "disagree on the data: rank 0 has 22 rows"),
        ("epochs", "disagree on epochs"),
        ("evaluation", "and rank 1 has 21 rows"),
        ("loader", "seed the loader alike"),
        ("rate", "disagree on the learning rate"),
        ("frozen", "rank 1 has float32[3], frozen"),
        ("diverging", "at step 1"),
    ],
)
def test_every_rank_is_refused_with_the_cause(results, job, message):
    for messages in results("refusals"):
        assert message in str(messages[job])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dist_option": "fp8"}, "fp32, fp16, bf16, partialUpdate, sparseTopK, sparseThreshold"),
        ({"dist_option": "sparseTopK", "spars": 1.5}, "at most 1"),
        ({"spars": 0}, "above 0"),
        ({"spars": float("nan")}, "above 0"),
    ],
)
def test_a_bad_option_is_refused_also_by_one_process(settings, message):
    with pytest.raises(onward.OnwardError, match=message):
        onward.Trainer(nn.Linear(2, 2), "mse", optim.SGD(), **settings)


def test_the_confusion_matrix_counts_the_rows_of_all_ranks(results, folder_of):
    first = results("reported")[0]
    assert Page(folder_of(2) / "reported").matrix == counted(first["wanted"], first["chosen"])
