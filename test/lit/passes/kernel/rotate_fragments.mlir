// RUN: fuser-opt %s --split-input-file --verify-diagnostics --rotate-fragments | FileCheck %s

// CHECK:      %[[A:.*]] = kernel.alloc : !tensor.array<[16], f16, local>
// CHECK:        kernel.store %{{.*}} to %[[A]][element + 8]
// CHECK:      kernel.for k < 9 {
// CHECK-NEXT:   kernel.wait copy pending 1
// CHECK-NEXT:   kernel.barrier block
// CHECK-NEXT:   kernel.ldmatrix 4 from {{.*}} to %[[A]][0]
// CHECK-NEXT:   kernel.mma "mma.f16" 8 of %[[A]][8], %[[A]][8] into %d[0]
// CHECK-NEXT:   kernel.ldmatrix 4 from {{.*}} to %[[A]][8]
// CHECK-NEXT:   kernel.cp_async
// CHECK-NEXT:   kernel.commit copy
// CHECK-NEXT:   kernel.mma "mma.f16" 8 of %[[A]][0], %[[A]][0] into %d[0]
// CHECK-NEXT: }
// CHECK-NEXT: kernel.mma "mma.f16" 8 of %[[A]][8], %[[A]][8] into %d[0]
kernel.func @ring(%x: !tensor.array<[11, 512], f16>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1536], f16, shared> at 0
  %a = kernel.alloc : !tensor.array<[8], f16, local>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  kernel.for k < 9 {
    kernel.wait copy pending 1
    kernel.barrier block
    kernel.cp_async 8 from %x[k * 512 + tid.x * 8 + 1024] to %s[((k + 2) mod 3) * 512 + tid.x * 8]
    kernel.commit copy
    kernel.for slice < 2 as unroll {
      kernel.ldmatrix 4 from %s[(k mod 3) * 512 + slice * 256 + tid.x * 8] to %a[0]
      kernel.mma "mma.f16" 8 of %a[0], %a[0] into %d[0]
    }
  }
}

// -----

// Zeros times an operand that stays in registers could be NaN, and a step that reads the sums needs
// them whole. Neither loop changes.
// CHECK-NOT: %fragments
// CHECK-COUNT-2: kernel.for slice < 2 as unroll {
kernel.func @kept(%y: !tensor.array<[9, 32], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[512], f16, shared> at 0
  %a = kernel.alloc : !tensor.array<[8], f16, local>
  %b = kernel.alloc : !tensor.array<[8], f16, local>
  %held = kernel.alloc : !tensor.array<[4], f16, local>
  %d = kernel.alloc : !tensor.array<[4], f32, local>
  kernel.for k < 9 {
    kernel.for slice < 2 as unroll {
      kernel.ldmatrix 4 from %s[slice * 256 + tid.x * 8] to %a[0]
      kernel.mma "mma.f16" 8 of %a[0], %held[0] into %d[0]
    }
  }
  kernel.for k < 9 {
    kernel.for slice < 2 as unroll {
      kernel.ldmatrix 4 from %s[slice * 256 + tid.x * 8] to %b[0]
      kernel.mma "mma.f16" 8 of %b[0], %b[0] into %d[0]
    }
    kernel.copy 1 from %d[0] to %y[k * 32 + tid.x]
  }
}
