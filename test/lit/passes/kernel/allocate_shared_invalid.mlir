// RUN: not fuser-opt %s --allocate-shared 2>&1 | FileCheck %s

// CHECK: needs 262144 bytes of shared memory, and a block on sm_90 has 232448: `a` takes 131072, `b` takes 131072. Use smaller tiles
kernel.func @too_much() grid [1, 1, 1] block [32, 1, 1] {
  %a = kernel.alloc : !tensor.array<[32768], f32, shared>
  %b = kernel.alloc : !tensor.array<[32768], f32, shared>
  kernel.copy 1 from %a[tid.x] to %b[tid.x]
}
