// RUN: fuser-opt %s --split-input-file --verify-diagnostics --auto-schedule | FileCheck %s

// CHECK: error: stage "top": is a running reduction; mark its function `schedule manual`
iterdomain.func @f(%x: !tensor.array<[8, 64], f32>, %y: !tensor.array<[8, 64], f32>) {
  iterdomain.axis i < 8
  iterdomain.axis j < 64
  %new, %old = iterdomain.stage "top" over [i, j] keeps [i, j] reduce [max] along j loops [i, j] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [i, j] {
    %0 = iterdomain.read %new[i, j]
    iterdomain.write %0 to %y[i, j]
  }
}

// -----

// CHECK: error: stage "partial": is half of an rfactor; mark its function `schedule manual`
iterdomain.func @g(%x: !tensor.array<[64], f32>, %y: !tensor.array<[], f32>) {
  iterdomain.axis i < 64
  iterdomain.split i by 8 into io, ii
  %partial = iterdomain.stage "partial" over [i] keeps [io] reduce [sum] loops [io, ii] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  %total = iterdomain.stage "total" over [io] keeps [] reduce [sum] loops [io] {
    %0 = iterdomain.read %partial[io]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %0 = iterdomain.read %total[]
    iterdomain.write %0 to %y[]
  }
}
