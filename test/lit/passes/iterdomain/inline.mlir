// RUN: fuser-opt %s --inline | FileCheck %s

// The sum is complete only after the loop over j, so t stays outside it. It takes on BIDx.
// CHECK-LABEL: @persistent
// CHECK: iterdomain.stage "t" {{.*}} loops [i: BIDx, j] inline 1 {
// CHECK: iterdomain.stage "sum" {{.*}} inline 1 {
iterdomain.func @persistent(%x: !tensor.array<[8, 16], f32>, %y: !tensor.array<[8, 16], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 16
  %t = iterdomain.stage "t" over [i, j] keeps [i, j] loops [i, j] inline most {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %sum = iterdomain.stage "sum" over [i, j] keeps [i] reduce [sum] loops [i: BIDx, j] inline most {
    %1 = iterdomain.read %t[i, j]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [i: BIDx, j] {
    %2 = iterdomain.read %t[i, j]
    %3 = iterdomain.read %sum[i]
    %4 = scalar.apply div(%2, %3)
    iterdomain.write %4 to %y[i, j]
  }
}

// Equal axes alone do not fuse loops: y reads another turn's element of u.
// CHECK-LABEL: @in_step
// CHECK: iterdomain.stage "t" {{.*}} inline 2 {
// CHECK: iterdomain.stage "u" {{.*}} inline 1 {
iterdomain.func @in_step(%x: !tensor.array<[8, 16], f32>, %y: !tensor.array<[8, 16], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 16
  %t = iterdomain.stage "t" over [i, j] keeps [i, j] loops [i, j] inline most {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %u = iterdomain.stage "u" over [i, j] keeps [i, j] loops [i, j] inline most {
    %1 = iterdomain.read %t[i, j]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [i, j] {
    %2 = iterdomain.read %u[i, 15 - j]
    iterdomain.write %2 to %y[i, j]
  }
}
