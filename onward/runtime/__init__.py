"""Sessions, buffers and devices. Internal."""

from onward.runtime.device import CPU, Device, count_threads
from onward.runtime.distributed.world import World, current_world
from onward.runtime.locking import exclusive, exclusively
from onward.runtime.memory import explaining_out_of_memory
from onward.runtime.program import Program, Segment, Stage
from onward.runtime.variable import Variable
