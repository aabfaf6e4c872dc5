// RUN: fuser-opt %s --expand-scans | FileCheck %s

// CHECK-LABEL: @short(
// CHECK-COUNT-15: tensor.map max(
// CHECK-NOT: tensor.reduce
// CHECK: tensor.return (%y)
tensor.func @short(%x: !tensor.array<[5, 16], f32>) {
  %y = tensor.scan max %x along 1
  tensor.return (%y)
}

// Within each block, the totals of the blocks, and a scan of those.
// CHECK-LABEL: @long(
// CHECK: tensor.pad %v before [0] after [12] with 0
// CHECK: tensor.reduce sum
// CHECK-NOT: tensor.scan
// CHECK: %z = tensor.map add(
tensor.func @long(%v: !tensor.array<[100], i64>) {
  %z = tensor.scan sum %v along 0
  tensor.return (%z)
}
