"""How reading and lowering grow with a program: `python benchmarks/scaling.py 500 5000`.

Each size runs in a process of its own, needs no GPU, and leaves NVRTC out. Times are CPU seconds.
"""

import multiprocessing
import resource
import sys
import time

import fuser

TYPE = "!tensor.array<[64, 256], f32>"
LAYER = """
  %squares{i} = tensor.map mul(%x{i}, %x{i})
  %total{i} = tensor.reduce sum(%squares{i}) over [1]
  %scale{i} = tensor.map rsqrt(%total{i})
  %scales{i} = tensor.broadcast %scale{i} to [64, 256] axes [0]
  %unit{i} = tensor.map mul(%x{i}, %scales{i})
  %gain{i} = tensor.constant {i}.5 : {type}
  %wide{i} = tensor.map mul(%unit{i}, %gain{i})
  %soft{i} = tensor.map tanh(%wide{i})
  %step{i} = tensor.map abs(%soft{i})
  %x{next} = tensor.map add(%x{i}, %step{i})"""


def measure(ops):
    layers = ops // 10
    body = "".join(LAYER.format(i=i, next=i + 1, type=TYPE) for i in range(layers))
    text = f"tensor.func @f(%x0: {TYPE}) {{{body}\n  tensor.return (%x{layers})\n}}"
    pipeline, parse = fuser.Pipeline.default(), fuser.parse
    start = time.process_time()
    module = parse(text)
    read = time.process_time()
    pipeline.run(module)
    lowered = time.process_time()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{ops} ops: read {read - start:.2f} s, lowered {lowered - read:.1f} s, {megabytes} MB")


if __name__ == "__main__":
    for size in sys.argv[1:] or [500, 5000]:
        process = multiprocessing.Process(target=measure, args=[int(size)])
        process.start()
        process.join()
