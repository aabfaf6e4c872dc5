// RUN: fuser-opt %s --narrow-matmuls | FileCheck %s

// CHECK-LABEL: @widened(
// CHECK-NEXT: [[T:%.*]] = tensor.permute %b by [1, 0]
// CHECK-NEXT: %c = tensor.matmul %a, [[T]]
tensor.func @widened(%a: !tensor.array<[8, 8], bf16>, %b: !tensor.array<[8, 8], bf16>) {
  %x = tensor.cast %a to f32
  %y = tensor.cast %b to f32
  %t = tensor.permute %y by [1, 0]
  %c = tensor.matmul %x, %t
  tensor.return (%c)
}

// CHECK-LABEL: @mixed(
// CHECK: tensor.matmul %x, %y
tensor.func @mixed(%a: !tensor.array<[8, 8], bf16>, %b: !tensor.array<[8, 8], f16>) {
  %x = tensor.cast %a to f32
  %y = tensor.cast %b to f32
  %c = tensor.matmul %x, %y
  tensor.return (%c)
}
