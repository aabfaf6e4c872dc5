// RUN: fuser-opt %s --lower-async-copies --circular-buffer | FileCheck %s

tensor.symbol n in [1, 4096]

// CHECK-LABEL: @shared
// CHECK:      %s = kernel.alloc : !tensor.array<[128], f32, shared>{{$}}
// CHECK-NEXT: kernel.for i.early < 3 as unroll {
// CHECK-NEXT:   kernel.if i.early < n {
// CHECK-NEXT:     kernel.cp_async 1 from %x[i.early * 32 + tid.x] to %s[i.early * 32 + tid.x]
// CHECK-NEXT:   }
// CHECK-NEXT:   kernel.commit copy
// CHECK-NEXT: }
// CHECK-NEXT: kernel.for i < n {
// CHECK-NEXT:   kernel.wait copy pending 2
// CHECK-NEXT:   kernel.if i + 3 < n {
// CHECK-NEXT:     kernel.cp_async 1 from %x[i * 32 + tid.x + 96] to %s[((i + 3) mod 4) * 32 + tid.x]
// CHECK-NEXT:   }
// CHECK-NEXT:   kernel.commit copy
// CHECK-NEXT:   kernel.copy 1 from %s[(i mod 4) * 32 + tid.x]
kernel.func @shared(%x: !tensor.array<[n, 32], f32>, %y: !tensor.array<[n, 32], f32>)
    grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared> stages 4
  kernel.for i < n {
    kernel.copy 1 from %x[i * 32 + tid.x] to %s[tid.x] via cp.async
    kernel.copy 1 from %s[tid.x] to %y[i * 32 + tid.x]
  }
}

// Once the inner loop is unrolled, each index into registers is a constant.
// CHECK-LABEL: @registers
// CHECK:      kernel.for i.turn < {{.*}} floordiv 2{{.*}} {
// CHECK-NEXT:   kernel.for i.slot < 2 as unroll {
// CHECK:          to %r[((i.slot + 1) mod 2) * 4]
// CHECK:          from %r[i.slot * 4]
kernel.func @registers(%x: !tensor.array<[n, 4], f32>, %y: !tensor.array<[n, 4], f32>)
    grid [1, 1, 1] block [1, 1, 1] {
  %r = kernel.alloc : !tensor.array<[4], f32, local> stages 2
  kernel.for i < n {
    kernel.copy 4 from %x[i * 4] to %r[0]
    kernel.copy 4 from %r[0] to %y[i * 4]
  }
}
