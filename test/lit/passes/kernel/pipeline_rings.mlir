// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-tma --lower-async-copies --form-rings --pipeline-rings | FileCheck %s

// Registers have their loop unrolled, so that each index into them is a constant.
// CHECK:      kernel.for i.early < 3 as unroll {
// CHECK-NEXT:   kernel.if i.early < n {
// CHECK:          kernel.cp_async 1 from %x[i.early * 32 + tid.x] to %s[i.early * 32 + tid.x]
// CHECK:        kernel.ring_commit %ring
// CHECK:      kernel.for i < n {
// CHECK-NEXT:   kernel.ring_wait %ring
// CHECK-NEXT:   kernel.if i + 3 < n {
// CHECK:          kernel.cp_async 1 from %x[i * 32 + tid.x + 96] to %s[((i + 3) mod 4) * 32 +
// CHECK:        kernel.ring_commit %ring
// CHECK:      kernel.for i.early < 1 as unroll {
// CHECK:        kernel.copy 4 from %x[0] to %r[0]
// CHECK-NEXT:   kernel.ring_commit %ring
// CHECK:      kernel.for i.round < (n - 1) floordiv 2 + 1 {
// CHECK-NEXT:   kernel.for i.slot < 2 as unroll {
// CHECK-NEXT:     kernel.if i.round * 2 + i.slot < n {
// CHECK-NEXT:       kernel.ring_wait %ring
// CHECK-NEXT:       kernel.if i.round * 2 + i.slot + 1 < n {
// CHECK:              kernel.copy 4 from %x[i.round * 8 + i.slot * 4 + 4] to %r[((i.slot + 1) mod
// CHECK:            kernel.ring_commit %ring
// CHECK-NEXT:       kernel.copy 4 from %r[i.slot * 4] to %y[i.round * 8 + i.slot * 4]
tensor.symbol n in [1, 4096]

kernel.func @shared(%x: !tensor.array<[n, 32], f32>, %y: !tensor.array<[n, 32], f32>)
    grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared> stages 4
  kernel.for i < n {
    kernel.copy 1 from %x[i * 32 + tid.x] to %s[tid.x] via cp.async
    kernel.copy 1 from %s[tid.x] to %y[i * 32 + tid.x]
  }
}

kernel.func @registers(%x: !tensor.array<[n, 4], f32>, %y: !tensor.array<[n, 4], f32>)
    grid [1, 1, 1] block [1, 1, 1] {
  %r = kernel.alloc : !tensor.array<[4], f32, local> stages 2
  kernel.for i < n {
    kernel.copy 4 from %x[i * 4] to %r[0]
    kernel.copy 4 from %r[0] to %y[i * 4]
  }
}

// -----

// CHECK:      kernel.for i.early < 3 as unroll {
// CHECK:          kernel.tma_load %x_map at [i.early, 0] to %s[filled * 128] on %ring[filled]
// CHECK:      kernel.for i < 9 {
// CHECK-NEXT:   kernel.if i < 6 {
// CHECK:            kernel.tma_load %x_map at [i + 3, 0] to %s[filled * 128] on %ring[filled]
// CHECK:        kernel.ring_wait %ring as used in [0, 3]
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

// The producer works out its own bounds, also from data.
// CHECK:      kernel.producer {
// CHECK-NEXT:   kernel.for t < 3 {
// CHECK:          scalar.bind %count as count in [0, 6]
// CHECK-NEXT:     kernel.let end < 10 = count + t
// CHECK-NEXT:     kernel.for i < end {
// CHECK:            kernel.tma_load %x_map at [i, 0] to %s[filled * 128] on %ring[filled]
// CHECK:      kernel.for t < 3 {
// CHECK:        scalar.bind %count_1 as count in [0, 6]
// CHECK-NEXT:   kernel.let end < 10 = count + t
// CHECK-NEXT:   kernel.for i < end {
// CHECK-NEXT:     kernel.ring_wait %ring as used in [0, 3]
kernel.func @rows(%x: !tensor.array<[9, 128], f32>, %y: !tensor.array<[9, 128], f32>,
    %n: !tensor.array<[9], i32>) grid [9, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[128], f32, shared> stages 4 specialized
  kernel.for t < 3 {
    %count = kernel.load %n[bid.x]
    scalar.bind %count as count in [0, 6]
    kernel.let end < 10 = count + t
    kernel.for i < end {
      kernel.for j < 128 as bulk {
        %v = kernel.load %x[i * 128 + j]
        kernel.store %v to %s[j] via tma at [i, j] in [9, 128] by [128, 1]
      }
      %w = kernel.load %s[tid.x]
      kernel.store %w to %y[bid.x * 128 + tid.x]
    }
  }
}

// -----

// Beside mma.sync, a fill past the end writes zeros, and needs no branch.
// CHECK:      kernel.for i < 9 {
// CHECK-NEXT:   kernel.ring_wait %ring
// CHECK-NOT:    kernel.if
// CHECK:        kernel.cp_async 8 from {{.*}} if i < 7
kernel.func @product(%x: !tensor.array<[9, 256], f16>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[256], f16, shared> stages 3
  %a = kernel.alloc : !tensor.array<[8], f16, local>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  kernel.for i < 9 {
    kernel.copy 8 from %x[i * 256 + tid.x * 8] to %s[tid.x * 8] via cp.async
    kernel.copy 8 from %s[tid.x * 8] to %a[0]
    kernel.mma "mma.f16" 8 of %a[0], %a[0] into %d[0]
  }
}
