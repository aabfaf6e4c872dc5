"""The iterdomain dialect says how a fusion is walked."""

from xdsl.ir import Dialect

IterDomain = Dialect("iterdomain", [])
