// RUN: fuser-opt %s --insert-proxy-fences | FileCheck %s

// CHECK-LABEL: kernel.func @written_by_threads
// CHECK:      kernel.copy
// CHECK-NEXT: kernel.fence proxy
// CHECK-NEXT: kernel.barrier block
kernel.func @written_by_threads(%x: !tensor.array<[1024], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1024], f16, shared> swizzle 32
  %d = kernel.alloc : !tensor.array<[32], f32, local>
  kernel.copy 8 from %x[tid.x * 8] to %s[tid.x * 8]
  kernel.barrier block
  kernel.wgmma 64 of %s[0] <k, swizzle 32, leading 16, stride 256>,
    %s[0] <k, swizzle 32, leading 16, stride 256> into %d[0]
}

// CHECK-LABEL: kernel.func @no_wgmma
// CHECK-NOT: kernel.fence
kernel.func @no_wgmma(%x: !tensor.array<[1024], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1024], f16, shared>
  kernel.copy 8 from %x[tid.x * 8] to %s[tid.x * 8]
  kernel.barrier block
}
