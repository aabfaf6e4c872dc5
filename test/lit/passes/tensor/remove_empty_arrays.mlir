// RUN: fuser-opt %s --remove-empty-arrays | FileCheck %s

// CHECK-LABEL: @empty(
// CHECK-NEXT: %top = tensor.constant -inf : !tensor.array<[3], f32>
// CHECK-NEXT: %joined = tensor.concat (%x) along 1
// CHECK-NEXT: %e = tensor.constant 0.0 : !tensor.array<[3, 0], f32>
// CHECK-NEXT: tensor.return
tensor.func @empty(%none: !tensor.array<[3, 0], f32>, %x: !tensor.array<[3, 2], f32>) {
  %top = tensor.reduce max(%none) over [1]
  %joined = tensor.concat (%x, %none) along 1
  %e = tensor.map exp(%none)
  tensor.write %e to %none
  tensor.return (%top, %joined, %e)
}
