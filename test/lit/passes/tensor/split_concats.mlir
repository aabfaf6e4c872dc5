// RUN: fuser-opt %s --split-concats | FileCheck %s

// CHECK-LABEL: @many(
// CHECK-NEXT: [[A:%.*]] = tensor.concat (%x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x) along 0
// CHECK-NEXT: [[B:%.*]] = tensor.concat (%x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x) along 0
// CHECK-NEXT: %y = tensor.concat ([[A]], [[B]]) along 0
tensor.func @many(%x: !tensor.array<[2], f32>) {
  %y = tensor.concat (%x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x,
                      %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x) along 0
  tensor.return (%y)
}
