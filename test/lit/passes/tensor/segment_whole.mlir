// RUN: fuser-opt %s -p 'segment{whole=true}' --split-input-file --verify-diagnostics | FileCheck %s

// One kernel takes all arguments, even an unused one, and then the results.
// CHECK-LABEL: tensor.kernel @all_0(%unused: {{.*}}, %x:
// CHECK: tensor.reduce sum
// CHECK-NOT: tensor.kernel
// CHECK: tensor.write %y to
// CHECK-NEXT: tensor.write %s to
tensor.func @all(%unused: !tensor.array<[2], i8>, %x: !tensor.array<[8, 8], f32>) {
  %s = tensor.reduce sum(%x) over [1]
  %wide = tensor.broadcast %s to [8, 8] axes [1]
  %y = tensor.map mul(%x, %wide)
  tensor.return (%y, %s)
}

// -----

// CHECK: an indexed assignment takes several kernels, so it has no manual schedule
tensor.func @scatter(%x: !tensor.array<[8], i64>) {
  %y = tensor.scatter %x into %x at(%x)
  tensor.return (%y)
}

// -----

// CHECK: run expand-scans before segment
tensor.func @scan(%x: !tensor.array<[8], i64>) {
  %y = tensor.scan sum %x along 0
  tensor.return (%y)
}
