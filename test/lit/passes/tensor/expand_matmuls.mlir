// RUN: fuser-opt %s --expand-matmuls | FileCheck %s

// CHECK-LABEL: @matrix_vector(
// CHECK: tensor.cast %a to f32
// CHECK: [[TERMS:%.*]] = tensor.map mul(
// CHECK-NEXT: %y = tensor.reduce sum([[TERMS]]) over [2]
tensor.func @matrix_vector(%a: !tensor.array<[64, 32], bf16>, %v: !tensor.array<[32, 1], bf16>) {
  %y = tensor.matmul %a, %v
  tensor.return (%y)
}

// CHECK-LABEL: @matrices(
// CHECK-NEXT: tensor.matmul %f, %f
// CHECK-NOT: tensor.matmul
// CHECK: %whole = tensor.reduce sum
tensor.func @matrices(%f: !tensor.array<[8, 8], f16>, %i: !tensor.array<[8, 8], i32>) {
  %floats = tensor.matmul %f, %f
  %whole = tensor.matmul %i, %i
  tensor.return (%floats, %whole)
}
