// RUN: fuser-opt %s --sink-broadcasts | FileCheck %s

// CHECK-LABEL: @row(
// CHECK-NEXT: [[E:%.*]] = tensor.map exp(%v)
// CHECK-NEXT: %e = tensor.broadcast [[E]] to [64, 8] axes [1]
// CHECK-NEXT: tensor.map add(%x, %e)
tensor.func @row(%x: !tensor.array<[64, 8], f32>, %v: !tensor.array<[8], f32>) {
  %w = tensor.broadcast %v to [64, 8] axes [1]
  %e = tensor.map exp(%w)
  %y = tensor.map add(%x, %e)
  tensor.return (%y)
}

// CHECK-LABEL: @keepdims(
// CHECK-NEXT: [[ROOT:%.*]] = tensor.map sqrt(%s)
// CHECK-NEXT: tensor.reshape [[ROOT]] to [64, 1]
tensor.func @keepdims(%s: !tensor.array<[64], f32>) {
  %column = tensor.reshape %s to [64, 1]
  %root = tensor.map sqrt(%column)
  tensor.return (%root)
}
