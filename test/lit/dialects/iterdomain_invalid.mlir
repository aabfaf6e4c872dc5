// RUN: fuser-opt --inline %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: needs two different axes
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  iterdomain.merge i, i into m
}

// -----

// CHECK: the factor is a positive size
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  iterdomain.split i by j into a, b
}

// -----

// CHECK: 0 <= shift < factor
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  iterdomain.split i by 2 shift j into a, b
}

// -----

// CHECK: must keep or reduce each axis
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i, j] keeps [i] loops [i, j] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: repeats an axis
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i, j] keeps [i, j] loops [i, i] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: its reducers need 2 values
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i, j] keeps [i] reduce [max_sum_exp] loops [i, j] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: `j` is not in the stage's domain
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i] keeps [i] loops [i] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: needs 2 indices
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i] keeps [i] loops [i] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: its loops do not cover its domain
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i, j] keeps [i, j] loops [i] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: mixes a kept axis with a reduced one
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  iterdomain.swizzle i, j into a, b
  %t = iterdomain.stage "t" over [i, j] keeps [i] reduce [sum] loops [a, b] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}

// -----

// CHECK: a reduction is local; copy its result
iterdomain.func @f(%x: !tensor.array<[4, 4], f32>) {
  iterdomain.axis i < 4
  iterdomain.axis j < 4
  %t = iterdomain.stage "t" over [i, j] keeps [i] reduce [sum] loops [i, j] in shared {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
}
