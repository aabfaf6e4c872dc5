// RUN: fuser-opt %s --allocate-shared | FileCheck %s

// CHECK-LABEL: @dead_bytes_are_reused
// CHECK: %a = {{.*}} at 0
// CHECK: %b = {{.*}} at 4096
// CHECK: %c = {{.*}} at 0
// CHECK: %small = {{.*}} at 8192
kernel.func @dead_bytes_are_reused() grid [1, 1, 1] block [32, 1, 1] {
  %a = kernel.alloc : !tensor.array<[1024], f32, shared>
  %b = kernel.alloc : !tensor.array<[1024], f32, shared>
  %c = kernel.alloc : !tensor.array<[1024], f32, shared>
  %small = kernel.alloc : !tensor.array<[32], f32, shared>
  kernel.copy 1 from %a[tid.x] to %b[tid.x]
  kernel.copy 1 from %b[tid.x] to %c[tid.x]
  kernel.copy 1 from %c[tid.x] to %small[tid.x]
}

// The next iteration may read what this one left in %a, but not what it left in %b.
// CHECK-LABEL: @loops
// CHECK: %a = {{.*}} at 0
// CHECK: %b = {{.*}} at 4096
// CHECK: %c = {{.*}} at 4096
kernel.func @loops() grid [1, 1, 1] block [32, 1, 1] {
  %a = kernel.alloc : !tensor.array<[1024], f32, shared>
  kernel.for i < 4 {
    %b = kernel.alloc : !tensor.array<[1024], f32, shared>
    %c = kernel.alloc : !tensor.array<[1024], f32, shared>
    %u = kernel.load %a[tid.x]
    kernel.store %u to %b[tid.x]
    kernel.store %u to %c[tid.x]
  }
}

// CHECK-LABEL: @copy_in_flight
// CHECK: %a = {{.*}} at 0
// CHECK: %b = {{.*}} at 4096
kernel.func @copy_in_flight(%x: !tensor.array<[32], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %a = kernel.alloc : !tensor.array<[1024], f32, shared>
  %b = kernel.alloc : !tensor.array<[1024], f32, shared>
  kernel.cp_async 1 from %x[tid.x] to %a[tid.x]
  kernel.commit copy
  kernel.copy 1 from %x[tid.x] to %b[tid.x]
  kernel.wait copy
}

// CHECK-LABEL: @alignment
// CHECK: %odd = {{.*}} at 1024
// CHECK: %next = {{.*}} at 1040
// CHECK: %tile = {{.*}} at 0 swizzle 128
kernel.func @alignment() grid [1, 1, 1] block [32, 1, 1] {
  %odd = kernel.alloc : !tensor.array<[3], f16, shared>
  %next = kernel.alloc : !tensor.array<[3], f16, shared>
  %tile = kernel.alloc : !tensor.array<[512], f16, shared> swizzle 128
}
