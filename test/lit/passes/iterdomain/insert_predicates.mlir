// RUN: fuser-opt %s --analyze-non-divisible-splits --insert-predicates | FileCheck %s

// If i is in range then so is io. That does not hold for ii.
// CHECK-LABEL: @splits
// CHECK: iterdomain.stage "y" {{.*}} guard [i, ii] {
iterdomain.func @splits(%x: !tensor.array<[24], f32>, %y: !tensor.array<[24], f32>) schedule manual {
  iterdomain.axis i < 24
  iterdomain.split i by 5 into io, ii
  iterdomain.split io by 2 into ioo, ioi
  iterdomain.split ii by 3 into iio, iii
  iterdomain.stage "y" over [i] keeps [i] loops [ioo, ioi, iio, iii] {
    %0 = iterdomain.read %x[i]
    iterdomain.write %0 to %y[i]
  }
}

// An io of extent 1 is no part of the index of i.
// CHECK-LABEL: @one_tile
// CHECK: iterdomain.stage "y" {{.*}} guard [i, io] {
iterdomain.func @one_tile(%x: !tensor.array<[5], f32>, %y: !tensor.array<[5], f32>) schedule manual {
  iterdomain.axis i < 5
  iterdomain.split i by 8 into io, ii
  iterdomain.split io by 2 into ioo, ioi
  iterdomain.stage "y" over [i] keeps [i] loops [ioo, ioi, ii] {
    %0 = iterdomain.read %x[i]
    iterdomain.write %0 to %y[i]
  }
}

// Each block needs its own copy of v, but only one row of threads makes it.
// CHECK-LABEL: @threads
// CHECK: iterdomain.stage "vs" {{.*}} in shared guard [k] owner [TIDy] {
// CHECK: iterdomain.stage "y" {{.*}} loops [i: BIDx, j: TIDx, k: TIDy] {
// CHECK: iterdomain.stage "z" {{.*}} guard [k] owner [BIDx, TIDy] {
iterdomain.func @threads(%v: !tensor.array<[4], f32>, %y: !tensor.array<[8, 32, 4], f32>, %z: !tensor.array<[4], f32>) schedule manual {
  iterdomain.axis i < 8
  iterdomain.axis j < 32
  iterdomain.axis k < 4
  %vs = iterdomain.stage "vs" over [k] keeps [k] loops [k: TIDx] in shared {
    %0 = iterdomain.read %v[k]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i, j, k] keeps [i, j, k] loops [i: BIDx, j: TIDx, k: TIDy] {
    %1 = iterdomain.read %vs[k]
    iterdomain.write %1 to %y[i, j, k]
  }
  iterdomain.stage "z" over [k] keeps [k] loops [k: TIDx] {
    %2 = iterdomain.read %vs[k]
    iterdomain.write %2 to %z[k]
  }
}

// The copy fills its tile with zeros. They leave a sum as it is, but not a maximum.
// CHECK-LABEL: @zeros
// CHECK: iterdomain.stage "xs" {{.*}} guard [i] {
// CHECK: iterdomain.stage "sum" {{.*}} loops [io, ii] {
// CHECK: iterdomain.stage "max" {{.*}} guard [i] {
iterdomain.func @zeros(%x: !tensor.array<[48], f32>, %y: !tensor.array<[], f32>) schedule manual {
  iterdomain.axis i < 48
  iterdomain.split i by 32 into io, ii
  %xs = iterdomain.stage "xs" over [i] keeps [i] loops [io, ii] in shared {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  %sum = iterdomain.stage "sum" over [i] keeps [] reduce [sum] loops [io, ii] {
    %1 = iterdomain.read %xs[i]
    iterdomain.yield (%1)
  }
  %max = iterdomain.stage "max" over [i] keeps [] reduce [max] loops [io, ii] {
    %2 = iterdomain.read %xs[i]
    iterdomain.yield (%2)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %3 = iterdomain.read %sum[]
    %4 = iterdomain.read %max[]
    %5 = scalar.apply add(%3, %4)
    iterdomain.write %5 to %y[]
  }
}
