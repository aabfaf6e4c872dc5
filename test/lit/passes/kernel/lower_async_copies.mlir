// RUN: fuser-opt %s --lower-async-copies | FileCheck %s

// CHECK-LABEL: @ownership_and_range
// CHECK:      kernel.if tid.y == 0 {
// CHECK-NEXT:   kernel.cp_async 1 from %x[tid.x] to %s[tid.x] if tid.x < 30
// CHECK-NEXT: }
// CHECK-NEXT: kernel.commit copy
// CHECK-NEXT: kernel.cp_async 4 from %w[tid.y * 128 + tid.x * 4] to %t[
// CHECK-NEXT: kernel.commit copy
// CHECK-NEXT: kernel.wait copy pending 1
// CHECK-NEXT: kernel.load %s[tid.x]
// CHECK-NEXT: kernel.wait copy{{$}}
// CHECK-NEXT: kernel.load %t[tid.x]
kernel.func @ownership_and_range(%x: !tensor.array<[30], f32>, %w: !tensor.array<[256], f32>)
    grid [1, 1, 1] block [32, 2, 1] {
  %s = kernel.alloc : !tensor.array<[32], f32, shared>
  %t = kernel.alloc : !tensor.array<[256], f32, shared>
  kernel.if tid.y == 0 {
    %a = kernel.load %x[tid.x] if tid.x < 30
    kernel.store %a to %s[tid.x] via cp.async
  }
  kernel.copy 4 from %w[tid.y * 128 + tid.x * 4] to %t[tid.y * 128 + tid.x * 4] via cp.async
  %b = kernel.load %s[tid.x]
  %c = kernel.load %t[tid.x]
}

// CHECK-LABEL: @too_narrow
// CHECK:     kernel.store %a to %s[tid.x]{{$}}
// CHECK-NOT: kernel.wait
kernel.func @too_narrow(%x: !tensor.array<[32], f16>) grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[32], f16, shared>
  %a = kernel.load %x[tid.x]
  kernel.store %a to %s[tid.x] via cp.async
  %b = kernel.load %s[tid.x]
}
