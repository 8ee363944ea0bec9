"""Sessions, buffers and devices. Internal."""

from onward.runtime.device import CPU, Device, count_threads, find_device
from onward.runtime.locking import exclusive, exclusively
from onward.runtime.memory import explaining_out_of_memory
from onward.runtime.program import Program, Segment, Stage, program_on
from onward.runtime.variable import Variable
from onward.runtime.world import World, current_world

__all__ = [
    "CPU",
    "Device",
    "Program",
    "Segment",
    "Stage",
    "Variable",
    "World",
    "count_threads",
    "current_world",
    "exclusive",
    "exclusively",
    "explaining_out_of_memory",
    "find_device",
    "program_on",
]
