import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as reference

from tests.launching import launch
from tests.training.metrics.cases import first_row_error, make_cases

CASES = make_cases()


def expected(case):
    scores, y = case.by_row(np.asarray(case.model(case.x), np.float64), case.y)
    if "rmse" in case.names:
        return {
            "rmse": reference.mean_squared_error(y, scores) ** 0.5,
            "mae": reference.mean_absolute_error(y, scores),
            "r2": reference.r2_score(y, scores),
        }
    if scores.ndim > y.ndim and scores.shape[1] == 2:
        scores = scores[:, 1] - scores[:, 0]
    has_classes = scores.ndim > y.ndim
    scores, chosen = (softmax(scores, 1), scores.argmax(1)) if has_classes else (scores, scores > 0)
    f1 = reference.f1_score(y, chosen, average="macro" if scores.ndim == 2 else "binary")
    found = {
        "accuracy": (chosen == y).mean(),
        "f1": f1,
        "dice": f1,
        "miou": reference.jaccard_score(y, chosen, average="macro"),
        "auc": reference.roc_auc_score(y, scores, multi_class="ovr"),
    }
    if "top5" in case.names:
        found["top5"] = reference.top_k_accuracy_score(y, scores, k=5)
        found["perplexity"] = np.exp(reference.log_loss(y, scores))
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_figures_are_scikit_learns_at_any_batch_size(name):
    case = CASES[name]
    for batch_size in (5, 64):
        assert case.evaluate(batch_size).metrics == pytest.approx(expected(case), rel=1e-5)


@pytest.mark.xdist_group("ranks")
def test_two_ranks_with_an_uneven_last_batch_get_the_same(tmp_path):
    assert launch(2, "-m", "tests.training.metrics.cases", tmp_path) == (0, "")
    first, second = ((tmp_path / f"{rank}.json").read_text() for rank in range(2))
    assert first == second
    results, numbers = json.loads(first), CASES["numbers"]
    for name, case in CASES.items():
        assert results[name] == pytest.approx(expected(case), rel=1e-5), name
    in_order = first_row_error(np.asarray(numbers.model(numbers.x)), numbers.y)
    assert results["function"] == {"first_row_error": pytest.approx(in_order, rel=1e-5)}
    assert results["idle"]["accuracy"] in (0, 1)
    assert np.isnan(results["idle"]["auc"])


def test_constant_scores_earn_nothing():
    case = make_cases()["classes"]
    case.model.load_state_dict({name: 0 * array for name, array in case.model.state_dict().items()})
    score = case.evaluate(8)
    assert (score.top5, score.auc) == ((case.y < 5).mean(), 0.5)
    assert score.perplexity == pytest.approx(8)
