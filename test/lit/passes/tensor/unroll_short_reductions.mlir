// RUN: fuser-opt %s --unroll-short-reductions | FileCheck %s

// CHECK-LABEL: @reduced_again(
// CHECK: tensor.slice %x from [0, 0] step [1, 1] to [64, 1]
// CHECK: tensor.slice %x from [0, 1] step [1, 1] to [64, 1]
// CHECK: %pairs = tensor.map add(
// CHECK-NEXT: tensor.reduce max(%pairs)
tensor.func @reduced_again(%x: !tensor.array<[64, 2], f32>) {
  %pairs = tensor.reduce sum(%x) over [1]
  %top = tensor.reduce max(%pairs) over [0]
  tensor.return (%top)
}

// CHECK-LABEL: @kept(
// CHECK-NOT: tensor.slice
tensor.func @kept(%x: !tensor.array<[64, 2], f32>) {
  %returned = tensor.reduce max(%x) over [1]
  %spread = tensor.reduce sum(%x) over [1]
  %wide = tensor.broadcast %spread to [64, 2] axes [0]
  %total = tensor.reduce sum(%wide) over [0, 1]
  tensor.return (%returned, %total)
}
