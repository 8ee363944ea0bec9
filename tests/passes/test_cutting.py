import numpy as np

from onward import passes
from onward.ir import Graph, TensorType, op, placeholder
from onward.ir.ops.collectives import Collective, bucket_sum, sum_over_ranks
from onward.ir.types import FLOAT32
from onward.passes import cutting
from onward.passes.distributed.buckets import plan_buckets
from onward.runtime import Program, Segment, Variable

VECTOR = TensorType(FLOAT32, (4,))


def stages_of(inputs, outputs):
    return passes.cut(passes.order_collectives(Graph(inputs, outputs), ["x"], idle=False))


def outline(stages):
    return [s.op if isinstance(s, Collective) else [node.op for node in s.nodes] for s in stages]


def test_a_bucket_starts_before_the_work_for_the_next_and_is_applied_before_the_last_arrives():
    x, a, b = (placeholder(VECTOR) for _ in range(3))
    late, early = op.Tanh(op.Exp(x) * a), op.Sin(x)
    (for_a,), (for_b,) = bucket_sum([early]), bucket_sum([late])
    stages = stages_of({"x": x, "a": a, "b": b}, {"next.a": a - for_a, "next.b": b + for_b})
    send = "ranks.BucketSum"
    assert outline(stages) == [["Sin"], send, ["Exp", "Mul", "Tanh"], send, ["Sub"], ["Add"]]


def test_state_is_not_written_before_a_later_segment_has_read_it():
    x, a, b = (placeholder(VECTOR) for _ in range(3))
    (for_a,), (for_b,) = bucket_sum([op.Sin(x)]), bucket_sum([op.Cos(x)])
    stages = stages_of({"x": x, "a": a, "b": b}, {"next.a": a - for_a, "next.b": for_b * a})
    assert outline(stages)[-2:] == ["ranks.BucketSum", ["Sub", "Mul"]]


def test_parts_write_state_only_after_its_views_and_copies_were_read(monkeypatch):
    monkeypatch.setattr(cutting, "MAX_NODES", 1)
    a, b, c = (placeholder(VECTOR) for _ in range(3))
    square, next_a, next_b = a.reshape((2, 2)), op.Exp(a), op.Neg(b)
    outputs = {"next.a": next_a, "next.b": next_b, "next.c": b, "y": op.Sin(square) + op.Cos(square)}
    stages = passes.cut(Graph({"a": a, "b": b, "c": c}, outputs))
    start = np.arange(4, dtype=np.float32)
    state = {name: Variable.holding(start + i) for i, name in enumerate("abc")}
    program = Program([Segment(stage) for stage in stages], state, 1)
    program.run({})
    assert len(stages) > 3
    expected = {"a": np.exp(start), "b": -1 - start, "c": start + 1, "y": np.sin(start) + np.cos(start)}
    for name, array in expected.items():
        np.testing.assert_allclose(program.result(name).ravel(), array, rtol=1e-6)


def test_a_bucket_overtakes_the_small_sums_that_it_does_not_need():
    x = placeholder(VECTOR)
    first = sum_over_ranks(x)
    second = sum_over_ranks(op.Exp(first))
    outputs = {"y": bucket_sum([op.Sin(first)])[0], "z": bucket_sum([second])[0]}
    sent = [stage.op for stage in stages_of({"x": x}, outputs) if isinstance(stage, Collective)]
    assert sent == ["ranks.Sum", "ranks.BucketSum"] * 2


def test_buckets_keep_the_order_and_hold_about_an_eighth_each():
    types = dict.fromkeys(range(32), TensorType(FLOAT32, (1 << 18,)))
    assert plan_buckets(types) == [list(range(start, start + 4)) for start in range(0, 32, 4)]
    assert plan_buckets(dict.fromkeys("abc", VECTOR)) == [["a", "b", "c"]]


def chain(length):
    """Five segments, each of which hands a vector to the next."""
    names = ["x", "a", "b", "c", "d", "y"]
    values = [placeholder(TensorType(FLOAT32, (length,))) for _ in range(5)]
    segments = [Segment(Graph({names[i]: v}, {names[i + 1]: v * 2 + i})) for i, v in enumerate(values)]
    return Program(segments, {"x": Variable.holding(np.ones(length, np.float32))}, threads=1)


def test_what_segments_hand_on_shares_memory_within_a_program_and_across_shapes():
    programs = [chain(length) for length in (3_000_000, 2_999_000, 1_500_000)]
    places = [place for program in programs for place in program._shared.values()]
    assert len({(id(variable), offset) for variable, offset in programs[0]._shared.values()}) == 2
    assert len({id(place.variable) for place in places[:8]}) == len({id(p.variable) for p in places[:4]})
    for program in programs:
        program.run({})
    assert all((program.variables["y"].read() == 58).all() for program in programs)
