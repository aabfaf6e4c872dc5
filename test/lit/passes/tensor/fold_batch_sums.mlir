// RUN: fuser-opt %s --split-input-file --verify-diagnostics --fold-batch-sums | FileCheck %s

// The 256 tiles of the result keep the device busy, so the two heads of a group join K.
// CHECK:      %[[LEFT:.*]] = tensor.reshape %{{.*}} to [32, 1024, 1024]
// CHECK:      %[[RIGHT:.*]] = tensor.reshape %{{.*}} to [32, 1024, 64]
// CHECK-NEXT: %total = tensor.matmul %[[LEFT]], %[[RIGHT]]
// CHECK-NEXT: tensor.return (%total)
tensor.func @f(%k: !tensor.array<[64, 1024, 64], bf16>, %q: !tensor.array<[64, 64, 512], bf16>, %v: !tensor.array<[64, 512, 64], bf16>) {
  %scores = tensor.matmul %k, %q
  %weights = tensor.cast %scores to bf16
  %product = tensor.matmul %weights, %v
  %rounded = tensor.cast %product to bf16
  %grouped = tensor.reshape %rounded to [32, 2, 1024, 64]
  %wide = tensor.cast %grouped to f32
  %total = tensor.reduce sum(%wide) over [1]
  tensor.return (%total)
}

// -----

// With 16 tiles the sum stays, and only the rounding goes.
// CHECK:      %product = tensor.matmul
// CHECK-NEXT: %[[GROUPED:.*]] = tensor.reshape %product to [2, 2, 1024, 64]
// CHECK-NEXT: %total = tensor.reduce sum(%[[GROUPED]]) over [1]
tensor.func @f(%k: !tensor.array<[4, 1024, 64], bf16>, %q: !tensor.array<[4, 64, 512], bf16>, %v: !tensor.array<[4, 512, 64], bf16>) {
  %scores = tensor.matmul %k, %q
  %weights = tensor.cast %scores to bf16
  %product = tensor.matmul %weights, %v
  %rounded = tensor.cast %product to bf16
  %grouped = tensor.reshape %rounded to [2, 2, 1024, 64]
  %wide = tensor.cast %grouped to f32
  %total = tensor.reduce sum(%wide) over [1]
  tensor.return (%total)
}

// -----

// A product that is also returned, and one that ends no chain, keep their rounding.
// CHECK:      %total = tensor.reduce sum(%wide) over [0]
// CHECK:      %plain_total = tensor.reduce sum(%plain_wide) over [0]
tensor.func @f(%k: !tensor.array<[4, 1024, 64], bf16>, %q: !tensor.array<[4, 64, 512], bf16>, %v: !tensor.array<[4, 512, 64], bf16>) {
  %scores = tensor.matmul %k, %q
  %weights = tensor.cast %scores to bf16
  %product = tensor.matmul %weights, %v
  %rounded = tensor.cast %product to bf16
  %wide = tensor.cast %rounded to f32
  %total = tensor.reduce sum(%wide) over [0]
  %plain = tensor.matmul %q, %v
  %plain_rounded = tensor.cast %plain to bf16
  %plain_wide = tensor.cast %plain_rounded to f32
  %plain_total = tensor.reduce sum(%plain_wide) over [0]
  tensor.return (%total, %rounded, %plain_total)
}
