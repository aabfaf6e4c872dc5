// RUN: fuser-opt %s --insert-syncs | FileCheck %s

// CHECK-LABEL: @own_elements
// CHECK-NOT: kernel.barrier
kernel.func @own_elements(%x: !tensor.array<[256], f32>) grid [1, 1, 1] block [64, 1, 1] {
  %s = kernel.alloc : !tensor.array<[256], f32, shared> at 0
  kernel.copy 4 from %x[tid.x * 4] to %s[tid.x * 4]
  kernel.for j < 4 { %a = kernel.load %s[tid.x * 4 + j] }
}

// CHECK-LABEL: @back_edge
// CHECK:      kernel.for i < 8 {
// CHECK-NEXT:   kernel.barrier block
// CHECK-NEXT:   kernel.if tid.x < 32 {
// CHECK:        }
// CHECK-NEXT:   kernel.barrier block
// CHECK-NEXT:   kernel.for j < 32 {
// CHECK-NOT:  kernel.barrier
kernel.func @back_edge(%x: !tensor.array<[256], f32>) grid [1, 1, 1] block [64, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared> at 0
  kernel.for i < 8 {
    kernel.if tid.x < 32 { kernel.copy 1 from %x[i * 32 + tid.x] to %s[tid.x] }
    kernel.for j < 32 { %a = kernel.load %s[j] }
  }
}

// Each thread has its own elements of both buffers, but they are other bytes.
// CHECK-LABEL: @reused_bytes
// CHECK:      kernel.load %wide
// CHECK-NEXT: kernel.barrier block
kernel.func @reused_bytes(%x: !tensor.array<[64], f16>) grid [1, 1, 1] block [64, 1, 1] {
  %wide = kernel.alloc : !tensor.array<[64], f32, shared> at 0
  %narrow = kernel.alloc : !tensor.array<[64], f16, shared> at 0
  %a = kernel.load %wide[tid.x]
  kernel.copy 1 from %x[tid.x] to %narrow[tid.x]
}

// A barrier before the wait orders nothing.
// CHECK-LABEL: @asynchronous
// CHECK:      kernel.wait copy
// CHECK-NEXT: kernel.barrier block
kernel.func @asynchronous(%x: !tensor.array<[64], f32>) grid [1, 1, 1] block [64, 1, 1] {
  %s = kernel.alloc : !tensor.array<[64], f32, shared> at 0
  kernel.cp_async 1 from %x[tid.x] to %s[tid.x]
  kernel.commit copy
  kernel.barrier block
  kernel.wait copy
  %a = kernel.load %s[63 - tid.x]
}

// CHECK-LABEL: @already_there
// CHECK:     kernel.barrier cluster
// CHECK-NOT: kernel.barrier
kernel.func @already_there(%x: !tensor.array<[64], f32>) grid [1, 1, 1] block [64, 1, 1] cluster 2 {
  %s = kernel.alloc : !tensor.array<[64], f32, shared> at 0
  kernel.copy 1 from %x[tid.x] to %s[tid.x]
  kernel.barrier cluster
  %a = kernel.load %s[63 - tid.x]
}

// A relaxed barrier orders no memory.
// CHECK-LABEL: @relaxed
// CHECK:      kernel.barrier block
// CHECK:      kernel.load
kernel.func @relaxed(%x: !tensor.array<[64], f32>) grid [1, 1, 1] block [64, 1, 1] cluster 2 {
  %s = kernel.alloc : !tensor.array<[64], f32, shared> at 0
  kernel.copy 1 from %x[tid.x] to %s[tid.x]
  kernel.barrier cluster relaxed
  %a = kernel.load %s[63 - tid.x]
}
