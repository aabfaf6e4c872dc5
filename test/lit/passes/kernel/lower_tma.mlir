// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-tma | FileCheck %s

// The mask is the map's own bound.
// CHECK:      %x_map = kernel.tensor_map %x shape [9, 100] strides [100, 1] box [1, 128]
// CHECK:      %ring = kernel.ring 4 of (%s) bytes 512
// CHECK:        kernel.if tid.x == 0 {
// CHECK-NEXT:     kernel.ring_acquire %ring as filled in [0, 3]
// CHECK-NEXT:     kernel.tma_load %x_map at [i, 0] to %s[filled * 128] on %ring[filled]
// CHECK-NEXT:     kernel.ring_commit %ring
// CHECK:        kernel.ring_wait %ring as used in [0, 3]
// CHECK-NEXT:   %w = kernel.load %s[used * 128 + tid.x]
// CHECK-NEXT:   kernel.ring_release %ring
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

// Each block of the cluster issues half of what both need.
// CHECK:      %ring = kernel.ring 1 of (%s) bytes 2048
// CHECK:        kernel.if rank == 0 {
// CHECK-NEXT:     kernel.tma_load %x_map at [0] to %s[0] on %ring[0] multicast
// CHECK:        kernel.if rank == 1 {
// CHECK-NEXT:     kernel.tma_load %x_map at [256] to %s[256] on %ring[0] multicast
kernel.func @multicast(%x: !tensor.array<[512], f32>) grid [1, 1, 1] block [32, 1, 1] cluster 2 {
  %s = kernel.alloc : !tensor.array<[512], f32, shared>
  kernel.for j < 512 as bulk {
    %v = kernel.load %x[j]
    kernel.store %v to %s[j] via tma at [j] in [512] by [1]
  }
}

// -----

// On sm_120, where multicast is slow, each block loads all of it.
// CHECK-LABEL: kernel.func @unicast
// CHECK:       kernel.tma_load %x_map at [0] to %s[0] on %ring[0]
// CHECK-NEXT:  kernel.tma_load %x_map at [256] to %s[256] on %ring[0]
// CHECK-NOT:   multicast
// CHECK:       kernel.ring_commit
builtin.module attributes {target = #kernel.target<sm_120>} {
  kernel.func @unicast(%x: !tensor.array<[512], f32>) grid [1, 1, 1] block [32, 1, 1] cluster 2 {
    %s = kernel.alloc : !tensor.array<[512], f32, shared>
    kernel.for j < 512 as bulk {
      %v = kernel.load %x[j]
      kernel.store %v to %s[j] via tma at [j] in [512] by [1]
    }
  }
}

// -----

// A store keeps the guard that says who owns it, and drops the one that TMA checks.
// CHECK:        kernel.wait bulk
// CHECK-NEXT:   kernel.barrier block
// CHECK-NEXT:   kernel.store %one to %s[tid.x]
// CHECK-NEXT:   kernel.fence proxy
// CHECK-NEXT:   kernel.barrier block
// CHECK-NEXT:   kernel.if bid.x == 1 and tid.x == 0 {
// CHECK-NEXT:     kernel.tma_store %s[0] to %y_map at [i * 32]
// CHECK:        kernel.commit bulk
// CHECK:      kernel.wait bulk
kernel.func @store(%y: !tensor.array<[100], f32>) grid [2, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %one = scalar.constant 1.0 : f32
  kernel.for i < 4 {
    kernel.store %one to %s[tid.x]
    kernel.if bid.x == 1 and tid.x == 0 {
      kernel.for j < 32 as bulk {
        kernel.if i * 32 + j < 100 {
          %v = kernel.load %s[j]
          kernel.store %v to %y[i * 32 + j] via tma at [i * 32 + j] in [100] by [1]
        }
      }
    }
  }
}

// -----

// CHECK:      error: TMA cannot move this stage: a stride of 132 bytes is no positive multiple of
kernel.func @odd_rows(%x: !tensor.array<[2, 33], f32>) grid [2, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %v = kernel.load %x[bid.x * 33 + tid.x]
  kernel.store %v to %s[tid.x] via tma at [bid.x, tid.x] in [2, 33] by [33, 1]
}

// -----

// CHECK: error: TMA can move a stage only if it is a plain copy, in loops of its own
kernel.func @computes(%x: !tensor.array<[32], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %v = kernel.load %x[tid.x]
  %w = scalar.apply neg(%v)
  kernel.store %w to %s[tid.x] via tma at [tid.x] in [32] by [1]
}

// -----

// CHECK: error: TMA can move a stage only if it goes between an argument and shared memory
kernel.func @registers(%x: !tensor.array<[32], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %r = kernel.alloc : !tensor.array<[1], f32, local>
  %v = kernel.load %x[tid.x]
  kernel.store %v to %r[0] via tma at [tid.x] in [32] by [1]
}

// -----

// CHECK: error: TMA can move a stage only if it has an axis of stride 1; its strides are [4]
kernel.func @column(%x: !tensor.array<[32, 4], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %v = kernel.load %x[tid.x * 4]
  kernel.store %v to %s[tid.x] via tma at [tid.x] in [32] by [4]
}

// -----

// CHECK: error: TMA can move a stage only if the rows that it stores end at a multiple of 16 bytes
kernel.func @ragged(%y: !tensor.array<[30], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %one = scalar.constant 1.0 : f32
  kernel.store %one to %s[tid.x]
  kernel.for j < 32 as bulk {
    kernel.if j < 30 {
      %v = kernel.load %s[j]
      kernel.store %v to %y[j] via tma at [j] in [30] by [1]
    }
  }
}

// -----

// CHECK: error: sm_80 has no TMA; use cp.async
builtin.module attributes {target = #kernel.target<sm_80>} {
  kernel.func @ampere(%x: !tensor.array<[32], f32>) grid [1, 1, 1] block [32, 1, 1] {
    %s = kernel.alloc : !tensor.array<[32], f32, shared>
    %v = kernel.load %x[tid.x]
    kernel.store %v to %s[tid.x] via tma at [tid.x] in [32] by [1]
  }
}
