"""The CUDA form of each op that allocates, reads or writes a buffer."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.backend_cuda.scalars import C_TYPES, NARROW
from fuser.backend_cuda.writer import Forms, Writer, is_packed
from fuser.dialects.index import TRUE, ZERO, Expr, divides
from fuser.dialects.kernel import memory
from fuser.dialects.kernel.instructions import WORD
from fuser.dialects.types import array_of, dtype_of

_PIECES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}

_PEER = """template <typename T>
__device__ __forceinline__ const T* fuser_peer(const T* address, int rank) {
  const T* r;
  asm("mapa.u64 %0, %1, %2;" : "=l"(r) : "l"(address), "r"(rank));
  return r;
}"""


_SHIFT = """template <int N>
__device__ __forceinline__ void fuser_shift(unsigned* to, const unsigned* from, int bytes) {
  unsigned near[N + 2], nearer[N + 1];
  #pragma unroll
  for (int i = 0; i < N + 2; ++i) near[i] = bytes & 8 ? from[i + 2] : from[i];
  #pragma unroll
  for (int i = 0; i < N + 1; ++i) nearer[i] = bytes & 4 ? near[i + 1] : near[i];
  #pragma unroll
  for (int i = 0; i < N; ++i)
    asm("shf.r.wrap.b32 %0, %1, %2, %3;"
        : "=r"(to[i]) : "r"(nearer[i]), "r"(nearer[i + 1]), "r"(bytes * 8));
}"""


def _global_store(piece: str, parts: str) -> str:
    """NVRTC may cut a plain assignment of a vector into several stores."""
    slots = ", ".join(f"%{i + 1}" for i in range(len(parts)))
    inputs = ", ".join(f'"r"(v.{part})' for part in parts)
    return (
        f"__device__ __forceinline__ void fuser_store(void* address, {piece} v) {{\n"
        f'  asm volatile("st.global.v{len(parts)}.b32 [%0], {{{slots}}};"\n'
        f'               :: "l"(address), {inputs} : "memory");\n}}'
    )


_GLOBAL_STORES = {8: _global_store("uint2", "xy"), 16: _global_store("uint4", "xyzw")}


def _piece(buffer: SSAValue, width: int) -> tuple[str, int]:
    """The C type that holds `width` elements, and its size."""
    dtype = dtype_of(buffer)
    return C_TYPES[dtype] if width == 1 else _PIECES[width * dtype.size], width * dtype.size


def _read(out: Writer, buffer: SSAValue, index: Expr, width: int = 1) -> str:
    piece, size = _piece(buffer, width)
    if size < WORD and is_packed(buffer):
        return f"fuser_get<{piece}>({out.name(buffer)}, {out.index(index // width)})"
    element = out.element(buffer, index)
    return element if width == 1 else f"*(const {piece}*)&{element}"


def _write(out: Writer, buffer: SSAValue, index: Expr, value: str, width: int = 1) -> str:
    piece, size = _piece(buffer, width)
    if size < WORD and is_packed(buffer):
        return f"fuser_put<{piece}>({out.name(buffer)}, {out.index(index // width)}, {value});"
    element = out.element(buffer, index)
    if width > 1 and size in _GLOBAL_STORES and array_of(buffer).memory == "global":
        out.helper(_GLOBAL_STORES[size])
        return f"fuser_store(&{element}, {value});"
    return f"{element} = {value};" if width == 1 else f"*({piece}*)&{element} = {value};"


def _alloc(out: Writer, op: memory.AllocOp) -> None:
    array, name = op.array, out.name(op.result)
    element, count = C_TYPES[array.dtype], max(array.size.hi, 1)
    if array.memory == "shared":
        op.check(op.offset >= 0, "a shared buffer needs an offset: run allocate-shared")
        out.line(f"{element}* const {name} = ({element}*)(shared + {op.offset});")
    elif is_packed(op.result):
        words = -(-op.bytes // WORD)
        out.line(f"alignas(16) unsigned {name}[{words}] = {{}};  // {count} of {array.dtype}")
    elif array.memory == "local":
        out.line(f"alignas(16) {element} {name}[{count}];")


def _load(out: Writer, op: memory.LoadOp) -> None:
    value = _read(out, op.buffer, op.index)
    if op.peer is not None:
        out.helper(_PEER)
        value = f"*fuser_peer(&{value}, {out.int32(op.peer)})"
    out.define(op.result, value if op.mask is TRUE else f"{out.condition(op.mask)} ? {value} : 0")


def _store(out: Writer, op: memory.StoreOp) -> None:
    out.line(_write(out, op.buffer, op.index, out.name(op.value)))


def _copy(out: Writer, op: memory.CopyOp) -> None:
    value = _read(out, op.source, op.source_index, op.width)
    if op.mask is TRUE:
        out.line(_write(out, op.target, op.target_index, value, op.width))
        return
    piece = out.fresh("piece")
    out.line(f"{_piece(op.target, op.width)[0]} {piece} = {{}};")
    out.line(f"if ({out.condition(op.mask)}) {piece} = {value};")
    out.line(_write(out, op.target, op.target_index, piece, op.width))


def _pack(out: Writer, op: memory.PackOp) -> None:
    name = NARROW[dtype_of(op.target)]
    step, function = (2, "pack") if divides(2, op.target_index) else (1, "to")
    for first in range(0, op.width, step):
        floats = (out.element(op.source, op.source_index + first + i) for i in range(step))
        value = f"fuser_{function}_{name}({', '.join(floats)})"
        out.line(_write(out, op.target, op.target_index + first, value, step))


def _shift(out: Writer, op: memory.ShiftOp) -> None:
    out.helper(_SHIFT)
    target, start = out.element(op.target, op.target_index), op.source_index
    skipped = out.int32(start * dtype_of(op.source).size)
    out.line(f"fuser_shift<{op.bytes // WORD}>(&{target}, {out.name(op.source)}, {skipped});")


def _async_copy(out: Writer, op: memory.AsyncCopyOp) -> None:
    """The rest of a line is fetched into L2 too, since the next step of a ring mostly needs it."""
    cache = "cg.shared.global.L2::128B" if op.bytes == 16 else "ca.shared.global"
    instruction = f"cp.async.{cache} [%0], [%1], {op.bytes}"
    # With a sum in 32 bits, ptxas puts the constant part of the address into the instruction.
    offset = out.int32(op.target_index * dtype_of(op.target).size)
    target = f'"r"({out.shared_address(op.target, ZERO)} + ({offset}))'
    source = f'"l"(&{out.element(op.source, op.source_index)})'
    if op.mask is TRUE:
        out.asm(instruction, target, source)
    else:
        size = f'"r"({out.condition(op.mask)} ? {op.bytes} : 0)'
        out.asm(f"{instruction}, %2", target, source, size)


def _atomic(out: Writer, op: memory.AtomicOp) -> None:
    dtype, old = dtype_of(op.value), out.name(op.result)
    order, sign = "acq_rel" if op.ordered else "relaxed", "u" if op.op == "add" else "s"
    register = "r" if dtype.size == 4 else "l"
    if dtype.kind == "f":
        sign, register = "f", "f" if dtype.size == 4 else "d"
    out.line(f"{C_TYPES[dtype]} {old};")
    out.asm(
        f"atom.{order}.gpu.global.{op.op}.{sign}{8 * dtype.size} %0, [%1], %2",
        f'"l"(&{out.element(op.buffer, op.index)})',
        f'"{register}"({out.name(op.value)})',
        outputs=f'"={register}"({old})',
    )


FORMS: Forms = {
    memory.AllocOp: _alloc,
    memory.LoadOp: _load,
    memory.StoreOp: _store,
    memory.CopyOp: _copy,
    memory.PackOp: _pack,
    memory.ShiftOp: _shift,
    memory.AsyncCopyOp: _async_copy,
    memory.AtomicOp: _atomic,
}
