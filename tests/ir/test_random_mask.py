from functools import cache

import numpy as np
import pytest

from onward import ir
from onward.ir.ops.random_mask import RandomKey, keep_mask
from onward.ir.ort import open_session, plain_options

NAMES = ("seed", "update", "first_row")


@cache
def graph(shape, rows, drop, site, batch_axis):
    inputs = {name: ir.placeholder(ir.type_of(np.array(0, np.int64))) for name in NAMES}
    return ir.Graph(
        inputs, {"mask": keep_mask(RandomKey(*inputs.values(), site, rows), shape, drop, batch_axis)}
    )


@cache
def session(*arguments):
    return open_session(ir.to_proto(graph(*arguments)), plain_options(threads=1))


def mask(shape=(64, 8, 512), *, rows=None, drop=0.5, site=0, batch_axis=None, **state):
    feeds = {name: np.array(state.get(name, 0), np.int64) for name in NAMES}
    return session(shape, rows or shape[0], drop, site, batch_axis).run(None, feeds)[0]


def standardized(keep, drop):
    return (keep - (1 - drop)) / np.sqrt(drop * (1 - drop))


def assert_standard_normal(scores):
    """Each score is a sum of many terms of mean 0 and variance 1, over the root of their number."""
    scores = np.ravel(scores)
    assert abs(scores).max() < 5.5
    assert abs(scores.mean()) < 4.5 / np.sqrt(scores.size)
    assert abs(scores.var() - 1) < 4.5 * np.sqrt(2 / scores.size)


def pair_scores(vectors):
    return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)] / np.sqrt(vectors.shape[1])


@pytest.mark.parametrize("drop", [0.02, 0.1, 0.5, 0.9])
def test_the_keep_rate_holds_for_each_row_and_each_element(drop):
    draws = standardized(mask((1024, 4, 512), drop=drop), drop).reshape(1024, -1)
    assert_standard_normal(draws.sum(1) / np.sqrt(2048))
    assert_standard_normal(draws.sum(0) / np.sqrt(1024))


@pytest.mark.parametrize("drop", [0.1, 0.5])
@pytest.mark.parametrize("varied", [*NAMES, "site"])
def test_masks_are_independent_across(varied, drop):
    masks = [mask((1, 8, 512), drop=drop, **{varied: number}).ravel() for number in range(48)]
    assert_standard_normal(pair_scores(standardized(np.array(masks), drop)))


def test_seeds_updates_and_rows_do_not_stand_in_for_each_other():
    masks = [mask((8, 4096), seed=seed, update=update) for seed in (-1, 0, 1, 2**40) for update in range(4)]
    assert_standard_normal(pair_scores(standardized(np.concatenate(masks), 0.5)))


@pytest.mark.parametrize("drop", [0.1, 0.5])
def test_the_elements_of_a_row_are_independent(drop):
    draws = standardized(mask((4096, 3, 512), drop=drop), drop)[:, :, :64]
    assert_standard_normal(pair_scores(draws.reshape(4096, -1).T))


def test_the_corners_of_a_rectangle_do_not_predict_each_other():
    draws = standardized(mask(), 0.5)
    across_rows, across_runs = draws[::2] * draws[1::2], draws[:, ::2] * draws[:, 1::2]
    for pairs in (across_rows, across_runs):
        assert_standard_normal((pairs[..., ::2] * pairs[..., 1::2]).sum(-1) / 16)


@pytest.mark.parametrize(
    ("shape_of", "axis", "given"),
    [
        (lambda rows: (rows,), 0, None),
        (lambda rows: (rows, 3, 700), 0, None),
        (lambda rows: (7, rows, 16), 1, None),
        (lambda rows: (rows * 3, 6, 6), 0, None),
        (lambda rows: (6, rows, 5), 1, 1),
        (lambda rows: (7, 5, rows), 2, -1),
    ],
)
def test_the_parts_of_a_batch_get_the_masks_of_the_whole(shape_of, axis, given):
    parts = [
        mask(shape_of(rows), rows=rows, first_row=first, batch_axis=given) for first, rows in [(0, 4), (4, 2)]
    ]
    np.testing.assert_array_equal(np.concatenate(parts, axis), mask(shape_of(6), rows=6, batch_axis=given))


def test_parts_differ_where_there_is_no_batch_axis():
    first, second = (mask((7, 301), rows=4, first_row=row) for row in (0, 4))
    assert 0.45 < (first == second).mean() < 0.55


def test_a_mask_is_plain_arithmetic_with_two_large_passes():
    nodes = graph((16, 4, 128, 128), 16, 0.1, 0, None).nodes
    assert {node.op for node in nodes} == {"Add", "Cast", "Div", "Greater", "Mul", "Reshape"}
    large = [node.op for node in nodes if node.outputs[0].size > 20_000]
    assert large == ["Mul", "Greater", "Reshape"]
