// RUN: fuser-opt %s --default | FileCheck %s

// A check fuses like a result. In the end it is asserted, and takes no memory.
// CHECK:      kernel.func
// CHECK-NOT:  i1>
// CHECK:      kernel.assert %{{.*}} else "negative"
// CHECK-NOT:  kernel.func
// CHECK:      tensor.func @root
// CHECK-NEXT: tensor.empty
// CHECK-NEXT: tensor.call
// CHECK-NEXT: tensor.return (%{{[a-z0-9_]*}})
// CHECK-NOT:  checks
tensor.func @root(%x: !tensor.array<[100], f32>) {
  %zero = tensor.constant 0.0 : !tensor.array<[100], f32>
  %fine = tensor.map ge(%x, %zero)
  %y = tensor.map sqrt(%x)
  tensor.return (%y, %fine) checks ["negative"]
}
