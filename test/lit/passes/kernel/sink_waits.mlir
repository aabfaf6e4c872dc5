// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-tma --pipeline-rings --delay-products --sink-waits | FileCheck %s

// One batch runs on into the next iteration.
// CHECK:        kernel.wait mma pending 1
// CHECK-NEXT:   kernel.if 0 < k {
// CHECK-NEXT:     kernel.ring_release %ring
// CHECK:      kernel.wait mma
// CHECK-NEXT: kernel.ring_release %ring
kernel.func @square(%x: !tensor.array<[512, 16], f16>) grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1024], f16, shared> swizzle 32 stages 4 specialized
  %d = kernel.alloc : !tensor.array<[32], f32, local>
  kernel.for k < 8 {
    kernel.for j < 1024 as bulk {
      %v = kernel.load %x[k * 1024 + j]
      kernel.store %v to %s[j] via tma at [k * 64 + j floordiv 16, j mod 16] in [512, 16] by [16, 1]
    }
    kernel.fence mma
    kernel.mma "wgmma.f16" 64 of %s[0] as <k, swizzle 32, leading 16, stride 256>,
      %s[0] as <k, swizzle 32, leading 16, stride 256> into %d[0]
    kernel.commit mma
    kernel.wait mma
  }
}

// -----

// The second product is waited for only where its operand is written.
// CHECK:      kernel.commit mma
// CHECK-NEXT: kernel.wait mma
// CHECK-NEXT: %score = kernel.load %scores[0]
// CHECK-NEXT: kernel.pack 8 from %scores[0] to %weights[0]
// CHECK-NEXT: kernel.for j < 7 {
// CHECK:        kernel.commit mma
// CHECK:        kernel.commit mma
// CHECK-NEXT:   kernel.wait mma pending 1
// CHECK-NEXT:   %score_1 = kernel.load %scores[0]
// CHECK-NEXT:   kernel.wait mma
// CHECK-NEXT:   kernel.pack 8 from %scores[0] to %weights[0]
// CHECK:      kernel.commit mma
// CHECK-NEXT: kernel.wait mma
kernel.func @two() grid [1, 1, 1] block [128, 1, 1] {
  %s = kernel.alloc : !tensor.array<[1024], f16, shared> swizzle 32
  %scores = kernel.alloc : !tensor.array<[8], f32, local>
  %weights = kernel.alloc : !tensor.array<[8], f16, local>
  %sums = kernel.alloc : !tensor.array<[8], f32, local>
  kernel.for j < 8 {
    kernel.fence mma
    kernel.mma "wgmma.f16" 16 of %s[0] as <k, swizzle 32, leading 16, stride 256>,
      %s[0] as <k, swizzle 32, leading 16, stride 256> into %scores[0] accumulate false
    kernel.commit mma
    kernel.wait mma
    %score = kernel.load %scores[0]
    kernel.pack 8 from %scores[0] to %weights[0]
    kernel.fence mma
    kernel.mma "wgmma.f16" 16 of %weights[0],
      %s[0] as <k, swizzle 32, leading 16, stride 256> into %sums[0] delayed
    kernel.commit mma
    kernel.wait mma
  }
}
