// RUN: fuser-opt %s --hoist-scalars | FileCheck %s

tensor.symbol n in [1, 4096]

// CHECK-LABEL: @indices
// CHECK:      kernel.let [[Q:.*]] in [0, 99] = bid.x floordiv n
// CHECK-NEXT: kernel.let [[BASE:.*]] in {{.*}} = [[Q]] * 512 + tid.x
// CHECK-NEXT: kernel.for j < 4 {
// CHECK-NEXT:   kernel.copy 1 from %x[j * 128 + [[BASE]]] to %y[j * 128 + [[BASE]] + 1]
kernel.func @indices(%x: !tensor.array<[n], f32>, %y: !tensor.array<[n], f32>)
    grid [100, 1, 1] block [128, 1, 1] {
  kernel.for j < 4 {
    kernel.copy 1 from %x[bid.x floordiv n * 512 + j * 128 + tid.x]
                    to %y[bid.x floordiv n * 512 + j * 128 + tid.x + 1]
  }
}

// Only the guard keeps the load of w in range, and the loop writes y.
// CHECK-LABEL: @values
// CHECK:      kernel.load %scale[0]
// CHECK-NEXT: scalar.apply sqrt
// CHECK-NEXT: kernel.for j < 4 {
// CHECK-NEXT:   kernel.if
// CHECK-NEXT:     kernel.load %w[tid.x]
// CHECK-NEXT:     kernel.load %y[0]
kernel.func @values(%scale: !tensor.array<[1], f32>, %w: !tensor.array<[n], f32>,
                    %y: !tensor.array<[1], f32>) grid [1, 1, 1] block [128, 1, 1] {
  kernel.for j < 4 {
    kernel.if j + tid.x < n {
      %s = kernel.load %scale[0]
      %root = scalar.apply sqrt(%s)
      %a = kernel.load %w[tid.x]
      %b = kernel.load %y[0]
      %c = scalar.apply fma(%root, %a, %b)
      kernel.store %c to %y[0]
    }
  }
}
