// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-tma --pipeline-rings --lower-rings --specialize-warps | FileCheck %s

// CHECK:      kernel.func @rows(%x: !tensor.array<[9, 100], f32>, %y: !tensor.array<[9, 128],
// CHECK:        kernel.if tid.x < 128 {
// CHECK:        kernel.if tid.x < 128 {
// CHECK-NEXT:     kernel.for i < 9 {
// CHECK:        } else {
// CHECK-NEXT:     kernel.if tid.x == 128 {
// CHECK-NEXT:       kernel.for i < 9 {
// CHECK:              kernel.tma_load %x_map at [i, 0] to %s[filled * 128] on %mbarriers[filled]
kernel.func @rows(%x: !tensor.array<[9, 100], f32>, %y: !tensor.array<[9, 128], f32>)
    grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[128], f32, shared> stages 4 specialized
  kernel.for i < 9 {
    kernel.for j < 128 as bulk {
      %v = kernel.load %x[i * 100 + j] if j < 100
      kernel.store %v to %s[j] via tma at [i, j] in [9, 100] by [100, 1]
    }
    %w = kernel.load %s[tid.x]
    kernel.store %w to %y[i * 128 + tid.x]
  }
}
