// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-mma | FileCheck %s

// A has K adjacent, and B has N adjacent. The loop over K is one batch.
// CHECK-LABEL: kernel.func @product
// CHECK:      kernel.fence mma
// CHECK-NEXT: kernel.for c < 4 as unroll {
// CHECK-NEXT:   kernel.wgmma 64 of %a[tid.y * 4096 + c * 16] <k, swizzle 128, leading 16, stride 1024>, %b[c * 1024] <mn, swizzle 128, leading 1024, stride 1024> into %d[0]
// CHECK-NEXT: }
// CHECK-NEXT: kernel.commit mma
// CHECK-NEXT: kernel.wait mma
// CHECK-NEXT: kernel.pin %d
kernel.func @product() grid [1, 1, 1] block [128, 2, 1] {
  %a = kernel.alloc : !tensor.array<[8192], f16, shared> swizzle 128
  %b = kernel.alloc : !tensor.array<[4096], f16, shared> swizzle 128
  %d = kernel.alloc : !tensor.array<[32], f32, local>
  kernel.for c < 4 as unroll {
    kernel.for r < 32 as mma {
      kernel.for k < 16 as mma {
        %x = kernel.load %a[(tid.y * 64 + tid.x floordiv 32 * 16 + r floordiv 2 mod 2 * 8 + tid.x mod 32 floordiv 4) * 64 + c * 16 + k]
        %y = kernel.load %b[(c * 16 + k) * 64 + r floordiv 4 * 8 + tid.x mod 4 * 2 + r mod 2]
        %wide_x = scalar.cast %x to f32
        %wide_y = scalar.cast %y to f32
        %old = kernel.load %d[r]
        %new = scalar.apply fma(%wide_x, %wide_y, %old)
        kernel.store %new to %d[r]
      }
    }
  }
}

// -----

// CHECK: mma axes are a wgmma only if threads hold the accumulator as wgmma does
kernel.func @rows_by_thread() grid [1, 1, 1] block [128, 1, 1] {
  %a = kernel.alloc : !tensor.array<[4096], f16, shared> swizzle 128
  %b = kernel.alloc : !tensor.array<[4096], f16, shared> swizzle 128
  %d = kernel.alloc : !tensor.array<[32], f32, local>
  kernel.for r < 32 as mma {
    kernel.for k < 16 as mma {
      %x = kernel.load %a[tid.x floordiv 2 * 64 + k]
      %y = kernel.load %b[(tid.x mod 2 * 32 + r) * 64 + k]
      %wide_x = scalar.cast %x to f32
      %wide_y = scalar.cast %y to f32
      %old = kernel.load %d[r]
      %new = scalar.apply fma(%wide_x, %wide_y, %old)
      kernel.store %new to %d[r]
    }
  }
}

// -----

// CHECK: mma axes are a wgmma only if they add the product of two shared f16 or bf16 values
kernel.func @float32() grid [1, 1, 1] block [128, 1, 1] {
  %a = kernel.alloc : !tensor.array<[16], f32, shared>
  %d = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.for k < 16 as mma {
    %x = kernel.load %a[k]
    %old = kernel.load %d[0]
    %new = scalar.apply fma(%x, %x, %old)
    kernel.store %new to %d[0]
  }
}
