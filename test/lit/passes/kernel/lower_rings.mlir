// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-tma --lower-async-copies --form-rings --pipeline-rings --lower-rings | FileCheck %s

// Slot and phase come from counters. Ordinary reads are fenced before their slot is freed.
// CHECK:        kernel.mbarrier_init %mbarriers[0] count 1
// CHECK-NEXT:   kernel.mbarrier_init %mbarriers[1] count 1
// CHECK-NEXT:   kernel.mbarrier_init %mbarriers[2] count 128
// CHECK-NEXT:   kernel.mbarrier_init %mbarriers[3] count 128
// CHECK-NEXT:   kernel.fence mbarrier
// CHECK:      kernel.barrier block
// CHECK-NEXT: kernel.producer {
// CHECK:          kernel.mbarrier_wait %mbarriers[fill mod 2 + 2] parity -(fill floordiv 2) + 1
// CHECK-NEXT:     kernel.mbarrier_arrive %mbarriers[fill mod 2] expect 512
// CHECK-NEXT:     kernel.tma_load %x_map at [i, 0] to %s[filled * 128] on %mbarriers[filled]
// CHECK:        kernel.mbarrier_wait %mbarriers[use mod 2] parity use floordiv 2
// CHECK:        kernel.fence proxy
// CHECK-NEXT:   kernel.mbarrier_arrive %mbarriers[free + 2]
kernel.func @rows(%x: !tensor.array<[9, 100], f32>, %y: !tensor.array<[9, 128], f32>)
    grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[128], f32, shared> stages 2 specialized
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

// Neither block leaves while the other may still write to it.
// CHECK:      kernel.barrier cluster relaxed
// CHECK:        kernel.mbarrier_arrive %mbarriers[0] expect 2048
// CHECK:      kernel.barrier cluster
kernel.func @multicast(%x: !tensor.array<[512], f32>) grid [1, 1, 1] block [32, 1, 1] cluster 2 {
  %s = kernel.alloc : !tensor.array<[512], f32, shared>
  kernel.for j < 512 as bulk {
    %v = kernel.load %x[j]
    kernel.store %v to %s[j] via tma at [j] in [512] by [1]
  }
}

// -----

// CHECK:          kernel.cp_async 1 from %x[i.early * 32 + tid.x] to %s[i.early * 32 + tid.x]
// CHECK:        kernel.commit copy
// CHECK:        kernel.wait copy pending 2
// CHECK:          kernel.cp_async 1 from %x[i * 32 + tid.x + 96] to %s[((i + 3) mod 4) * 32 +
// CHECK:        kernel.commit copy
// CHECK:      kernel.wait copy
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
