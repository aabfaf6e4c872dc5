// RUN: fuser-opt %s --split-launches | FileCheck %s

// The global stage becomes a write, and the local one is computed on both sides.
// CHECK-LABEL: iterdomain.func @cut_0
// CHECK: iterdomain.stage "l"
// CHECK: iterdomain.write {{.*}} to %t[i]
// CHECK-LABEL: iterdomain.func @cut_1
// CHECK: iterdomain.stage "l"
// CHECK: iterdomain.read %t[-i + 7]
iterdomain.func @cut(%x: !tensor.array<[8], f32>, %y: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  %l = iterdomain.stage "l" over [i] keeps [i] loops [i: BIDx] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  %t = iterdomain.stage "t" over [i] keeps [i] loops [i: BIDx] in global {
    %1 = iterdomain.read %l[i]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: BIDx] {
    %2 = iterdomain.read %t[7 - i]
    %3 = iterdomain.read %l[i]
    %4 = scalar.apply add(%2, %3)
    iterdomain.write %4 to %y[i]
  }
}

// Each thread reads only what it writes, so one launch will do.
// CHECK-LABEL: iterdomain.func @own(
iterdomain.func @own(%x: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.stage "x" over [i] keeps [i] loops [i: BIDx] {
    %0 = iterdomain.read %x[i]
    %1 = scalar.apply neg(%0)
    iterdomain.write %1 to %x[i]
  }
}

// Here another block may still have to read it.
// CHECK-LABEL: iterdomain.func @reversed_0
// CHECK: iterdomain.write {{.*}} to %x_new[i]
// CHECK-LABEL: iterdomain.func @reversed_1
// CHECK: iterdomain.write {{.*}} to %x[i]
iterdomain.func @reversed(%x: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.stage "x" over [i] keeps [i] loops [i: BIDx] {
    %0 = iterdomain.read %x[7 - i]
    iterdomain.write %0 to %x[i]
  }
}

// CHECK-LABEL: tensor.func @main
// CHECK: %t = tensor.empty
// CHECK-NEXT: tensor.call @cut_0(%x, %t)
// CHECK-NEXT: tensor.call @cut_1(%x, %y, %t)
// CHECK-NEXT: tensor.free %t
tensor.func @main(%x: !tensor.array<[8], f32>, %y: !tensor.array<[8], f32>) {
  tensor.call @cut(%x, %y)
  tensor.return ()
}
