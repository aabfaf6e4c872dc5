// RUN: fuser-opt %s -t cuda --split-input-file | FileCheck %s

// An index is computed in 64 bits only where its range needs them.
// CHECK-LABEL: fused_widths(
// CHECK-NEXT:    const float* __restrict__ [[X:x_[0-9]+]],
// CHECK-NEXT:    float* [[Y:y_[0-9]+]],
// CHECK-NEXT:    const int [[N:n_[0-9]+]]) {
// CHECK:         if (!fuser_follow()) return;
// CHECK-NEXT:    = [[X]][(long long)bid_x * 65536 + tid_x];
// CHECK-NEXT:    if (tid_x < [[N]]) {
// CHECK-NEXT:      [[Y]][bid_x * 32 + tid_x] =
tensor.symbol n in [1, 32]
kernel.func @widths(%x: !tensor.array<[4294967296], f32>, %y: !tensor.array<[2097152], f32>) grid [65536, 1, 1] block [32, 1, 1] {
  %v = kernel.load %x[bid.x * 65536 + tid.x]
  kernel.if tid.x < n {
    kernel.store %v to %y[bid.x * 32 + tid.x]
  }
}

// -----

// Halves stay two to a register.
// CHECK-LABEL: fused_packed(
// CHECK:         unsigned [[ROW:row_[0-9]+]][4] = {};
// CHECK:         *(uint4*)&[[ROW]][0] = *(const uint4*)&x_
// CHECK:           fuser_get<bf16>([[ROW]], i_
kernel.func @packed(%x: !tensor.array<[8], bf16>, %y: !tensor.array<[8], bf16>) grid [1, 1, 1] block [1, 1, 1] {
  %row = kernel.alloc : !tensor.array<[8], bf16, local>
  kernel.copy 8 from %x[0] to %row[0]
  kernel.for i < 8 as unroll {
    %v = kernel.load %row[i]
    kernel.store %v to %y[i]
  }
}

// -----

// No name of the user's reaches the text as it is.
// CHECK-LABEL: fused_a_b(
// CHECK-NEXT:    float* int_1) {
kernel.func @"a*/b"(%int: !tensor.array<[1], f32>) grid [1, 1, 1] block [1, 1, 1] {
  %zero = scalar.constant 0.0 : f32
  kernel.store %zero to %int[0]
}
