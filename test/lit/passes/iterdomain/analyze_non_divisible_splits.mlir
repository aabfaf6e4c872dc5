// RUN: fuser-opt %s --split-input-file --verify-diagnostics --analyze-non-divisible-splits | FileCheck %s

tensor.symbol n in [1, 4096]

// CHECK: iterdomain.split i by 4 into io, ii is even
// CHECK: iterdomain.split ii by 3 into iio, iii is guarded
// CHECK: iterdomain.split j by 4 into jo, ji is checked
iterdomain.func @kinds(%x: !tensor.array<[n * 8, n], f32>, %y: !tensor.array<[n * 8, n], f32>) schedule manual {
  iterdomain.axis i < n * 8
  iterdomain.axis j < n
  iterdomain.split i by 4 into io, ii
  iterdomain.split ii by 3 into iio, iii
  iterdomain.split j by 4 into jo, ji
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [io, iio, iii, jo, ji: vectorize] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.write %0 to %y[i, j]
  }
}

// -----

// An automatic schedule never refuses.
// CHECK: iterdomain.split i by 4 into io, ii is guarded
iterdomain.func @automatic(%x: !tensor.array<[10], f32>, %y: !tensor.array<[10], f32>) schedule automatic {
  iterdomain.axis i < 10
  iterdomain.split i by 4 into io, ii
  iterdomain.stage "y" over [i] keeps [i] loops [io, ii: vectorize] {
    %0 = iterdomain.read %x[i]
    iterdomain.write %0 to %y[i]
  }
}

// -----

// CHECK: error: stage "y", axis 2 {{.*}}vectorisation needs an even split, but the split of ii has extent 1 and factor 4
iterdomain.func @eight_parts(%x: !tensor.array<[8], f32>, %y: !tensor.array<[8], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.split i by 8 parts into io, ii
  iterdomain.split ii by 4 into iio, iii
  iterdomain.stage "y" over [i] keeps [i] loops [io, iio, iii: vectorize] {
    %0 = iterdomain.read %x[i]
    iterdomain.write %0 to %y[i]
  }
}
