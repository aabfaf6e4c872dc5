// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-to-kernel | FileCheck %s

// The running maximum starts before the loop, which covers only the live range.
// CHECK:      kernel.store %{{.*}} to %top[0]
// CHECK:      kernel.store %{{.*}} to %total[0]
// CHECK-NEXT: kernel.for j.step < bid.x * 7 {
// CHECK-NEXT:   kernel.let j < 64 = bid.x + j.step
// CHECK:        kernel.store %{{.*}} to %top_1[0]
// CHECK:        kernel.store %{{.*}} to %top[0]
// CHECK:        %{{.*}} = scalar.apply mul(%{{.*}}, %{{.*}})
// CHECK-NEXT:   kernel.store %{{.*}} to %total[0]
// CHECK:        kernel.store %{{.*}} to %total[0]
// CHECK:      kernel.store %{{.*}} to %y[bid.x]
iterdomain.func @f(%x: !tensor.array<[8, 64], f32>, %y: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 64
  %new, %old = iterdomain.stage "top" over [i, j] keeps [i, j] reduce [max] along j
      loops [i: BIDx, j] inline 2 {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %total = iterdomain.stage "total" over [i, j] keeps [i] reduce [sum] loops [i: BIDx, j] {
    %0 = iterdomain.read %x[i, j]
    %1 = iterdomain.read %old[i, j]
    %2 = iterdomain.read %new[i, j]
    %3 = scalar.apply div(%1, %2)
    %4 = iterdomain.rescale %0 by %3 along j
    %first = scalar.index i
    %end = scalar.index i * 8
    %5 = iterdomain.live %4 from %first to %end along j
    iterdomain.yield (%5)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: BIDx] {
    %0 = iterdomain.read %total[i]
    iterdomain.write %0 to %y[i]
  }
}

// -----

// CHECK:      error: stage "top", axis 1 (j, extent 64): runs along this axis, so that must be
iterdomain.func @f(%x: !tensor.array<[8, 64], f32>, %y: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 64
  %new, %old = iterdomain.stage "top" over [i, j] keeps [i, j] reduce [max] along j
      loops [i: BIDx, j] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %total = iterdomain.stage "total" over [i, j] keeps [i] reduce [sum] loops [i: BIDx, j] {
    %0 = iterdomain.read %x[i, j]
    %1 = iterdomain.read %old[i, j]
    %2 = iterdomain.read %new[i, j]
    %3 = scalar.apply div(%1, %2)
    %4 = iterdomain.rescale %0 by %3 along j
    %first = scalar.index i
    %end = scalar.index i * 8
    %5 = iterdomain.live %4 from %first to %end along j
    iterdomain.yield (%5)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: BIDx] {
    %0 = iterdomain.read %total[i]
    iterdomain.write %0 to %y[i]
  }
}
