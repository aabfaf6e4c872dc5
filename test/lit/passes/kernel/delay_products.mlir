// RUN: fuser-opt %s --split-input-file --verify-diagnostics --delay-products | FileCheck %s

// CHECK:      kernel.mma "wgmma.f16" 16 of %s[0] as <k, swizzle 32, leading 16, stride 256>,
// CHECK:      kernel.pack 8 from %scores[0] to %weights[0]
// CHECK-NEXT: kernel.for j < 7 {
// CHECK:        kernel.mma "wgmma.f16" 16 of %s[0] as <k, swizzle 32, leading 16, stride 256>,
// CHECK:        kernel.mma "wgmma.f16" 16 of %weights[0], %s[0] as <k, swizzle 32, leading 16,
// CHECK:        kernel.pack 8 from %scores[0] to %weights[0]
// CHECK:      kernel.mma "wgmma.f16" 16 of %weights[0], %s[0] as <k, swizzle 32, leading 16,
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
