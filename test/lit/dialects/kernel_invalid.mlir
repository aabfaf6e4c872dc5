// RUN: fuser-opt %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: error: a grid and a block each have three positive sizes
kernel.func @f() grid [1] block [32, 1, 1] {}

// -----
// CHECK: error: kernel.func: block [64, 32, 1] is too big
kernel.func @f() grid [1, 1, 1] block [64, 32, 1] {}

// -----
// CHECK: error: kernel.func: a cluster has at most
kernel.func @f() grid [1, 1, 1] block [32, 1, 1] cluster 64 {}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.require: can depend only on symbols
  kernel.require tid.x < 4 else ""
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  kernel.for i < 2 {
    // CHECK: error: kernel.require: belongs directly in kernel.func
    kernel.require true else ""
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.for: a loop is written `i < extent`
  kernel.for i in [0, 3] {}
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: a range is [lowest, highest]
  kernel.let t in [3, 0] = 0
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.let: `tid.x` may leave the range of t
  kernel.let t in [0, 31] = tid.x
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: {{.*}}a condition is `a < b` or `a == b`
  kernel.if tid.x {}
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: scalar.cast: `source` must be a scalar
  %v = scalar.cast %x to i32
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: i7 is not a supported element type
  %v = scalar.constant 1 : i7
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  // CHECK: error: scalar.bind: an index is not a float
  scalar.bind %v as b in [0, 1]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.alloc: a buffer is dense, of rank 1
  %b = kernel.alloc : !tensor.array<[2, 2], f32, local>
}

// -----
tensor.symbol n in [1, 8]
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.alloc: a shared buffer has a fixed size
  %b = kernel.alloc : !tensor.array<[n], f32, shared>
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.alloc: only a global buffer is zeroed
  %own = kernel.alloc : !tensor.array<[4], f32, local> zeroed
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.alloc: a swizzle spans 32, 64 or 128 bytes
  %tile = kernel.alloc : !tensor.array<[64], f32, shared> swizzle 16
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.load: a peer shares only shared memory
  %v = kernel.load %x[0] of 1
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %one = scalar.constant 1 : i32
  // CHECK: error: kernel.store: cannot store i32 in f32
  kernel.store %one to %x[0]
}

// -----
kernel.func @f(%x: !tensor.array<[], f32, value>) grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  // CHECK: error: kernel.store: cannot write an argument passed by value
  kernel.store %v to %x[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], i32>) grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.copy: element types differ
  kernel.copy 4 from %x[0] to %own[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.copy: no access is 12 bytes wide
  kernel.copy 3 from %x[0] to %own[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.pack: works on local buffers
  kernel.pack 2 from %x[0] to %own[0]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.pack: narrows float32
  kernel.pack 2 from %own[0] to %own[0]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  %half = kernel.alloc : !tensor.array<[4], f16, local>
  // CHECK: error: kernel.pack: works on pairs
  kernel.pack 3 from %own[0] to %half[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.cp_async: goes global to shared
  kernel.cp_async 4 from %x[0] to %own[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %tile = kernel.alloc : !tensor.array<[64], f32, shared>
  // CHECK: error: kernel.cp_async: moves 4, 8 or 16 bytes, not 32
  kernel.cp_async 8 from %x[0] to %tile[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  // CHECK: error: kernel.atomic: {{.*}}, in global memory
  %old = kernel.atomic max %v to %x[0]
}

// -----
kernel.func @f(%x: !tensor.array<[64], i32>) grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  // CHECK: error: kernel.atomic: needs a value of type i32
  %old = kernel.atomic add %v to %x[0]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.barrier: only a cluster barrier has halves
  kernel.barrier block only wait
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.barrier: `only arrive` needs `threads` above 32
  kernel.barrier block only arrive
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.barrier: joins whole warps
  kernel.barrier block id 1 threads 48
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.barrier: a block has barriers 0 to 15
  kernel.barrier block id 16 threads 32
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  // CHECK: error: kernel.shuffle: a warp has 32 lanes
  %w = kernel.shuffle %v xor 32
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.wait: cannot leave fewer than no groups
  kernel.wait copy pending -1
}

// -----
kernel.func @f(%x: !tensor.array<[64], f32>) grid [2, 1, 1] block [64, 1, 1] {
  // CHECK: error: kernel.spin: needs a global i32
  kernel.spin %x[0] until 1
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.combine: these reducers need 2 buffers
  kernel.combine [argmax] (%own) over [tid.x]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %tile = kernel.alloc : !tensor.array<[64], f32, shared>
  // CHECK: error: kernel.combine: needs local buffers of one size
  kernel.combine [sum] (%tile) over [tid.x]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.combine: spans threads, a cluster or the grid
  kernel.combine [sum] (%own) over [tid.x, bid.x]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.combine: has an owner only across the grid
  kernel.combine [sum] (%own) over [tid.x] owner o in [0, 1]
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.combine: needs an owner to be serial
  kernel.combine [sum] (%own) over [bid.x] serial
}

// -----
kernel.func @f() grid [4, 1, 1] block [32, 1, 1] {
  // CHECK: error: kernel.alloc: the size of a global buffer can depend only on symbols
  %parts = kernel.alloc : !tensor.array<[bid.x + 1], f32>
}

// -----
kernel.func @f() grid [1, 1, 1] block [32, 1, 1] {
  %h = kernel.alloc : !tensor.array<[16], f16, local>
  // CHECK: error: kernel.shift: starts in the first 16 bytes
  kernel.shift 8 from %h[tid.x] to %h[0]
}
