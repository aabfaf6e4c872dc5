"""Kernel ops for Hopper: mbarriers, TMA, wgmma and stmatrix."""

from __future__ import annotations

from xdsl.ir import Attribute

from fuser.dialects.op import Op

OPS: list[type[Op]] = []
ATTRIBUTES: list[type[Attribute]] = []
