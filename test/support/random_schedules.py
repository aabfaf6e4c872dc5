"""Random programs with random manual schedules. Both are Python text, so a failure can be pasted.

Values are small integers, so every order of summation gives the same bits as NumPy.
"""

import contextlib

import ml_dtypes
import numpy as np

import fuser
from fuser.dialects.index import estimate
from fuser.passes.iterdomain.nesting import Nesting

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 24, 32, 33, 48, 64)
FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 16, 32)
DTYPES = ("float32", "float32", "float32", "float16", "bfloat16", "int32", "float64", "int8")
MAX_ELEMENTS = 1500
NAMES = {"np": np, "fuser": fuser, "bfloat16": ml_dtypes.bfloat16}


class Case:
    """Draws a program at once, and its schedule when the compiler first asks for it."""

    def __init__(self, random):
        self.random = random
        self.dtype = random.choice(DTYPES)
        self.dynamic = self.chance(0.3)
        self.shape = [random.choice(EXTENTS) for _ in range(random.choice((1, 2, 2, 2, 3)))]
        while np.prod(self.shape) > MAX_ELEMENTS:
            self.shape[np.argmax(self.shape)] //= 2
        self.style = random.choice(("tiled", "tiled", "alike", "alike", "apart"))
        self.makers, self.body, self.schedule = {}, [], None
        self._draw_program()
        self.arguments = self._arguments(self.shape)
        self.longer = [n + random.choice((0, 1, 4, 16)) * (n > 1) for n in self.shape]

    def chance(self, p):
        return self.random.randrange(100) >= 100 * (1 - p)

    def __str__(self):
        shapes = {name: a.shape for name, a in self.arguments.items()}
        plan = "\n    ".join(["def plan(s):", *(self.schedule or ())])
        return (
            f"# {self.dtype} {shapes}, dynamic={self.dynamic} {self.longer}\n{self.source}\n{plan}"
        )

    @property
    def source(self):
        return "\n    ".join([f"def program({', '.join(self.makers)}):", *self.body])

    def check(self, device):
        scope = dict(NAMES)
        exec(self.source, scope)
        program = scope["program"]
        fused = fuser.jit(program, schedule=self.plan, dynamic=self.dynamic, device=device)
        self._compare(fused, program, self.shape)
        if self.dynamic:
            with contextlib.suppress(fuser.ScheduleError):
                self._compare(fused, program, self.longer)
        return fused

    def _compare(self, fused, program, shape):
        ours, theirs = (list(self._arguments(shape).values()) for _ in range(2))
        for actual, exact in zip([*fused(*ours), *ours], [*program(*theirs), *theirs], strict=True):
            np.testing.assert_array_equal(np.float64(actual), np.float64(exact), strict=True)

    # The program.

    def _arguments(self, shape):
        return {name: make(shape) for name, make in self.makers.items()}

    def _argument(self, shape_of=list):
        """A new argument, whose shape follows from that of the program's values."""
        number, skip = len(self.makers), self.random.choice((0, 0, 0, 0, 1, 2))
        transposed = self.chance(0.1)

        def make(whole):
            shape = shape_of(whole)
            data = np.random.default_rng(number).integers(-3, 4, np.prod(shape) + skip)
            flat = data.astype(NAMES.get(self.dtype, self.dtype))[skip:]
            return flat.reshape(shape, order="F" if transposed else "C")

        self.makers[f"x{number}"] = make
        return f"x{number}.astype(np.{'int32' if 'int' in self.dtype else 'float32'})"

    def _value(self, text):
        name = f"t{len(self.body)}"
        tagged = self.chance(0.5) and not text.endswith("32)")
        self.body.append(f'{name} = fuser.tag({text}, "{name}")' if tagged else f"{name} = {text}")
        return name

    def _draw_program(self):
        random, rank = self.random, len(self.shape)
        values = [self._value(self._argument())]
        for _ in range(random.randint(1, 3)):
            values.append(self._value(self._step(values[-1], random.choice(values))))
        axes = tuple(sorted(random.sample(range(rank), random.randint(1, rank))))
        kind = random.choice(("sum", "sum", "sum", "max", "max", "argmax"))
        reduced = f"{values[-1]}.{kind}({axes[0] if kind == 'argmax' else axes})"
        narrow = f"{values[-1]}.astype(x0.dtype)"
        endings = [[narrow], [narrow], [reduced], [reduced], [f"{reduced} + 1"], [reduced, narrow]]
        outputs = random.choice([*endings, [narrow, f"{random.choice(values)} * 2"]])
        if self.chance(0.08):
            self.body.append(f"x0[...] = {narrow}")
        self.body.append(f"return {', '.join(outputs)},")

    def _step(self, last, other):
        random, shape, rank = self.random, self.shape, len(self.shape)
        axis = random.randrange(rank)
        kind = random.choice("aabbbccrrrfptgjv")
        if kind == "b":
            kept, first = [self.chance(0.5) for _ in shape], random.randrange(rank)
            return f"{last} + {self._argument(lambda s: np.where(kept, s, 1)[first:])} * 2"
        if kind == "c":
            return f"np.maximum({last}, -{other})"
        if kind == "r":
            return f"{other} - {last}.{random.choice(('sum', 'max'))}({axis}, keepdims=True)"
        if kind == "f":
            return f"{other} + np.flip({last}, {axis})"
        if kind == "p" and shape[axis] > 2:
            count = random.choice([n for n in (1, 2, 4) if n < shape[axis]])
            widths = [(count * (at == axis), 0) for at in range(rank)]
            return f"np.pad({last}[{':, ' * axis}:-{count}], {widths})"
        if kind == "g":
            index = f"x{len(self.makers)}"
            self.makers[index] = lambda s: np.arange(s[axis]) * 5 % s[axis]
            return f"{other} + fuser.ops.take({self._argument()}, {index}, {axis})"
        if kind == "j" and shape[axis] > 1:
            at, before = random.randrange(1, shape[axis]), ":, " * axis
            return f"np.concatenate([{last}[{before}{at}:], {other}[{before}:{at}]], {axis})"
        if kind == "v":
            return f"{last} + {self._argument(np.prod)}.reshape({last}.shape)"
        if kind == "t":
            return f"{last} - {self._argument(lambda s: s[::-1])}.T"
        return f"{last} + 1"

    # The schedule.

    def plan(self, s):
        if self.schedule is not None:
            exec("\n".join(self.schedule), {"s": s})
            return
        self.s, self.schedule = s, []
        self._draw_schedule(s)

    def _do(self, stage, call):
        subject = "s" if stage is None else self._name(stage)
        self.schedule.append(f"{subject}.{call}")
        return eval(self.schedule[-1], {"s": self.s})

    def _name(self, stage):
        for group in ("inputs", "outputs"):
            if stage in getattr(self.s, group):
                return f"s.{group}[{getattr(self.s, group).index(stage)}]"
        return f's["{stage.label}"]'

    def _visible(self):
        hidden = [stage.finisher for stage in self.s.stages]
        return [stage for stage in self.s.stages if stage not in hidden]

    def _draw_schedule(self, s):
        random, caches = self.random, []
        for stage in s.inputs:
            if self.chance(0.6) and s.consumers(stage):
                how = random.choice(('"local"', '"shared"', '"shared", via="cp.async"'))
                caches.append(self._do(stage, f"cache_after({how})"))
        for stage in self._visible():
            if stage in s.outputs and self.chance(0.2):
                self._do(stage, f"cache_before({random.choice(('local', 'shared'))!r})")
            elif stage not in (*s.outputs, *caches) and self.chance(0.4):
                self._do(stage, f"set_memory({'global' if self.chance(0.1) else 'shared'!r})")
            elif (
                stage not in s.outputs
                and self.chance(0.15)
                and s.consumers(stage.finisher or stage)
            ):
                caches.append(
                    self._do(stage, f"cache_after({random.choice(('local', 'shared'))!r})")
                )
        widest = max(len(stage.loops) for stage in self._visible())
        stages = [stage for stage in self._visible() if len(stage.loops) == widest]
        reference = random.choice([stage for stage in stages if stage.reducers] or stages[-1:])
        if self.style == "apart":
            self._schedule_apart()
        else:
            self._schedule_like(reference)
        for stage in self._visible():
            self._refine(stage)
        if self.chance(0.5):
            self._do(None, "inline_most()")
        elif self.chance(0.8):
            position = random.randint(0, len(reference.loops))
            self._do(None, f"inline_at({self._name(reference)}, {position})")
        for stage, loops in Nesting(s.stages).shared.items():
            wanted = self.chance(0.5 if stage in caches else 0.1)
            if wanted and loops and not stage.reducers and stage in self._visible():
                self._do(stage, f"circular_buffer({random.randint(2, 4)})")

    def _schedule_like(self, reference):
        (self._tile if self.style == "tiled" else self._transform)(reference)
        self._do(None, f"transform_like({self._name(reference)})")
        if self.style == "tiled":
            self._do(reference, "parallelize(-1, 'vectorize').parallelize(-2, 'TIDx')")
            self._bind(reference, ["BIDx", "TIDy", "cluster", *["serial"] * 6])
        else:
            self._bind(reference, ["TIDx", "TIDx", "BIDx", "TIDy", "BIDy", "TIDz", "cluster"])
        self._do(None, f"parallelize_like({self._name(reference)})")

    def _schedule_apart(self):
        """One block, whose stages walk their axes each in its own way and meet in shared memory."""
        for stage in self._visible():
            if stage not in self.s.outputs and stage.memory == "local":
                self._do(stage, "set_memory('shared')")
            self._transform(stage)
            self._bind(stage, ["TIDx", "TIDx", "TIDy"], most=32)

    def _transform(self, stage, first=0):
        """Transforms the unbound axes from `first` on."""
        random = self.random
        for _ in range(random.randint(0, 4)):
            free = [at for at, loop in enumerate(stage.loops) if loop.kind == "serial"][first:]
            if not free:
                return
            at, kind = random.choice(free), random.choice("sssssommmrw")
            reduced = [loop not in stage.kept_loops for loop in stage.loops]
            alike = at + 1 in free and reduced[at] == reduced[at + 1]
            if kind in "so" and np.prod([loop.extent.lo for loop in stage.loops]) < 2000:
                outer = ", inner=False" * (kind == "o")
                self._do(stage, f"split({at}, {random.choice(FACTORS)}{outer})")
            elif kind in "mw" and alike:
                self._do(stage, f"merge({at})" if kind == "m" else f"swizzle({at}, {at + 1})")
            elif kind == "r" and not first:
                order = random.sample(range(len(stage.loops)), len(stage.loops))
                self._do(stage, f"reorder({order})")

    def _tile(self, stage):
        """As a person would: vectors, then threads, and what is left is mostly serial."""
        while len(stage.loops) > 1 and self.chance(0.4):
            if len({loop in stage.kept_loops for loop in stage.loops[-2:]}) == 1:
                self._do(stage, "merge(-2)")
        size = estimate(stage.loops[-1].extent)
        lanes = self.random.choice([n for n in (1, 2, 4, 4, 8, 8, 16) if size % n == 0])
        self._do(stage, f"split(-1, {lanes}).split(-2, {self.random.choice((2, 3, 4, 8, 32))})")
        if self.chance(0.4):
            self._do(stage, "split(-3, 2).parallelize(-3, 'unroll')")
            if self.chance(0.5):
                self._do(stage, "split(-4, 1).parallelize(-4, 'unswitch')")

    def _bind(self, stage, kinds, most=256):
        random, threads = self.random, 1
        for at in random.sample(range(len(stage.loops)), len(stage.loops)):
            loop, taken = stage.loops[at], [loop.kind for loop in stage.loops]
            size, kind = loop.extent.hi, random.choice([*kinds, "unroll", "unswitch", "serial"])
            if (
                self.style != "tiled"
                and at == len(stage.loops) - 1
                and loop.extent.lo == size <= 16
                and self.chance(0.5)
            ):
                split = self.s.axes.made_by.get(loop.axis)
                uneven = split is not None and (split.inputs[0].hi + 1) % size
                kind = "unroll" if uneven else "vectorize"
            limit = {"T": min(most, 256 // threads), "c": 8, "u": 32}.get(kind[0], np.inf)
            fits = size <= (min(limit, 64) if kind == "TIDz" else limit) or kind == "unswitch"
            if loop.kind == "serial" != kind and fits and (kind not in taken or kind == "unroll"):
                self._do(stage, f"parallelize({at}, {kind!r})")
                threads *= size if kind[0] == "T" else 1

    def _refine(self, stage):
        """What one stage does unlike the others."""
        reduced = [at for at, loop in enumerate(stage.loops) if loop not in stage.kept_loops]
        if len(reduced) > 1 and self.chance(0.4):
            some = self.random.sample(reduced, self.random.randint(1, len(reduced) - 1))
            self._do(stage, f"rfactor({sorted(some)})")
        elif self.chance(0.05 if self.style == "tiled" else 0.25):
            self._transform(stage, first=1)
            if stage.memory == "shared":
                self._bind(stage, ["TIDx", "TIDy"])
        across = [loop.kind for loop in stage.loops if loop not in stage.kept_loops]
        if (
            any(kind.startswith("BID") for kind in across)
            and self.chance(0.3)
            and stage in self.s.outputs
        ):
            self._do(stage, "serialize_grid_reduction()")
