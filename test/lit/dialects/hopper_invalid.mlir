// RUN: fuser-opt %s --split-input-file --verify-diagnostics | FileCheck %s

kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  // CHECK: error: kernel.mbarrier_init: an mbarrier is a shared ui64
  kernel.mbarrier_init %s[0] count 1
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  // CHECK: error: kernel.mbarrier_init: a phase takes 1 to
  kernel.mbarrier_init %b[0] count 0
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  // CHECK: error: kernel.mbarrier_arrive: a phase expects under
  kernel.mbarrier_arrive %b[0] expect 1048576
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  // CHECK: error: kernel.mbarrier_arrive: a block expects its own bytes only
  kernel.mbarrier_arrive %b[0] of 0 expect 16
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  // CHECK: error: kernel.mbarrier_wait: a parity is 0 or 1
  kernel.mbarrier_wait %b[0] parity tid.x
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  // CHECK: error: kernel.tensor_map: describes an argument
  %m = kernel.tensor_map %s shape [64] strides [1] box [64]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: can depend only on symbols
  %m = kernel.tensor_map %x shape [tid.x] strides [1] box [64]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: a shape, its strides and a box have 1 to 5 axes
  %m = kernel.tensor_map %x shape [64, 64] strides [1] box [64]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: the array must be in global memory, aligned
  %m = kernel.tensor_map %x offset 4 shape [64] strides [1] box [64]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: the innermost stride must be 1
  %m = kernel.tensor_map %x shape [64] strides [2] box [64]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: a stride of 120 bytes
  %m = kernel.tensor_map %x shape [8, 60] strides [60, 1] box [8, 8]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: the sides of the box [512]
  %m = kernel.tensor_map %x shape [4096] strides [1] box [512]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: a row of the box is 8 bytes
  %m = kernel.tensor_map %x shape [64] strides [1] box [4]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.tensor_map: a row of the box is 64 bytes, and the swizzle spans 128
  %m = kernel.tensor_map %x shape [64] strides [1] box [32] swizzle 128
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  // CHECK: error: kernel.tma_store: needs a kernel.tensor_map
  kernel.tma_store %s[0] to %x at [0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %m = kernel.tensor_map %x shape [4096] strides [1] box [64]
  %h = kernel.alloc : !tensor.array<[8], f16, local>
  // CHECK: error: kernel.tma_store: moves a box to or from shared
  kernel.tma_store %h[0] to %m at [0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %m = kernel.tensor_map %x shape [4096] strides [1] box [64]
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  // CHECK: error: kernel.tma_store: element types differ
  kernel.tma_store %b[0] to %m at [0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %m = kernel.tensor_map %x shape [4096] strides [1] box [64]
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  // CHECK: error: kernel.tma_store: needs a coordinate for each axis
  kernel.tma_store %s[0] to %m at [0, 0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %m = kernel.tensor_map %x shape [4096] strides [1] box [64]
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  // CHECK: error: kernel.tma_load: an mbarrier is a shared ui64
  kernel.tma_load %m at [0] to %s[0] on %s[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.mma: an operand with a layout is in shared memory
  kernel.wgmma 8 of %x[0] <k, swizzle 128, leading 16, stride 1024>,
    %s[0] <k, swizzle 128, leading 16, stride 1024> into %d[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %b = kernel.alloc : !tensor.array<[1], ui64, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.mma: multiplies
  kernel.wgmma 8 of %s[0] <k, swizzle 128, leading 16, stride 1024>,
    %b[0] <k, swizzle 128, leading 16, stride 1024> into %d[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %h = kernel.alloc : !tensor.array<[8], f16, local>
  // CHECK: error: kernel.mma: sums in local f32
  kernel.wgmma 8 of %s[0] <k, swizzle 128, leading 16, stride 1024>,
    %s[0] <k, swizzle 128, leading 16, stride 1024> into %h[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.mma: wgmma.f16 cannot have 12 columns
  kernel.wgmma 12 of %s[0] <k, swizzle 128, leading 16, stride 1024>,
    %s[0] <k, swizzle 128, leading 16, stride 1024> into %d[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.mma: a swizzle spans
  kernel.wgmma 8 of %s[0] <k, swizzle 16, leading 16, stride 1024>,
    %s[0] <k, swizzle 128, leading 16, stride 1024> into %d[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.mma: a descriptor's offsets
  kernel.wgmma 8 of %s[0] <k, swizzle 128, leading 16, stride 8>,
    %s[0] <k, swizzle 128, leading 16, stride 1024> into %d[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %h = kernel.alloc : !tensor.array<[8], i64, local>
  // CHECK: error: kernel.pin: pins a local buffer of elements of up to 32 bits
  kernel.pin %h
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %h = kernel.alloc : !tensor.array<[8], f16, local>
  // CHECK: error: kernel.stmatrix: goes local to shared
  kernel.stmatrix 1 from %h[0] to %x[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  // CHECK: error: kernel.stmatrix: moves one type of up to 32 bits
  kernel.stmatrix 1 from %d[0] to %s[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[4096], f16, shared>
  %h = kernel.alloc : !tensor.array<[8], f16, local>
  // CHECK: error: kernel.stmatrix: moves 1, 2 or 4
  kernel.stmatrix 3 from %h[0] to %s[0]
}

// -----
kernel.func @f(%x: !tensor.array<[4096], f16>) grid [1, 1, 1] block [128, 1, 1] {
  // CHECK: error: kernel.set_registers: takes 24 to 256
  kernel.set_registers increase to 100
}
