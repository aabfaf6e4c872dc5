"""The simulator runs the kernel dialect on the CPU and checks every access."""

from fuser.backend_sim.simulator import Simulator
from fuser.backend_sim.traffic import Traffic

__all__ = ["Simulator", "Traffic"]
