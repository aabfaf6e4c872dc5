// RUN: fuser-opt %s --lower-tma --overlap-mma | FileCheck %s

// CHECK:      kernel.for k < 8 {
// CHECK:        kernel.wait mma pending 1
// CHECK:        kernel.if 0 < k.held and tid.x mod 32 < 1 {
// CHECK-NEXT:     kernel.mbarrier_arrive %mbarriers[k.held]
// CHECK:      kernel.wait mma{{$}}
// CHECK:      kernel.mbarrier_arrive %mbarriers[k.last]
// CHECK:      kernel.pin %d
kernel.func @square(%x: !tensor.array<[512, 16], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1024], f16, shared> swizzle 32 stages 4 specialized
  %d = kernel.alloc : !tensor.array<[32], f32, local>
  kernel.for k < 8 {
    kernel.for j < 1024 as bulk {
      %v = kernel.load %x[k * 1024 + j]
      kernel.store %v to %s[j] via tma at [k * 64 + j floordiv 16, j mod 16] in [512, 16] by [16, 1]
    }
    kernel.fence mma
    kernel.wgmma 64 of %s[0] <k, swizzle 32, leading 16, stride 256>,
      %s[0] <k, swizzle 32, leading 16, stride 256> into %d[0]
    kernel.commit mma
    kernel.wait mma
  }
}
