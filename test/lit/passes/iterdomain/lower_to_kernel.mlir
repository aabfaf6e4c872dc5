// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-to-kernel | FileCheck %s

// CHECK-LABEL: kernel.func @row_sums
// CHECK-SAME:  grid [8, 1, 1] block [32, 1, 1]
// CHECK:      kernel.store %{{.*}} to %sum[0]
// CHECK:      kernel.for jo < 4 {
// CHECK-NEXT:   kernel.if jo * 32 + tid.x < 100 {
// CHECK-NEXT:     kernel.load %x[bid.x * 100 + jo * 32 + tid.x]
// CHECK:      kernel.combine [sum] (%sum) over [tid.x]
// CHECK-NEXT: kernel.if tid.x == 0 {
// CHECK:        kernel.store %{{.*}} to %y[bid.x]
iterdomain.func @row_sums(%x: !tensor.array<[8, 100], f32>, %y: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 100
  iterdomain.split j by 32 into jo, ji is guarded
  %sum = iterdomain.stage "sum" over [i, j] keeps [i] reduce [sum] loops [i: BIDx, jo, ji: TIDx] guard [j] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: BIDx] owner [TIDx] {
    %1 = iterdomain.read %sum[i]
    iterdomain.write %1 to %y[i]
  }
}

// -----

// CHECK: error: stage "t", axis 0 {{.*}} is on TIDx and in registers, but stage "y" reads it at {{.*}}, in another thread
iterdomain.func @across_threads(%x: !tensor.array<[32], f32>, %y: !tensor.array<[32], f32>) schedule manual {
  iterdomain.axis i < 32
  %t = iterdomain.stage "t" over [i] keeps [i] loops [i: TIDx] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: TIDx] {
    %1 = iterdomain.read %t[31 - i]
    iterdomain.write %1 to %y[i]
  }
}
