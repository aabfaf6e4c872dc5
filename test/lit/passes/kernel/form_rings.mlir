// RUN: fuser-opt %s --split-input-file --verify-diagnostics --form-rings | FileCheck %s

// CHECK:      %s = kernel.alloc : !tensor.array<[128], f32, shared>
// CHECK-NEXT: %ring = kernel.ring 4 of (%s)
// CHECK-NEXT: kernel.for i < n {
// CHECK-NEXT:   kernel.ring_acquire %ring
// CHECK-NEXT:   kernel.copy 1 from %x[i * 32 + tid.x] to %s[(i mod 4) * 32 + tid.x] via cp.async
// CHECK-NEXT:   kernel.ring_commit %ring
// CHECK-NEXT:   kernel.ring_wait %ring
// CHECK-NEXT:   kernel.copy 1 from %s[(i mod 4) * 32 + tid.x] to %y[i * 32 + tid.x]
// CHECK-NEXT:   kernel.ring_release %ring
// CHECK:      %r = kernel.alloc : !tensor.array<[8], f32, local>
// CHECK-NEXT: %ring = kernel.ring 2 of (%r)
// CHECK-NEXT: kernel.for i < n {
// CHECK-NEXT:   kernel.ring_acquire %ring
// CHECK-NEXT:   kernel.copy 4 from %x[i * 4] to %r[(i mod 2) * 4]
// CHECK-NEXT:   kernel.ring_commit %ring
// CHECK-NEXT:   kernel.ring_wait %ring
// CHECK-NEXT:   kernel.copy 4 from %r[(i mod 2) * 4] to %y[i * 4]
// CHECK-NEXT:   kernel.ring_release %ring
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

// CHECK:      error: `s` cannot be a circular buffer: only a stage with via="tma" can be warp
kernel.func @plain() grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared> stages 2 specialized
}
