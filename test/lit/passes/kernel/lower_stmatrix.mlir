// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-stmatrix | FileCheck %s

// CHECK-LABEL: kernel.func @fragment
// CHECK:      kernel.pack 8 from %[[WIDE:.*]][0] to %[[NARROW:.*]][0]
// CHECK-NEXT: kernel.stmatrix 4 from %[[NARROW]][0] to %s[(tid.x mod 16) * 16 + (tid.x floordiv 16) * 8]
kernel.func @fragment() grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[256], bf16, shared>
  %d = kernel.alloc : !tensor.array<[8], f32, local>
  kernel.for j < 2 as matrix {
    kernel.for h < 2 as matrix {
      kernel.for e < 2 as matrix {
        %wide = kernel.load %d[j * 4 + h * 2 + e]
        %narrow = scalar.cast %wide to bf16
        kernel.store %narrow to %s[(h * 8 + tid.x floordiv 4) * 16 + j * 8 + tid.x mod 4 * 2 + e]
      }
    }
  }
}

// -----

// CHECK: stored by stmatrix only if each four lanes hold 8 adjacent and aligned elements
kernel.func @strided() grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[64], f16, shared>
  %one = scalar.constant 1.0 : f16
  kernel.for e < 2 as matrix { kernel.store %one to %s[e * 32 + tid.x] }
}

// -----

// CHECK: stored by stmatrix only if whole warps store it
kernel.func @half_a_warp() grid [1, 1, 1] block [32, 1, 1] {
  %s = kernel.alloc : !tensor.array<[64], f16, shared>
  %one = scalar.constant 1.0 : f16
  kernel.if tid.x < 16 {
    kernel.for e < 2 as matrix { kernel.store %one to %s[tid.x * 2 + e] }
  }
}
