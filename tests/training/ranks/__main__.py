"""What each rank runs. All checks share one launch, as starting Python takes longer than they do."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import onward
from onward.runtime import current_world
from tests.backends.cuda.stand_in import stand_in_gpu
from tests.training.ranks import options, runs, scenarios

folder, world = Path(sys.argv[1]), current_world()


def save(name, job, **settings):
    onward.manual_seed(world.global_rank)  # rank 0's weights must win
    np.savez(folder / f"{name}.{world.global_rank}.npz", **job(**settings))


def on_gpus():
    for scenario in scenarios.ON_GPUS:
        save(f"{scenario.__name__} on GPUs", scenario, device="cuda")
    save("stages on GPUs", scenarios.stages_of_an_accumulated_update, device="cuda", target="native")
    for option in options.ON_GPUS:
        save(f"{option} on GPUs", partial(options.run, option), device="cuda")


def on_cpus():
    for scenario in scenarios.AS_ONE_PROCESS:
        save(scenario.__name__, scenario)
    for option in options.SPARS:
        save(option, partial(options.run, option))
    if world.world_size == 2:
        for option in ("sparseTopK", "partialUpdate"):
            save(f"resumed {option}", partial(runs.resumed, option, folder))
        save("exported", partial(runs.exported_without_flush, folder))
        save("reported", partial(runs.reported, folder))
        save("refusals", runs.refusals)
        save("stages", scenarios.stages_of_an_accumulated_update)
        save("huge", options.huge_gradients)
        with stand_in_gpu(count=2):
            on_gpus()


on_gpus() if sys.argv[2:] == ["cuda"] else on_cpus()
