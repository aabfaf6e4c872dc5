// RUN: fuser-opt %s | fuser-opt | FileCheck %s

// CHECK: target = #kernel.target<sm_90, multiprocessors 2, shared 232448, threads 2048>
builtin.module attributes {target = #kernel.target<sm_90, multiprocessors 2>} {
tensor.symbol n in [1, 4096] hint 128

// CHECK-LABEL: kernel.func @control(
// CHECK-SAME: grid [n, 1, 1] block [32, 4, 1] cluster 2 cooperative resident 3 {
kernel.func @control(%x: !tensor.array<[n], f32>)
    grid [n, 1, 1] block [32, 4, 1] cluster 2 cooperative resident 3 {
  // CHECK: kernel.require n mod 4 == 0 else "4 does not divide {}" with [n]
  kernel.require n mod 4 == 0 else "4 does not divide {}" with [n]
  // CHECK: kernel.let t in [0, 127] = tid.y * 32 + tid.x
  kernel.let t in [0, 127] = tid.x + 32 * tid.y
  // CHECK: kernel.for i < n floordiv 128 {
  kernel.for i < n floordiv 128 {
    // CHECK: kernel.for j < 4 as unroll {
    kernel.for j < 4 as unroll {
      // CHECK: kernel.if i * 128 + t < n and rank == 0 {
      kernel.if rank == 0 and i * 128 + t < n {
        // CHECK: scalar.index min(j, xor(t, 3))
        %least = scalar.index min(j, xor(t, 3))
      // CHECK: } else {
      } else {
        // CHECK: scalar.test bid.x < 2
        %early = scalar.test bid.x < 2
      }
    }
  }
}

// CHECK-LABEL: kernel.func @scalars(
kernel.func @scalars() grid [1, 1, 1] block [32, 1, 1] {
  // CHECK: %half = scalar.constant 0.5 : bf16
  %half = scalar.constant 0.5 : bf16
  // CHECK: scalar.constant -0.0 : f64
  %zero = scalar.constant -0.0 : f64
  // CHECK: scalar.constant 18446744073709551615 : ui64
  %most = scalar.constant 18446744073709551615 : ui64
  // CHECK: %less = scalar.apply lt(%half, %half)
  %less = scalar.apply lt(%half, %half)
  // CHECK: %whole = scalar.cast %less to i32
  %whole = scalar.cast %less to i32
  // CHECK: scalar.bind %whole as b in [0, 1]
  scalar.bind %whole as b in [0, 1]
  // CHECK: scalar.index -b + 4
  %used = scalar.index 4 - b
}

// CHECK-LABEL: kernel.func @memory(
kernel.func @memory(%x: !tensor.array<[n, 8], f32>) grid [n, 1, 1] block [32, 1, 1] cluster 2 {
  // CHECK: %tile = kernel.alloc : !tensor.array<[256], f32, shared> at 1024 swizzle 128 stages 2 specialized
  %tile = kernel.alloc : !tensor.array<[256], f32, shared> at 1024 swizzle 128 stages 2 specialized
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  %narrow = kernel.alloc : !tensor.array<[4], f16, local>
  // CHECK: %flags = kernel.alloc : !tensor.array<[n], i32> zeroed
  %flags = kernel.alloc : !tensor.array<[n], i32> zeroed
  // CHECK: %value = kernel.load %x[bid.x * 8 + tid.x] if tid.x < 8
  %value = kernel.load %x[bid.x * 8 + tid.x] if tid.x < 8
  // CHECK: kernel.load %tile[0] of -rank + 1
  %theirs = kernel.load %tile[0] of 1 - rank
  // CHECK: kernel.store %value to %tile[tid.x] via cp.async
  kernel.store %value to %tile[tid.x] via cp.async
  // CHECK: kernel.copy 4 from %x[tid.x * 4] to %own[0] if tid.x < n * 2
  kernel.copy 4 from %x[tid.x * 4] to %own[0] if tid.x < 2 * n
  // CHECK: kernel.pack 4 from %own[0] to %narrow[0]
  kernel.pack 4 from %own[0] to %narrow[0]
  %around = kernel.alloc : !tensor.array<[12], f16, local>
  // CHECK: kernel.shift 4 from %around[tid.x mod 8] to %narrow[0]
  kernel.shift 4 from %around[tid.x mod 8] to %narrow[0]
  // CHECK: kernel.cp_async 2 from %x[tid.x * 2] to %tile[tid.x * 2] if tid.x < 4
  kernel.cp_async 2 from %x[tid.x * 2] to %tile[tid.x * 2] if tid.x < 4
  %one = scalar.constant 1 : i32
  // CHECK: %ticket = kernel.atomic add %one to %flags[bid.x] ordered
  %ticket = kernel.atomic add %one to %flags[bid.x] ordered
  // CHECK: kernel.spin %flags[0] until bid.x
  kernel.spin %flags[0] until bid.x
}

// CHECK-LABEL: kernel.func @synchronise(
kernel.func @synchronise() grid [4, 1, 1] block [128, 1, 1] cluster 2 {
  %total = kernel.alloc : !tensor.array<[2], f32, local>
  %value = kernel.load %total[0]
  // CHECK: kernel.barrier block
  kernel.barrier block
  // CHECK: kernel.barrier block id tid.x floordiv 64 + 1 threads 64
  kernel.barrier block id 1 + tid.x floordiv 64 threads 64
  // CHECK: kernel.barrier cluster only arrive
  kernel.barrier cluster only arrive
  // CHECK: %other = kernel.shuffle %value xor 16
  %other = kernel.shuffle %value xor 16
  // CHECK: kernel.commit copy
  kernel.commit copy
  // CHECK: kernel.wait copy pending 1
  kernel.wait copy pending 1
  // CHECK: kernel.combine [sum] (%total) over [tid.x]
  kernel.combine [sum] (%total) over [tid.x]
  // CHECK: kernel.combine [max] (%total) over [bid.x] owner last in [0, 1] serial
  kernel.combine [max] (%total) over [bid.x] owner last in [0, 1] serial
}
}
