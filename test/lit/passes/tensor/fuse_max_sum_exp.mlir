// RUN: fuser-opt %s --fuse-max-sum-exp | FileCheck %s

// CHECK-LABEL: @rows(
// CHECK: %m, [[SUM:%.*]] = tensor.reduce max_sum_exp(%x, %{{.*}}) over [1]
// CHECK-NOT: tensor.reduce
// CHECK: tensor.map isinf(%m)
// CHECK: %s = tensor.map where(%{{.*}}, %{{.*}}, [[SUM]])
tensor.func @rows(%x: !tensor.array<[8, 8], f32>) {
  %m = tensor.reduce max(%x) over [1]
  %wide = tensor.broadcast %m to [8, 8] axes [0]
  %d = tensor.map sub(%x, %wide)
  %e = tensor.map exp(%d)
  %s = tensor.reduce sum(%e) over [1]
  tensor.return (%s)
}

// Here element (i, j) is shifted by the maximum of row j.
// CHECK-LABEL: @crossed(
// CHECK-NOT: max_sum_exp
tensor.func @crossed(%x: !tensor.array<[8, 8], f32>) {
  %m = tensor.reduce max(%x) over [1]
  %wide = tensor.broadcast %m to [8, 8] axes [1]
  %d = tensor.map sub(%x, %wide)
  %e = tensor.map exp(%d)
  %s = tensor.reduce sum(%e) over [1]
  tensor.return (%s)
}
