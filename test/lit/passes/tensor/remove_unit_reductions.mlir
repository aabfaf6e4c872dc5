// RUN: fuser-opt %s --remove-unit-reductions | FileCheck %s

// CHECK-LABEL: @unit(
// CHECK-NEXT: %one = tensor.reshape %x to [8]
// CHECK-NEXT: %many = tensor.reduce sum(%x) over [0]
// CHECK-NEXT: tensor.return (%one, %many, %x)
tensor.func @unit(%x: !tensor.array<[8, 1], f32>) {
  %one = tensor.reduce sum(%x) over [1]
  %many = tensor.reduce sum(%x) over [0]
  %running = tensor.scan sum %x along 1
  tensor.return (%one, %many, %running)
}
