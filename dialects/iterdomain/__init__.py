"""The iterdomain dialect says how a fusion is walked.

A function declares root axes, derives more by splits, merges and swizzles, and lists stages. A
stage has a scalar body over some axes, loops derived from them, a memory space and an inline depth.
Two stages that name the same axis do not yet share a loop; only an inline depth makes them.
"""

from xdsl.ir import Dialect

from fuser.dialects.iterdomain import axes, stages

IterDomain = Dialect("iterdomain", [*axes.OPS, *stages.OPS])
