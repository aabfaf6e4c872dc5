// A kernel with a fault, which `fuser-run --device sim` finds: the load needs a barrier before it.
kernel.func @reverse(%x: !tensor.array<[64], f32>, %y: !tensor.array<[64], f32>)
    grid [1, 1, 1] block [64, 1, 1] {
  %tile = kernel.alloc : !tensor.array<[64], f32, shared> at 0
  %mine = kernel.load %x[tid.x]
  kernel.store %mine to %tile[tid.x]
  %theirs = kernel.load %tile[63 - tid.x]
  kernel.store %theirs to %y[tid.x]
}
