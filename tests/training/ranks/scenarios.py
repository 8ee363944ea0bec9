"""Small trainings that run under mpiexec. One process, given all rows, must arrive at the same results."""

import warnings

import numpy as np

import onward
from onward import nn, optim
from onward.errors import OnwardWarning

# The rows of each rank in each step, for three ranks. With two, the last one takes the third's as well.
UNEVEN = [(2, 2, 2), (3, 0, 0), (0, 1, 2), (1, 0, 0), (3, 0, 0), (2, 2, 2)]


def shares(rows, size):
    return [*rows[: size - 1], sum(rows[size - 1 :])]


def mine(array, rows, rank, size):
    bounds = np.cumsum([0, *shares(rows, size)])
    return array[bounds[rank] : bounds[rank + 1]]


def batches(shape, plan=UNEVEN, classes=3):
    generator = np.random.default_rng(1)
    for rows in plan:
        x = generator.normal(size=(sum(rows), *shape)).astype(np.float32)
        yield x, generator.integers(0, classes, sum(rows)), rows


def trained(model, steps, optimizer=None, loss="cross_entropy", device="cpu", **settings):
    optimizer = optimizer or optim.SGD(0.05, 0.9, weight_decay=0.01)
    trainer = onward.Trainer(model, loss, optimizer, device=device, **{"target": "portable"} | settings)
    place = trainer.global_rank, trainer.world_size
    losses = [trainer.step(mine(x, rows, *place), mine(y, rows, *place)) for x, y, rows in steps]
    trainer.flush()
    return {"losses": np.array(losses), **model.state_dict()}


def deep(dropout=0.0):
    """Three buckets."""
    widths = [(8, 300), (300, 300), (300, 300)]
    hidden = [layer for pair in widths for layer in (nn.Linear(*pair), nn.Tanh(), nn.Dropout(dropout))]
    return nn.Sequential(*hidden, nn.Linear(300, 3))


def uneven_rows_with_dropout_and_clipping(**settings):
    return trained(deep(0.3), batches((8,)), optim.SGD(0.05, 0.9, clip_norm=0.5), target="auto", **settings)


def accumulation_with_dropout_and_masked_targets(**settings):
    steps = list(batches((8,)))[:5]
    steps[0][1][1:] = steps[2][1][:] = -100
    return trained(deep(0.3), steps, accumulate=2, **settings)


def accumulation_with_a_loss_scale_and_empty_ranks():
    """The first, and then the last batch of an update overflows. Only rank 0 has rows, and so statistics."""
    steps = list(batches((2, 4, 4), [(4, 0, 0)] * 6))
    steps[0][0][-1] = steps[3][0][-1] = np.inf
    with warnings.catch_warnings(action="ignore", category=OnwardWarning):
        results = trained(normalised(), steps, precision="fp16", accumulate=2)
    return results | {"losses": np.nan_to_num(results["losses"], posinf=0)}


def accumulation_on_ranks_that_reach_other_layers():
    """Only the first batch reaches a layer, on a rank that the last batch leaves empty."""

    class Optional(nn.Module):
        def __init__(self):
            self.always, self.sometimes = nn.Linear(8, 3), nn.Linear(8, 3)

        def forward(self, x, factor):
            return self.always(x) + (self.sometimes(x) * factor if factor.ndim == 2 else 0)

    model = Optional()
    trainer = onward.Trainer(model, "cross_entropy", optim.SGD(0.1), device="cpu", accumulate=2)
    place = trainer.global_rank, trainer.world_size
    for number, (x, y, rows) in enumerate(batches((8,), [(0, 2, 0), (2, 0, 0)])):
        own = mine(x, rows, *place)
        trainer.step((own, own[:, 0] if number else own[:, :1]), mine(y, rows, *place))
    return model.state_dict()


def normalised():
    convolution = [nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*convolution, nn.Linear(16, 5), nn.BatchNorm1d(5, 0.1, None), nn.Linear(5, 3))


def synchronised_batch_norm(**settings):
    """The rows of the first rank have mean 0 and the others' 10. One batch has a single row."""
    steps = list(batches((2, 4, 4), [(3, 3, 3), (4, 0, 0), (1, 0, 0), (0, 1, 3)]))
    for x, _, rows in steps:
        x[rows[0] :] += 10
    return trained(normalised(), steps, optim.SGD(0.01, 0.9), sync_batchnorm=True, **settings)


def own_batch_norm_beside_empty_ranks():
    """The loss scale makes every write depend on the statistics, which an empty rank does not have."""
    with warnings.catch_warnings(action="ignore", category=OnwardWarning):
        return trained(normalised(), batches((2, 4, 4), [(4, 0, 0)] * 2), precision="fp16")


def synchronised_batch_norm_under_accumulation():
    steps = batches((8,), [(2, 2, 2), (0, 0, 3), (2, 2, 2)])
    model = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))
    return trained(model, steps, sync_batchnorm=True, accumulate=2)


def loss_scale_with_an_overflow_on_one_rank():
    steps = list(batches((8,), [(2, 2, 2), (2, 2, 2), (4, 0, 0), (2, 2, 2)]))
    steps[1][0][-1] = np.inf
    with warnings.catch_warnings(action="ignore", category=OnwardWarning):
        results = trained(nn.Linear(8, 3), steps, precision="fp16")
    return results | {"losses": np.nan_to_num(results["losses"], posinf=0)}


class Branching(nn.Module):
    """Rows whose first feature is large go through a layer of their own. A rank has only one kind."""

    def __init__(self):
        self.usual, self.rare, self.never = (nn.Linear(8, 3) for _ in range(3))

    def forward(self, x):
        rare = x[:, :1] > 5
        if not rare.any():
            return self.usual(x)
        return self.rare(x) if rare.all() else onward.where(rare, self.rare(x), self.usual(x))


def eager_ranks_on_different_branches():
    steps = list(batches((8,), [(2, 1, 1), (2, 0, 0), (2, 1, 1)]))
    steps[0][0][2:, 0] = 6
    return trained(Branching(), steps, graph=False)


def fit_whose_last_batch_leaves_ranks_empty():
    x, y, _ = next(batches((8,), [(7, 0, 0)]))
    model = nn.Sequential(nn.Linear(8, 6), nn.Dropout(0.2), nn.Linear(6, 3))
    trainer = onward.Trainer(model, "cross_entropy", optim.Adam(0.01), device="cpu")
    history = trainer.fit((x, y), 3, 6 // trainer.world_size, val=(x[:1], y[:1]), verbose=False)
    score = trainer.evaluate((x, y), 2)
    metrics = [[epoch[key] for key in sorted(epoch) if key != "seconds"] for epoch in history]
    return {"metrics": np.array(metrics), "score": np.array([score.count, score.loss]), **model.state_dict()}


def stages_of_an_accumulated_update(device="cpu", **settings):
    """For the program of the last batch: the matmuls of each segment, and -1 for each collective."""
    trainer = onward.Trainer(deep(), "cross_entropy", optim.SGD(0.1), device=device, accumulate=2, **settings)
    for x, y, _ in batches((8,), [(2, 2, 2)] * 2):
        trainer.step(x, y)
    stages = trainer._stepper.jit.cache.values()[-1].program.stages
    graphs = [getattr(stage, "graph", None) for stage in stages]
    return {"matmuls": [sum(node.op == "Gemm" for node in graph.nodes) if graph else -1 for graph in graphs]}


ON_GPUS = [
    uneven_rows_with_dropout_and_clipping,
    accumulation_with_dropout_and_masked_targets,
    synchronised_batch_norm,
]
AS_ONE_PROCESS = [
    uneven_rows_with_dropout_and_clipping,
    accumulation_with_dropout_and_masked_targets,
    accumulation_with_a_loss_scale_and_empty_ranks,
    accumulation_on_ranks_that_reach_other_layers,
    synchronised_batch_norm,
    own_batch_norm_beside_empty_ranks,
    synchronised_batch_norm_under_accumulation,
    loss_scale_with_an_overflow_on_one_rank,
    eager_ranks_on_different_branches,
    fit_whose_last_batch_leaves_ranks_empty,
]
