// RUN: fuser-opt %s --split-input-file --lower-tma --prefetch-tma | FileCheck %s

// CHECK:      kernel.for i.early < 3 {
// CHECK:        kernel.tma_load %x_map at [i.early, 0]
// CHECK:      kernel.for i < 9 {
// CHECK-NEXT:   kernel.if i < 6 {
// CHECK:          kernel.tma_load %x_map at [i + 3, 0]
kernel.func @rows(%x: !tensor.array<[9, 100], f32>, %y: !tensor.array<[9, 128], f32>)
    grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[128], f32, shared> stages 4
  kernel.for i < 9 {
    kernel.for j < 128 as bulk {
      %v = kernel.load %x[i * 100 + j] if j < 100
      kernel.store %v to %s[j] via tma at [i, j] in [9, 100] by [100, 1]
    }
    %w = kernel.load %s[tid.x]
    kernel.store %w to %y[i * 128 + tid.x]
  }
}

// -----

// The ring is deeper than the loop is long.
// CHECK:     kernel.for i.early < 2 {
// CHECK:     kernel.for i < 2 {
// CHECK-NOT:   kernel.tma_load
kernel.func @rows(%x: !tensor.array<[2, 100], f32>, %y: !tensor.array<[2, 128], f32>)
    grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[128], f32, shared> stages 4
  kernel.for i < 2 {
    kernel.for j < 128 as bulk {
      %v = kernel.load %x[i * 100 + j] if j < 100
      kernel.store %v to %s[j] via tma at [i, j] in [2, 100] by [100, 1]
    }
    %w = kernel.load %s[tid.x]
    kernel.store %w to %y[i * 128 + tid.x]
  }
}
