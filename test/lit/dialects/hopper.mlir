// RUN: fuser-opt %s | fuser-opt | FileCheck %s

tensor.symbol n in [1, 4096] hint 128

kernel.func @f(%x: !tensor.array<[n, 64], f16>) grid [1, 1, 1] block [128, 1, 1] cluster 2 {
  // CHECK: %map = kernel.tensor_map %x offset 64 shape [n - 1, 64] strides [64, 1] box [8, 64] swizzle 128
  %map = kernel.tensor_map %x offset 64 shape [n - 1, 64] strides [64, 1] box [8, 64] swizzle 128
  %tile = kernel.alloc : !tensor.array<[4096], f16, shared>
  %full = kernel.alloc : !tensor.array<[2], ui64, shared>
  %sums = kernel.alloc : !tensor.array<[4], f32, local>
  %own = kernel.alloc : !tensor.array<[8], f16, local>
  // CHECK: kernel.mbarrier_init %full[1] count 4
  kernel.mbarrier_init %full[1] count 4
  // CHECK: kernel.fence mbarrier
  kernel.fence mbarrier
  // CHECK: kernel.mbarrier_arrive %full[0] expect 1024
  kernel.mbarrier_arrive %full[0] expect 1024
  // CHECK: kernel.mbarrier_arrive %full[1] of tid.x mod 2
  kernel.mbarrier_arrive %full[1] of tid.x mod 2
  // CHECK: kernel.mbarrier_wait %full[0] parity n mod 2
  kernel.mbarrier_wait %full[0] parity n mod 2
  // CHECK: kernel.tma_load %map at [rank * 8, 0] to %tile[512] on %full[0] multicast
  kernel.tma_load %map at [8 * rank, 0] to %tile[512] on %full[0] multicast
  // CHECK: kernel.tma_store %tile[0] to %map at [-1, 0]
  kernel.tma_store %tile[0] to %map at [-1, 0]
  // The spelling of format 1 is read as `kernel.mma`.
  // CHECK: kernel.mma "wgmma.f16" 8 of %tile[16] as <k, swizzle 128, leading 16, stride 1024>,
  // CHECK-SAME: %tile[0] as <mn, swizzle 32, leading 512, stride 256> into %sums[0] accumulate n == 4
  kernel.wgmma 8 of %tile[16] <k, swizzle 128, leading 16, stride 1024>,
    %tile[0] <mn, swizzle 32, leading 512, stride 256> into %sums[0] accumulate n == 4
  // CHECK: kernel.pin %sums
  kernel.pin %sums
  // CHECK: kernel.stmatrix 4 from %own[0] to %tile[tid.x * 8]
  kernel.stmatrix 4 from %own[0] to %tile[tid.x * 8]
  // CHECK: kernel.set_registers decrease to 40
  kernel.set_registers decrease to 40
}
