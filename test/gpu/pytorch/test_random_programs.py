"""Random programs of views, updates in place and ops that stay with PyTorch, against eager.

All values are small integers, so every order of evaluation gives the same bits.
"""

import random

import torch
from support.pytorch import DEVICE, compiled, duplicate

N = 4
PURE = [
    "{a} + {b}", "{a} - {b}", "({a} * {b}) % 5", "{a}.clone()", "{a}.maximum({b})", "-{a}",
    "{a}.half().float()", "{a}.sum(0) % 7 + {b}", "{a}.amax(1, True) - {b}", "{a}[1] + {b}",
    "torch.where({a} > {b}, {a}, 1.0)", "torch.full_like({a}, 2)", "torch.cat([{a}[2:], {b}[:2]])",
    "({a} @ {b}) % 3", "{a} % 3 @ ({b} % 3)", "{a}.sort(0).values",
    "(torch.var_mean({a}, 0)[1] * 4).round() + {b}", "{a}.index_put((rows,), {b}[:2])",
    "{a}.slice_scatter({b}[:1], 0, 1, 2)",
]  # fmt: skip
VIEWS = ["{a}.t()", "{a}[:]", "{a}[None].squeeze(0)"]
UPDATES = [
    "{a}.add_({b} % 3)", "{a}.copy_({b} * 1)", "{a}[rows] = {b}[:2] + 1", "{a}[1:3] = {b}[2:] * 1",
    "{a}[:, 0] = {b}[1] - 1", "{a}.zero_()", "{a}.diagonal().neg_()",
]  # fmt: skip


def draw_program(seed):
    draw, names, lines = random.Random(seed), ["x", "y", "z"], []
    for i in range(draw.randint(3, 14)):
        forms = draw.choices([PURE, VIEWS, UPDATES], [6, 1, 2])[0]
        a, b = (draw.choice(draw.choice([names, names[-3:]])) for _ in "ab")
        text = draw.choice(forms).format(a=a, b=b)
        lines.append(text if forms is UPDATES else f"v{i} = {text}")
        names += [] if forms is UPDATES else [f"v{i}"]
    lines.append(f"return {names[-1]}, {', '.join(draw.sample(names, 2))}")
    return "\n    ".join(["def f(x, y, z, rows):", *lines])


def test_random_programs_match_eager(examples):
    for seed in examples(4):
        source, scope = draw_program(seed), {"torch": torch}
        exec(source, scope)
        generator = torch.Generator().manual_seed(seed)
        x, y, z = (torch.randint(-3, 4, (N, N), generator=generator).float() for _ in "xyz")
        args = [t.to(DEVICE) for t in (x, y.t(), z, torch.tensor([3, 1]))]
        ours = duplicate(args)
        run = compiled(scope["f"], dynamic=seed % 5 == 4, matmul=["torch", "fuser"][seed % 2])
        actual, expected = [*run(*ours), *ours], [*scope["f"](*args), *args]
        assert all(map(torch.equal, actual, expected)), f"seed {seed}:\n{source}"
